"""Timing calls that find nothing of theirs in a GPU's L2 cache, as a model's layers do."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

NOTE = "On a GPU the L2 cache is overwritten before each call, outside its time."


def time_calls(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The GPU's seconds for all the calls."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    filler = _filler(device)
    torch.cuda.synchronize(device)
    run()  # the GPU must be busy while the first timed call is launched, or the host's lead-in counts as its time
    for start, stop in events:
        filler.zero_()
        start.record()
        run()
        stop.record()
    torch.cuda.synchronize(device)
    return sum(start.elapsed_time(stop) for start, stop in events) / 1e3


@cache
def _filler(device: torch.device) -> Tensor:
    """Twice the cache's size, since it does not always evict its oldest line."""
    return torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device)
