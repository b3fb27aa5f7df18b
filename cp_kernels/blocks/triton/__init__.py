"""The launchers of our Triton attention kernels."""
