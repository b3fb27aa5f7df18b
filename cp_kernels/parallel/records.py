"""Moving a payload between Ulysses' two layouts, with one pack and one all-to-all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps
from cp_kernels.parallel.payload import Payload
from cp_kernels.parallel.transport import Transfer, Transport
from cp_kernels.plan.heads import Heads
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
    """A field of a payload, (batch, this rank's tokens, all heads, dim), and the heads that each rank gets of it."""

    name: str
    tensor: Tensor
    field: Field


def packed_fields(payload: Payload, assigned: Sequence[Heads], is_first: bool = True) -> list[PackedField]:
    """Those that any rank gets heads of. One head that stands for all goes to every rank, with its first group."""
    found = []
    for name, tensor in payload.fields().items():
        batch, _, heads, dim = tensor.shape
        runs = [own.kv if name in _KV_HEADS else own.query for own in assigned]
        if name in _MAY_BE_SHARED and heads == 1:
            runs = [(0, int(is_first and start < stop)) for start, stop in runs]
        if any(start < stop for start, stop in runs):
            found.append(PackedField(name, tensor, Field(batch, dim * tensor.element_size(), tuple(runs))))
    return found


def most_received_bytes(payload: Payload, assigned: Sequence[Heads], rank: int, queries: int, keys: int) -> int:
    """Room for these heads' records, in whatever groups they come. The group's numbers of tokens may be symbolic."""
    fields = packed_fields(payload, assigned)
    return sum((keys if name in _PER_KEY else queries) * most_record_bytes(field, rank) for name, _, field in fields)


class Records:
    """One group's heads of a payload. Queries travel apart from keys only if the ranks hold them in other numbers."""

    def __init__(self, fields: Sequence[PackedField], tokens: TokenCounts, transport: Transport, ops: FusedOps) -> None:
        self.tokens, self.transport, self.ops, self._like = tokens, transport, ops, fields[0].tensor
        members: dict[tuple[int, ...], list[PackedField]] = {}
        for field in fields:
            members.setdefault(tokens.of(field.name), []).append(field)
        self._sections: list[tuple[list[PackedField], Exchange]] = [
            (fields, plan_exchange(tuple(field for _, _, field in fields), counts, transport.rank))
            for counts, fields in members.items()
        ]
        self._sizes = [exchange.by_heads.packing.size for _, exchange in self._sections]
        self.size = sum(self._sizes)  # bytes, of all tokens with this rank's heads

    def to_heads(self, buffer: Tensor) -> list[Transfer]:
        """Send the payload. Once the transfers are done, `views` reads the buffer."""
        transfers = []
        for (fields, (by_tokens, by_heads)), section in zip(self._sections, buffer.split(self._sizes), strict=True):
            packed = self._packed([field.tensor for field in fields], by_tokens)
            transfers.append(self.transport.all_to_all(packed, by_tokens.sizes, section, by_heads.sizes))
        return transfers

    def views(self, buffer: Tensor) -> Payload:
        """The fields that this rank has heads of, as (batch, all tokens, its heads, dim), with no copy."""
        views, start = {}, 0
        for fields, (_, (packing, _, _)) in self._sections:
            for piece in packing.pieces:
                name, like, _ = fields[piece.tensor]
                (batch, _, _, dim), size = like.shape, like.element_size()
                # A batch of one may have any stride. Kernels expect the largest.
                batch_stride = piece.batch_stride if batch > 1 else piece.token_stride * piece.token_stop
                views[name] = buffer.view(like.dtype).as_strided(
                    (batch, piece.token_stop, piece.head_stop, dim),
                    (batch_stride // size, piece.token_stride // size, dim, 1),
                    (buffer.storage_offset() + start + piece.offset) // size,
                )
            for name, like, field in fields:
                if name not in views and (heads := count([field.heads[self.transport.rank]])):  # no tokens, or no keys
                    tokens = sum(self.tokens.of(name))
                    views[name] = like.new_empty((like.shape[0], tokens, heads, like.shape[3]))
            start += packing.size
        return Payload(**views)

    def to_tokens(self, payload: Payload) -> Unpack:
        """Send tensors shaped as `views` gives them. Of the fields' own tensors it reads no values."""
        arriving, given = [], payload.fields()
        for fields, (by_tokens, by_heads) in self._sections:
            packed = self._packed([given.get(name, like) for name, like, _ in fields], by_heads)
            buffer = self.empty_bytes(by_tokens.packing.size)
            transfer = self.transport.all_to_all(packed, by_heads.sizes, buffer, by_tokens.sizes)
            arriving.append((transfer, buffer, by_tokens.packing, [field.name for field in fields]))

        def unpack(targets: Payload) -> None:
            for transfer, buffer, packing, names in arriving:
                transfer.wait()
                self.ops.unpack(buffer, packing, [getattr(targets, name) for name in names])

        return unpack

    def empty_bytes(self, size: int) -> Tensor:
        return self._like.new_empty(size, dtype=torch.uint8)

    def _packed(self, tensors: Sequence[Tensor], side: Side) -> Tensor:
        first, packing = tensors[0], side.packing
        fills_buffer = (
            len(packing.pieces) == len(tensors) == 1 and first.nbytes == packing.size and not side.zero_padding
        )
        if fills_buffer and first.shape[0] == 1 and first.is_contiguous():  # one sequence's output is its own records
            return first.view(-1).view(torch.uint8)
        buffer = self.empty_bytes(packing.size)
        self.ops.pack(tensors, packing, buffer.zero_() if side.zero_padding else buffer)
        return buffer
