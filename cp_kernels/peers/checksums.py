"""A few numbers that stand for a tensor's values, computed on its device."""

import torch
from torch import Tensor

_CHUNK = 1 << 22  # elements at a time, so that a large tensor needs little more memory
_SAMPLE = 1 << 15
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}


def checksum(tensor: Tensor) -> Tensor:
    """Return an int64 that changes with any bit."""
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if flat.numel():
        words = flat.as_strided(flat.shape, (1,)).view(_INTEGERS[flat.element_size()])
        weights = _weights(0, min(len(words), _CHUNK), tensor.device)
        for chunk in words.split(_CHUNK):
            total = total * 0x5851F42D4C957F2D + (chunk * weights[: len(chunk)]).sum()
    return total


def sketch(tensor: Tensor) -> Tensor:
    """Return the norm, and a few sums with random signs. Each sum moves by about the norm of any change."""
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    parts = []
    for index, chunk in enumerate(flat.split(_CHUNK)):
        values = chunk.float().nan_to_num(0.0).clamp(-1e4, 1e4)  # a mask's -inf must not dominate the sums
        weights = _weights(index * _CHUNK, len(chunk), tensor.device)
        bits = torch.arange(59, 63, device=tensor.device)[:, None]
        sums = torch.where((weights >> bits) & 1 == 1, values, -values).sum(1)
        parts.append(torch.cat([values.square().sum()[None], sums]))
    total = torch.stack(parts).sum(0)
    return torch.cat([total[:1].sqrt(), total[1:]])


def sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced elements, of a tensor that may be as large as a sequence's logits."""
    return tensor.flatten()[:: tensor.numel() // _SAMPLE | 1]


class Pending:
    """A summary on its way to the host. Reading it waits only for the work that was queued before it was made."""

    def __init__(self, summary: Tensor) -> None:
        self._values = summary.to("cpu", non_blocking=summary.is_cuda)
        self._copied = torch.cuda.current_stream(summary.device).record_event() if summary.is_cuda else None

    def peek(self) -> Tensor | None:
        """Return the summary if it is there. This never waits."""
        return self._values if self._copied is None or self._copied.query() else None

    def read(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._values


def to_host(summaries: list[Tensor]) -> list[Tensor]:
    """Return their copies on the CPU, with one wait for each device."""
    moved = [x.to("cpu", non_blocking=x.is_cuda) for x in summaries]
    for device in {x.device for x in summaries if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return moved


def _weights(start: int, count: int, device: torch.device) -> Tensor:
    """Return an odd, scrambled int64 for each element, so that a change of order shows too."""
    mixed = torch.arange(start + 1, start + count + 1, device=device) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D) | 1
