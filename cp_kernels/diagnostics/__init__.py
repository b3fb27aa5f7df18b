"""The unsharded reference, and the checks that compare the kernels with it."""
