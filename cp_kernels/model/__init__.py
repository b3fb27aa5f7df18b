"""A parallelized model: its calls, weights, random numbers and gradients. This knows `nn.Module`, and no host."""
