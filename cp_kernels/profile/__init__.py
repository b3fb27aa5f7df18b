"""What `cp-kernels tune` measured on a user's machine, which `auto` then prefers to its own assumptions."""
