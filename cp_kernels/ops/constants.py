"""Constant tensors for kernels, uploaded once and without waiting for the device."""

import torch
from torch import Tensor

from cp_kernels.ops.compat import current_stream
from cp_kernels.tape import atomic

_CAPTURED: list[Tensor] = []  # a CUDA graph reads these again at each replay, for as long as it lives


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
            _CAPTURED.append(self.host.pin_memory())
            return _CAPTURED[-1].to(device, non_blocking=True)
        # With a copy for each stream, the stream itself orders the upload, the uses and the memory's reuse.
        key = (device.index, current_stream(device))
        if key not in self._copies:
            self._copies[key] = self.host.pin_memory().to(device, non_blocking=True)
        return self._copies[key]
