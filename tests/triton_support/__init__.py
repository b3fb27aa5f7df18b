"""Proving Triton kernels without a GPU: `interpreter` runs them, and `compiler` builds them for real targets."""
