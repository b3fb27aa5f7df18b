"""What the model layer needs from the internals of DDP and FSDP."""
