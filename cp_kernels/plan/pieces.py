"""Where the parts of several tensors lie in one byte buffer: the input of the pack and unpack kernels."""

from dataclasses import dataclass
from typing import NamedTuple

ALIGNMENT = 16  # bytes: the widest load of a GPU thread
MAX_TERMS = 8  # in one launch of merge or accumulate


class Piece(NamedTuple):
    """`tensors[tensor][:, token_start:token_stop, head_start:head_stop]` of a (batch, tokens, heads, dim) tensor.

    In the buffer, the piece's heads of one token lie dense at `offset + b * batch_stride + t * token_stride`
    bytes, with t counted from `token_start`. A piece is never empty.
    """

    tensor: int
    token_start: int
    token_stop: int
    head_start: int
    head_stop: int
    offset: int
    batch_stride: int
    token_stride: int


@dataclass(frozen=True, eq=False)
class Packing:
    """All pieces of one buffer of `size` bytes. It hashes by identity, so kernels can cache their tables by it."""

    pieces: tuple[Piece, ...]
    size: int


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return (size + alignment - 1) // alignment * alignment
