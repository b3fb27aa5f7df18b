"""Constant tensors for kernels, uploaded once and without waiting for the device."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from cp_kernels.ops.compat import current_stream
from cp_kernels.tape import atomic

_CAPTURED: dict[int, Tensor] = {}  # a CUDA graph reads these again at each replay, for as long as it lives


class _Thread(threading.local):
    may_be_in_a_pool = False


_thread = _Thread()


class DeviceConstant:
    """A CPU tensor and its copies on GPUs. Keep it in a bounded cache, and ask `on` at each launch."""

    def __init__(self, host: Tensor) -> None:
        self.host = host
        self._copies: dict[tuple[int, int], Tensor] = {}

    @atomic
    def on(self, device: torch.device) -> Tensor:
        """The tensor, for use on the device's current stream."""
        if device.type != "cuda":
            return self.host.to(device)
        if torch.cuda.is_current_stream_capturing():
            return self._for_a_graph(device)
        # With a copy for each stream, the stream itself orders the upload, the uses and the memory's reuse.
        key = (device.index, current_stream(device))
        if key not in self._copies:
            self._copies[key] = _empty_like(self.host, device).copy_(self.host.pin_memory(), non_blocking=True)
        return self._copies[key]

    def _for_a_graph(self, device: torch.device) -> Tensor:
        """A capture starts on an idle device, so the warm-up's copy has arrived, whichever stream that was on."""
        warm = [copy for (index, _), copy in self._copies.items() if index == device.index]
        kept = warm[0] if warm else self.host.pin_memory()
        _CAPTURED[id(kept)] = kept
        return kept.to(device, non_blocking=True)


@contextmanager
def outside_graph_pools() -> Iterator[None]:
    """Around a call that Inductor may be warming up for a CUDA graph.

    It then takes all that the thread allocates from the graph's pool, where only the graph's results may stay alive.
    """
    outer, _thread.may_be_in_a_pool = _thread.may_be_in_a_pool, True
    try:
        yield
    finally:
        _thread.may_be_in_a_pool = outer


def _empty_like(host: Tensor, device: torch.device) -> Tensor:
    if not _thread.may_be_in_a_pool:
        return torch.empty_like(host, device=device)

    def allocate(stream: torch.cuda.Stream) -> Tensor:
        with torch.cuda.stream(stream):
            return torch.empty_like(host, device=device)

    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(allocate, torch.cuda.current_stream(device)).result()
