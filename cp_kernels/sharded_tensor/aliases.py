"""Tensors that would share memory if they were whole, and may not as shards.

A true view shares its base's `Buffer`. A gathered view gets a buffer of its own in the same family, and so does the
result of `reshape` or `contiguous`, since strides that only the whole tensor has decide whether those copy. A write
leaves the family's other buffers stale, and reading one is refused.
"""

STALE = (
    "this sharded tensor is read after an in-place write to a reshaped or gathered form of it, which the whole tensor "
    "might have seen. Write out of place, or clone() before the write; or call the model inside cp_kernels.unsharded"
)


class Buffer:
    __slots__ = ("seen", "writes")

    def __init__(self, relative: "Buffer | None" = None) -> None:
        self.writes: list[int] = [0] if relative is None else relative.writes  # one count for the family
        self.seen = self.writes[0]


def note_write(*current: Buffer) -> None:
    """These buffers of one family hold the new values."""
    current[0].writes[0] += 1
    for buffer in current:
        buffer.seen = buffer.writes[0]
