"""Ulysses around the ring: an all-to-all trades this rank's tokens of every head for every token of its own heads.

Each direction takes two all-to-alls for each group of heads. While one group computes, the next is on its way in
and the one before on its way out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Keys, Merged
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.records import PackedField, Records, TokenCounts, Unpack, received_bytes
from cp_kernels.parallel.ring import Ring, keys_from, sink_gradient, tokens_first
from cp_kernels.parallel.transport import Group
from cp_kernels.plan.heads import HeadAssignment, Heads, assign_heads, regular_parts, separate_copies
from cp_kernels.plan.runs import Run, count

_MOST_GROUPS = 4
_PIPELINE_FROM = 1 << 20  # elements of a rank's queries; below that a collective's latency outweighs its bytes
_SAVED_PER_GROUP = 3  # the receive buffer, out and lse


def head_groups(elements: int, ranks: int) -> int:
    """`elements` is the mean size of the ranks' queries, which all ranks know."""
    return _MOST_GROUPS if ranks > 1 and elements >= _PIPELINE_FROM else 1


def saved_like(
    query: Tensor, keys: Keys, gathered: Sequence[int], groups: int, grid: Grid, out_dtype: torch.dtype
) -> list[Tensor]:
    """Empty tensors like those that `forward` saves, given the group's numbers of queries and keys."""
    saved = []
    for assigned in assign_heads(int(query.shape[2]), int(keys.key.shape[2]), grid.ulysses, groups):
        size = received_bytes(_input_payload(query, keys), assigned, grid.ulysses_rank, *gathered)
        heads = count([assigned[grid.ulysses_rank].query])
        saved += [
            query.new_empty(size, dtype=torch.uint8),
            *results_like(query, keys.value, gathered[0], heads, out_dtype),
        ]
    return saved


def results_like(
    query: Tensor, value: Tensor, queries: int, heads: int, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """An empty out and lse."""
    batch = query.shape[0]
    out = query.new_empty((batch, queries, heads, value.shape[3]), dtype=out_dtype)
    return out, query.new_empty((batch, heads, queries), dtype=torch.float32)


@dataclass
class Ulysses:
    ring: Ring
    group: Group
    tokens: TokenCounts
    assignment: HeadAssignment
    per_kv: int  # query heads for each K/V head

    def forward(
        self, query: Tensor, keys: Keys, sinks: Tensor | None, with_lse: bool, training: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """out, lse (zeros unless `with_lse`), and what `backward` needs (if `training`)."""
        batch, tokens, heads, _ = query.shape
        like_out = query[..., :1].expand(-1, -1, -1, keys.value.shape[3])
        lse = query.new_empty((batch, heads, tokens), dtype=torch.float32)
        like = [PackedField(like_out), PackedField(tokens_first(lse))] if with_lse else [PackedField(like_out)]
        saved, pending = [], PendingOutputs(lambda: [query.new_empty(like_out.shape), tokens_first(lse)])
        for assigned, (buffer, inputs) in zip(
            self.assignment, self._arriving(_input_payload(query, keys)), strict=True
        ):
            own = assigned[self.group.rank]
            own_sinks = None if sinks is None else sinks[slice(*own.query)]
            own_out, own_lse = self._attend(*_as_inputs(inputs, keys), own_sinks, own)
            pending.add(self._records(like, assigned).to_tokens([own_out.to(query.dtype), tokens_first(own_lse)]))
            if training:
                saved += [buffer, own_out, own_lse]
        return pending.finish()[0], lse if with_lse else lse.zero_(), saved

    def backward(
        self, query: Tensor, keys: Keys, sinks: Tensor | None, dout: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        """dq, dk, dv and, with sinks, their gradient at this rank's heads. Of `query` and `keys` it reads no values."""
        batch, tokens, kv_heads, _ = keys.key.shape
        separate, copies = separate_copies(self.assignment)
        all_copies = count(copy for copy, _ in copies)
        shares_kv = all_copies > kv_heads
        like_kv = (x[:, :, :1].expand(batch, tokens, all_copies, -1) for x in (keys.key, keys.value))
        like = [PackedField(query), *(PackedField(x, per_key=True, kv_heads=True) for x in like_kv)]
        pending = PendingOutputs(lambda: [item.tensor.new_empty(item.tensor.shape) for item in like])
        dsinks = [] if sinks is None else [sinks.new_zeros(sinks.shape)]

        for index, (_, (own_dout,)) in enumerate(self._arriving([PackedField(dout)])):
            assigned, own = self.assignment[index], self.assignment[index][self.group.rank]
            buffer, out, lse = saved[index * _SAVED_PER_GROUP : (index + 1) * _SAVED_PER_GROUP]
            inputs = _as_inputs(self._records(_input_payload(query, keys), assigned).views(buffer), keys)
            records, merged = (
                self._records(like, separate[index] if shares_kv else assigned),
                Merged(out, own_dout, lse),
            )
            pending.add(records.to_tokens(self._attend_backward(*inputs, merged, own)))
            if sinks is not None:
                dsinks[0][slice(*own.query)] = sink_gradient(sinks[slice(*own.query)], merged)
        dq, dk, dv = pending.finish()
        return [dq, *(self._add_copies(x, copies, kv_heads) if shares_kv else x for x in (dk, dv)), *dsinks]

    def _records(self, payload: Sequence[PackedField], assigned: Sequence[Heads]) -> Records:
        return Records(payload, assigned, self.tokens, self.group, self.ring.ops)

    def _arriving(self, payload: Sequence[PackedField]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each group's buffer and its views. The next group leaves once this one is in, so they never compete."""
        groups = [self._records(payload, assigned) for assigned in self.assignment]
        upcoming = groups[0].to_heads()
        for index, records in enumerate(groups):
            buffer, transfers = upcoming
            while transfers:
                transfers.pop(0).wait()  # and let go of its send buffer
            if index + 1 < len(groups):
                upcoming = groups[index + 1].to_heads()
            yield buffer, records.views(buffer)

    def _attend(self, query: Tensor, keys: Keys, sinks: Tensor | None, own: Heads) -> tuple[Tensor, Tensor]:
        results = []
        for part in regular_parts(own, self.per_kv):
            heads = slice(*part.query)
            results.append(self.ring.forward(query[:, :, heads], _heads_of(keys, part), _at(sinks, heads, 0)))
        if not results:
            return results_like(query, keys.value, query.shape[1], 0, self.ring.out_dtype)
        outs, lses = zip(*results, strict=True)
        return _cat(outs, dim=2), _cat(lses, dim=1)

    def _attend_backward(self, query: Tensor, keys: Keys, merged: Merged, own: Heads) -> list[Tensor]:
        results = []
        for part in regular_parts(own, self.per_kv):
            heads = slice(*part.query)
            part_merged = Merged(merged.out[:, :, heads], merged.dout[:, :, heads], merged.lse[:, heads])
            results.append(self.ring.backward(query[:, :, heads], _heads_of(keys, part), part_merged))
        if not results:
            return [query, keys.key, keys.value]  # they have no heads, so they stand for their gradients
        return [_cat(parts, dim=2) for parts in zip(*results, strict=True)]

    def _add_copies(self, gradients: Tensor, copies: Sequence[tuple[Run, Run]], kv_heads: int) -> Tensor:
        batch, tokens, _, dim = gradients.shape
        total = gradients.new_zeros((batch, tokens, kv_heads, dim), dtype=torch.float32)
        for copy, original in copies:
            heads = total[:, :, slice(*original)]
            self.ring.ops.accumulate((heads, gradients[:, :, slice(*copy)]), heads)
        return total.to(gradients.dtype)


class PendingOutputs:
    """The groups' results on their way out. Each is unpacked once the next is sent, so two at most hold buffers."""

    def __init__(self, make_targets: Callable[[], list[Tensor]]) -> None:
        self.make_targets = make_targets  # called only when the first group has arrived
        self.targets: list[Tensor] = []
        self.in_flight: Unpack | None = None

    def add(self, unpack: Unpack) -> None:
        self.finish()
        self.in_flight = unpack

    def finish(self) -> list[Tensor]:
        if self.in_flight is not None:
            self.targets = self.targets or self.make_targets()
            self.in_flight(self.targets)
        return self.targets


def _input_payload(query: Tensor, keys: Keys) -> list[PackedField]:
    payload = [PackedField(query), *(PackedField(x, per_key=True, kv_heads=True) for x in (keys.key, keys.value))]
    if keys.mask is not None:
        payload.append(PackedField(tokens_first(keys.mask), per_key=True))
    if keys.bias is not None:
        payload.append(PackedField(keys.bias.transpose(1, 2)))
    return payload


def _as_inputs(views: list[Tensor], like: Keys) -> tuple[Tensor, Keys]:
    """The reverse of `_input_payload`."""
    if like.bias is None:
        return views[0], keys_from(views[1:], None)
    return views[0], keys_from(views[1:-1], views[-1].transpose(1, 2))


def _heads_of(keys: Keys, part: Heads) -> Keys:
    heads, kv_heads = slice(*part.query), slice(*part.kv)
    return Keys(
        keys.key[:, :, kv_heads], keys.value[:, :, kv_heads], _at(keys.mask, heads, 1), _at(keys.bias, heads, 1)
    )


def _at(x: Tensor | None, heads: slice, dim: int) -> Tensor | None:
    """Some heads of a tensor that may be absent, or have one head for all."""
    return x if x is None or x.shape[dim] == 1 else x.narrow(dim, heads.start, heads.stop - heads.start)


def _cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
