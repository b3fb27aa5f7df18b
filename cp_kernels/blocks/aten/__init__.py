"""aten's kernels other than cuDNN and flash attention."""
