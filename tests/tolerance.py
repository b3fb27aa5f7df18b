"""The floor under a bound that scales with the expected value."""

import torch


def rounding_floor(tensors):
    """One rounding of the largest of these values, which come from one computation.

    A gradient that is zero in exact arithmetic, such as a key bias's or that of a query with one key, is a difference
    of terms as large as the other gradients. Their rounding remains, so its own size cannot scale its bound.
    """
    return max(torch.finfo(x.dtype).eps * x.abs().max().item() for x in tensors if x is not None and x.numel())
