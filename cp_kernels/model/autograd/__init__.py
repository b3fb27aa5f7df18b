"""What the model layer needs from the internals of autograd's engine and of checkpointing."""
