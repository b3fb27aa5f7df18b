"""The unsharded reference, `cp-kernels check` and `cp-kernels tune`, and the timing that the benchmarks share."""
