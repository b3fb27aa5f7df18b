"""The gradient of attention sinks, which is the same for every kernel."""

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Merged


def sink_gradient(sinks: Tensor, merged: Merged) -> Tensor:
    """From these queries. A sink's value is zero, so it needs no key."""
    out, dout, lse = merged
    weights = (sinks[:, None] - lse).exp_().masked_fill_(lse == -torch.inf, 0.0)
    return -(weights.mT * (out.float() * dout).sum(dim=3)).sum(dim=(0, 1))
