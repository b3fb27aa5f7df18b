"""Receive buffers that a ring's stages take in turn, so that its memory does not grow with their number."""

from collections.abc import Sequence

from torch import Tensor

from cp_kernels.parallel.payload import Payload


class ReceiveBuffers:
    """Turn t gets buffer t % count. The caller sees to it that the device is done with turn t - count by then."""

    def __init__(self, largest: Payload, rows: Sequence[int], count: int) -> None:
        """`rows` are each turn's. No turn has more heads than `largest`."""
        self.count, self._largest, self._rows = count, largest, rows
        self._buffers: dict[int, Payload] = {}

    def take(self, turn: int, like: Payload) -> Payload:
        """Dense tensors of the turn's rows, or none if it has none. A buffer lives from its first turn to its last."""
        index, rows = turn % self.count, self._rows[turn]
        if not rows:
            return Payload()
        buffer = self._buffers.pop(index, None) or self._allocate(max(self._rows[turn :: self.count]))
        if any(self._rows[turn + self.count :: self.count]):
            self._buffers[index] = buffer
        return Payload(*[None if x is None else _front(flat, x, rows) for flat, x in zip(buffer, like, strict=True)])

    def _allocate(self, rows: int) -> Payload:
        return self._largest.map(lambda x: x.new_empty(x.shape[0] * rows * x.shape[2] * x.shape[3]))


def _front(flat: Tensor | None, like: Tensor, rows: int) -> Tensor:
    assert flat is not None
    batch, _, heads, dim = like.shape
    return flat.as_strided((batch, rows, heads, dim), (rows * heads * dim, heads * dim, dim, 1))
