"""Receive buffers that a ring's rounds reuse, so that its memory does not grow with their number."""

from collections.abc import Sequence

from torch import Tensor

from cp_kernels.parallel.payload import Payload


class ReceiveBuffers:
    """For K/V or their gradients. Round t gets buffer t % count, so the device must be done with round t - count."""

    def __init__(self, key: Tensor, value: Tensor, rows: Sequence[int], count: int) -> None:
        """`rows` are each round's. No round has more heads than `key` and `value`."""
        self.count, self._like, self._rows = count, (key, value), rows
        self._buffers: dict[int, list[Tensor]] = {}

    def take(self, round_index: int, heads: int) -> Payload:
        """Return dense tensors for a round that has rows. A buffer lives from its first such round to its last."""
        index, rows = round_index % self.count, self._rows[round_index]
        later = max(self._rows[round_index + self.count :: self.count], default=0)
        buffers = self._buffers.pop(index, None) or [
            x.new_empty((x.shape[0], max(rows, later), *x.shape[2:])) for x in self._like
        ]
        if later:
            self._buffers[index] = buffers
        key, value = buffers if buffers[0].shape[1:3] == (rows, heads) else (_front(x, rows, heads) for x in buffers)
        return Payload(key=key, value=value)


def _front(buffer: Tensor, rows: int, heads: int) -> Tensor:
    batch, _, _, dim = buffer.shape
    return buffer.as_strided((batch, rows, heads, dim), (rows * heads * dim, heads * dim, dim, 1))
