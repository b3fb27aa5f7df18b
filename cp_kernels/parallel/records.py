"""Moving several tensors between Ulysses' two layouts, with one pack and one all-to-all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps
from cp_kernels.parallel.transport import Group, Transfer
from cp_kernels.plan.heads import Heads
from cp_kernels.plan.messages import Exchange, Field, Side, plan_exchange, record_bytes

Unpack = Callable[[Sequence[Tensor]], None]  # waits, and writes into tensors shaped as the payload


class PackedField(NamedTuple):
    """A (batch, this rank's tokens, all heads, dim) tensor. With one head that is not K/V's, every rank gets it."""

    tensor: Tensor
    per_key: bool = False  # its tokens are the keys, not the queries
    kv_heads: bool = False  # its heads are K/V's, not the queries'

    def field(self, assigned: Sequence[Heads]) -> Field:
        batch, _, heads, dim = self.tensor.shape
        runs = [own.kv if self.kv_heads else own.query for own in assigned]
        if heads == 1:
            runs = [(0, min(stop - start, 1)) for start, stop in runs]
        return Field(batch, dim * self.tensor.element_size(), tuple(runs))


class TokenCounts(NamedTuple):
    """How many tokens each rank of the group holds."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]


def received_bytes(
    payload: Sequence[PackedField], assigned: Sequence[Heads], rank: int, queries: int, keys: int
) -> int:
    """The size of the buffer of `Records.to_heads`, from the group's totals of tokens, which may be symbolic."""
    return sum((keys if item.per_key else queries) * record_bytes([item.field(assigned)], rank) for item in payload)


class Records:
    """The payload's heads of one group. Queries travel apart from keys only if the ranks hold them in other numbers."""

    def __init__(
        self,
        payload: Sequence[PackedField],
        assigned: Sequence[Heads],
        tokens: TokenCounts,
        group: Group,
        ops: FusedOps,
    ):
        self.payload, self.tokens, self.group, self.ops = payload, tokens, group, ops
        self.fields = [item.field(assigned) for item in payload]
        members: dict[tuple[int, ...], list[int]] = {}
        for index, item in enumerate(payload):
            members.setdefault(tokens.keys if item.per_key else tokens.queries, []).append(index)
        self.sections: list[tuple[list[int], Exchange]] = [
            (indices, plan_exchange(tuple(self.fields[index] for index in indices), counts, group.rank))
            for counts, indices in members.items()
        ]

    def to_heads(self) -> tuple[Tensor, list[Transfer]]:
        """Send the payload. Once the transfers are done, `views` reads the buffer."""
        sizes = [exchange.by_heads.packing.size for _, exchange in self.sections]
        buffer = self._bytes(sum(sizes))
        transfers = []
        for (indices, (by_tokens, by_heads)), section in zip(self.sections, buffer.split(sizes), strict=True):
            packed = self._packed([self.payload[index].tensor for index in indices], by_tokens)
            transfers.append(self.group.all_to_all(packed, by_tokens.sizes, section, by_heads.sizes))
        return buffer, transfers

    def views(self, buffer: Tensor) -> list[Tensor]:
        """The payload as (batch, all tokens, this rank's heads, dim), with no copy."""
        views, start = {}, 0
        for indices, (_, (packing, *_)) in self.sections:
            for piece in packing.pieces:
                like = self.payload[indices[piece.tensor]].tensor
                (batch, _, _, dim), size = like.shape, like.element_size()
                # A batch of one may have any stride. Kernels expect the largest.
                batch_stride = piece.batch_stride if batch > 1 else piece.token_stride * piece.token_stop
                views[indices[piece.tensor]] = buffer.view(like.dtype).as_strided(
                    (batch, piece.token_stop, piece.head_stop, dim),
                    (batch_stride // size, piece.token_stride // size, dim, 1),
                    (buffer.storage_offset() + start + piece.offset) // size,
                )
            start += packing.size
        return [views[index] if index in views else self._empty_view(index) for index in range(len(self.payload))]

    def to_tokens(self, tensors: Sequence[Tensor]) -> Unpack:
        """Send tensors shaped as `views` gives them. Of the payload it reads no values."""
        arriving = []
        for indices, (by_tokens, by_heads) in self.sections:
            packed = self._packed([tensors[index] for index in indices], by_heads)
            buffer = self._bytes(by_tokens.packing.size)
            transfer = self.group.all_to_all(packed, by_heads.sizes, buffer, by_tokens.sizes)
            arriving.append((transfer, buffer, by_tokens.packing, indices))

        def unpack(targets: Sequence[Tensor]) -> None:
            for transfer, buffer, packing, indices in arriving:
                transfer.wait()
                self.ops.unpack(buffer, packing, [targets[index] for index in indices])

        return unpack

    def _packed(self, tensors: Sequence[Tensor], side: Side) -> Tensor:
        first, packing = tensors[0], side.packing
        fills_buffer = (
            len(packing.pieces) == len(tensors) == 1 and first.nbytes == packing.size and not side.zero_padding
        )
        if fills_buffer and first.shape[0] == 1 and first.is_contiguous():  # one sequence's output is its own records
            return first.view(-1).view(torch.uint8)
        buffer = self._bytes(packing.size)
        self.ops.pack(tensors, packing, buffer.zero_() if side.zero_padding else buffer)
        return buffer

    def _empty_view(self, index: int) -> Tensor:
        like, per_key, _ = self.payload[index]
        start, stop = self.fields[index].heads[self.group.rank]
        tokens = sum(self.tokens.keys if per_key else self.tokens.queries)
        return like.new_empty((like.shape[0], tokens, stop - start, like.shape[3]))

    def _bytes(self, size: int) -> Tensor:
        return self.payload[0].tensor.new_empty(size, dtype=torch.uint8)
