"""Moving a payload between Ulysses' two layouts, with one pack and one all-to-all.

One launch packs the fields as [destination][token][field][batch][heads][dim]. After the all-to-all, the receive buffer
holds the whole sequence, and each field is a strided view of it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps
from cp_kernels.parallel.payload import Payload
from cp_kernels.parallel.transport import Transfer, Transport
from cp_kernels.plan.heads import HeadAssignment, Heads
from cp_kernels.plan.messages import Exchange, Field, Side, most_record_bytes, plan_exchange
from cp_kernels.plan.runs import count

Unpack = Callable[[Payload], None]  # waits, and writes into tensors shaped as the payload

_PER_KEY = ("key", "value", "key_mask")  # their tokens are the keys, not the queries
_KV_HEADS = ("key", "value")
_MAY_BE_SHARED = ("key_mask", "bias")


class TokenCounts(NamedTuple):
    """How many tokens each rank of the group holds."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]

    def of(self, field: str) -> tuple[int, ...]:
        return self.keys if field in _PER_KEY else self.queries


class PackedField(NamedTuple):
    """The sizes of one of a payload's fields."""

    name: str
    batch: int
    heads: int
    head_bytes: int

    def for_ranks(self, assigned: Sequence[Heads], is_first: bool = True) -> Field:
        """One head that stands for all goes to every rank that has heads, with its first group."""
        runs = [own.kv if self.name in _KV_HEADS else own.query for own in assigned]
        if self.name in _MAY_BE_SHARED and self.heads == 1:
            runs = [(0, int(is_first and start < stop)) for start, stop in runs]
        return Field(self.batch, self.head_bytes, tuple(runs))


class _Section(NamedTuple):
    """The fields that travel in one all-to-all. Queries go apart from keys only if ranks hold them in other numbers."""

    names: tuple[str, ...]
    exchange: Exchange
    empty: tuple[tuple[str, int, int], ...]  # the name, tokens and heads of those that this rank gets no bytes of


def most_received_bytes(payload: Payload, assigned: Sequence[Heads], rank: int, queries: int, keys: int) -> int:
    """Room for these heads' records, in whatever groups they come. The group's numbers of tokens may be symbolic."""
    return sum(
        (keys if field.name in _PER_KEY else queries) * most_record_bytes(field.for_ranks(assigned), rank)
        for field in _packed_fields(payload.fields())
    )


def records_of(
    payload: Payload, assignment: HeadAssignment, tokens: TokenCounts, transport: Transport, ops: FusedOps
) -> list["Records"]:
    """For each group of heads."""
    tensors = payload.fields()
    groups = _plan(_packed_fields(tensors), assignment, tokens, transport.rank)
    return [Records(tensors, sections, transport, ops) for sections in groups]


class Records:
    """One group's heads of a payload, whose tensors are (batch, this rank's tokens, all heads, dim)."""

    def __init__(
        self, tensors: dict[str, Tensor], sections: Sequence[_Section], transport: Transport, ops: FusedOps
    ) -> None:
        self._tensors, self._sections, self._transport, self._ops = tensors, sections, transport, ops
        self._sizes = [section.exchange.by_heads.packing.size for section in sections]
        self.size = sum(self._sizes)  # bytes, of all tokens with this rank's heads

    def to_heads(self, buffer: Tensor) -> list[Transfer]:
        """Send the payload. Once the transfers are done, `views` reads the buffer."""
        transfers, parts = [], buffer.split_with_sizes(self._sizes) if len(self._sizes) > 1 else (buffer,)
        for (names, (by_tokens, by_heads), _), part in zip(self._sections, parts, strict=True):
            packed = self._packed([self._tensors[name] for name in names], by_tokens)
            transfers.append(self._transport.all_to_all(packed, by_tokens.sizes, part, by_heads.sizes))
        return transfers

    def views(self, buffer: Tensor) -> Payload:
        """The fields that this rank has heads of, as (batch, all tokens, its heads, dim), with no copy."""
        views, start = {}, buffer.storage_offset()
        for names, (_, (packing, _, _)), empty in self._sections:
            for piece in packing.pieces:
                like = self._tensors[names[piece.tensor]]
                (batch, _, _, dim), size = like.shape, like.itemsize
                # A batch of one may have any stride. Kernels expect the largest.
                batch_stride = piece.batch_stride if batch > 1 else piece.token_stride * piece.token_stop
                views[names[piece.tensor]] = buffer.view(like.dtype).as_strided(
                    (batch, piece.token_stop, piece.head_stop, dim),
                    (batch_stride // size, piece.token_stride // size, dim, 1),
                    (start + piece.offset) // size,
                )
            for name, tokens, heads in empty:
                like = self._tensors[name]
                views[name] = like.new_empty((like.shape[0], tokens, heads, like.shape[3]))
            start += packing.size
        return Payload(**views)

    def to_tokens(self, payload: Payload) -> Unpack:
        """Send tensors shaped as `views` gives them. Of this object's own tensors it reads no values."""
        arriving, given = [], self._tensors | payload.fields()
        for names, (by_tokens, by_heads), _ in self._sections:
            packed = self._packed([given[name] for name in names], by_heads)
            buffer = self.empty_bytes(by_tokens.packing.size)
            transfer = self._transport.all_to_all(packed, by_heads.sizes, buffer, by_tokens.sizes)
            arriving.append((transfer, buffer, by_tokens.packing, names))

        def unpack(targets: Payload) -> None:
            for transfer, buffer, packing, names in arriving:
                transfer.wait()
                self._ops.unpack(buffer, packing, [getattr(targets, name) for name in names])

        return unpack

    def empty_bytes(self, size: int) -> Tensor:
        return next(iter(self._tensors.values())).new_empty(size, dtype=torch.uint8)

    def _packed(self, tensors: Sequence[Tensor], side: Side) -> Tensor:
        first, packing = tensors[0], side.packing
        fills_buffer = (
            len(packing.pieces) == len(tensors) == 1 and first.nbytes == packing.size and not side.zero_padding
        )
        if fills_buffer and first.shape[0] == 1 and first.is_contiguous():  # one sequence's output is its own records
            return first.view(-1).view(torch.uint8)
        buffer = self.empty_bytes(packing.size)
        self._ops.pack(tensors, packing, buffer.zero_() if side.zero_padding else buffer)
        return buffer


def _packed_fields(tensors: dict[str, Tensor]) -> tuple[PackedField, ...]:
    return tuple([PackedField(name, x.shape[0], x.shape[2], x.shape[3] * x.itemsize) for name, x in tensors.items()])


@lru_cache(maxsize=256)
def _plan(
    fields: tuple[PackedField, ...], assignment: HeadAssignment, tokens: TokenCounts, rank: int
) -> list[list[_Section]]:
    groups = []
    for index, assigned in enumerate(assignment):
        members: dict[tuple[int, ...], dict[str, Field]] = {}
        for packed in fields:
            field = packed.for_ranks(assigned, is_first=index == 0)
            if count(field.heads):
                members.setdefault(tokens.of(packed.name), {})[packed.name] = field
        groups.append([_section(named, counts, rank) for counts, named in members.items()])
    return groups


def _section(fields: dict[str, Field], tokens: tuple[int, ...], rank: int) -> _Section:
    empty = [
        (name, sum(tokens), count([field.heads[rank]]))
        for name, field in fields.items()
        if count([field.heads[rank]]) and not sum(tokens) * field.head_bytes
    ]
    return _Section(tuple(fields), plan_exchange(tuple(fields.values()), tokens, rank), tuple(empty))
