"""The byte layouts of what is sent: Ulysses' records and the ring's selected rows."""

from collections.abc import Sequence
from typing import NamedTuple

from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.pieces import Packing, Piece, aligned
from cp_kernels.plan.runs import Run, Runs, consecutive, count, with_rows

_SECTOR = 32  # bytes. Records that straddle a GPU's memory sectors pack about 5% slower.


class Field(NamedTuple):
    """A (batch, tokens, heads, dim) tensor in an all-to-all."""

    batch: int
    head_bytes: int  # dim * itemsize
    heads: tuple[Run, ...]  # for each rank, the heads that it computes with

    def batch_bytes(self, rank: int) -> int:
        start, stop = self.heads[rank]
        return (stop - start) * self.head_bytes


class Side(NamedTuple):
    """One end of an all-to-all: its buffer, and the bytes in it for each peer."""

    packing: Packing
    sizes: list[int]
    zero_padding: bool  # what travels to the heads is saved, and the op's results must not hold stray bytes


class Exchange(NamedTuple):
    """An all-to-all of per-token records, `[peer][token][field][batch][heads][dim]`, in either direction."""

    by_tokens: Side  # this rank's tokens, with every head
    by_heads: Side  # every token, with this rank's heads; one stride serves them all, so fields are views


def record_bytes(fields: Sequence[Field], rank: int) -> int:
    """The size of one token's record on its way to or from the rank that has the heads."""
    return sum(aligned(field.batch * field.batch_bytes(rank), _SECTOR) for field in fields)


def most_record_bytes(field: Field, rank: int) -> int:
    """The field's share of the records of all groups of heads: at worst, each head is padded by itself."""
    return count([field.heads[rank]]) * aligned(field.batch * field.head_bytes, _SECTOR)


def plan_exchange(fields: tuple[Field, ...], tokens: tuple[int, ...], rank: int) -> Exchange:
    sizes = [tokens[rank] * record_bytes(fields, peer) for peer in range(len(tokens))]
    pieces = [
        piece
        for peer, (offset, _) in enumerate(consecutive(sizes))
        for piece in _records(fields, peer, tokens[rank], offset)
    ]
    has_padding = any(
        field.batch * field.batch_bytes(peer) % _SECTOR for field in fields for peer in range(len(tokens))
    )
    by_tokens = Side(Packing(tuple(pieces), sum(sizes)), sizes, has_padding)

    sizes = [length * record_bytes(fields, rank) for length in tokens]
    pieces = [
        piece._replace(head_start=0, head_stop=piece.head_stop - piece.head_start)
        for piece in _records(fields, rank, sum(tokens), 0)
    ]
    return Exchange(by_tokens, Side(Packing(tuple(pieces), sum(sizes)), sizes, False))


def _records(fields: Sequence[Field], rank: int, tokens: int, offset: int) -> list[Piece]:
    record = record_bytes(fields, rank)
    pieces = []
    for index, field in enumerate(fields):
        if tokens and field.batch_bytes(rank):
            pieces.append(Piece(index, 0, tokens, *field.heads[rank], offset, field.batch_bytes(rank), record))
        offset += record_bytes([field], rank)
    return pieces


@sized_cache(256, 8 << 20, lambda result, *_: 300 * len(result[0].pieces))
def plan_rows(shapes: tuple[tuple[int, int, int], ...], rows: Runs) -> tuple[Packing, Runs]:
    """Some rows of tensors of the given (batch, heads, head bytes), as dense tensors, and the bytes that each takes."""
    pieces, extents, offset = [], [], 0
    for index, (batch, heads, head_bytes) in enumerate(shapes):
        token = heads * head_bytes
        for (start, stop), row in with_rows(rows):
            pieces.append(Piece(index, start, stop, 0, heads, offset + row * token, count(rows) * token, token))
        extents.append((offset, offset + batch * count(rows) * token))
        offset = aligned(extents[-1][1])
    return Packing(tuple(pieces), offset), tuple(extents)
