"""One random state for the ranks that sample together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from cp_kernels.integrations.broadcast import broadcast
from cp_kernels.integrations.generators import default_states, set_default_states


@contextmanager
def first_ranks_random_state(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A rank that had a state of its own gets it back, and ranks that agreed go on agreeing."""
    own = default_states(device)
    first = broadcast(model, own)
    set_default_states(device, first)
    try:
        yield
    finally:
        if not all(map(torch.equal, own, first)):
            set_default_states(device, own)
