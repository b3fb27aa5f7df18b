"""Ulysses around the ring: an all-to-all trades this rank's tokens of every head for every token of its own heads.

Each direction takes two all-to-alls for each group of heads. While one group computes, the next is on its way in
and the one before on its way out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Keys, Merged
from cp_kernels.parallel.comm import Group
from cp_kernels.parallel.grid import Grid
from cp_kernels.parallel.records import Cargo, Records, Tokens, received_bytes
from cp_kernels.parallel.ring import Ring
from cp_kernels.plan.heads import Deal, Heads, deal_heads, regular_parts, separate_copies
from cp_kernels.plan.runs import Run, count

_MOST_GROUPS = 4
_PIPELINE_FROM = 1 << 20  # elements of a rank's queries; below that a collective's latency outweighs its bytes
_SAVED_PER_GROUP = 3  # the receive buffer, out and lse


def head_groups(elements: int, ranks: int) -> int:
    """`elements` is the mean size of the ranks' queries, which all ranks know."""
    return _MOST_GROUPS if ranks > 1 and elements >= _PIPELINE_FROM else 1


def saved_like(query: Tensor, keys: Keys, gathered: Sequence[int], groups: int, grid: Grid) -> list[Tensor]:
    """Empty tensors like those that `forward` saves, given the group's numbers of queries and keys."""
    saved = []
    for dealt in deal_heads(int(query.shape[2]), int(keys.key.shape[2]), grid.ulysses, groups):
        size = received_bytes(_input_cargo(query, keys), dealt, grid.ulysses_rank, *gathered)
        heads = count([dealt[grid.ulysses_rank].query])
        saved += [query.new_empty(size, dtype=torch.uint8), *results_like(query, keys.value, gathered[0], heads)]
    return saved


def results_like(query: Tensor, value: Tensor, queries: int, heads: int) -> tuple[Tensor, Tensor]:
    """An empty out and lse."""
    batch = query.shape[0]
    out = query.new_empty((batch, queries, heads, value.shape[3]))
    return out, query.new_empty((batch, heads, queries), dtype=torch.float32)


@dataclass
class Ulysses:
    ring: Ring
    group: Group
    tokens: Tokens
    deal: Deal
    per_kv: int  # query heads for each K/V head

    def forward(
        self, query: Tensor, keys: Keys, sinks: Tensor | None, with_lse: bool, training: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """out, lse (left unwritten unless `with_lse`), and what `backward` needs (if `training`)."""
        out, lse = results_like(query, keys.value, query.shape[1], query.shape[2])
        results = [Cargo(out), Cargo(_tokens_first(lse))] if with_lse else [Cargo(out)]
        saved, unpacks = [], []
        for dealt, (buffer, inputs) in zip(self.deal, self._arriving(_input_cargo(query, keys)), strict=True):
            own = dealt[self.group.rank]
            own_sinks = None if sinks is None else sinks[slice(*own.query)]
            own_out, own_lse = self._attend(*_as_inputs(inputs, keys), own_sinks, own)
            unpacks.append(self._records(results, dealt).to_tokens([own_out, _tokens_first(own_lse)]))
            if training:
                saved += [buffer, own_out, own_lse]
        for unpack in unpacks:
            unpack()
        return out, lse, saved

    def backward(self, query: Tensor, keys: Keys, dout: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        """dq, dk and dv. Of `query` and `keys` it reads only shapes and dtypes."""
        batch, tokens, kv_heads, _ = keys.key.shape
        separate, copies = separate_copies(self.deal)
        all_copies = count(copy for copy, _ in copies)
        shares_kv = all_copies > kv_heads
        dq = query.new_empty(query.shape)
        dk, dv = (x.new_empty((batch, tokens, all_copies, x.shape[3])) for x in (keys.key, keys.value))
        gradients = [Cargo(dq), *(Cargo(x, per_key=True, kv_heads=True) for x in (dk, dv))]

        unpacks = []
        for index, (_, (own_dout,)) in enumerate(self._arriving([Cargo(dout)])):
            dealt = self.deal[index]
            buffer, out, lse = saved[index * _SAVED_PER_GROUP : (index + 1) * _SAVED_PER_GROUP]
            inputs = _as_inputs(self._records(_input_cargo(query, keys), dealt).views(buffer), keys)
            own = self._attend_backward(*inputs, Merged(out, own_dout, lse), dealt[self.group.rank])
            unpacks.append(self._records(gradients, separate[index] if shares_kv else dealt).to_tokens(own))
        for unpack in unpacks:
            unpack()
        return [dq, *(self._add_copies(x, copies, kv_heads) if shares_kv else x for x in (dk, dv))]

    def _records(self, cargo: Sequence[Cargo], dealt: Sequence[Heads]) -> Records:
        return Records(cargo, dealt, self.tokens, self.group, self.ring.ops)

    def _arriving(self, cargo: Sequence[Cargo]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each group's buffer and its views. The next group leaves once this one is in, so they never compete."""
        groups = [self._records(cargo, dealt) for dealt in self.deal]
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
            return results_like(query, keys.value, query.shape[1], heads=0)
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
            self.ring.ops.accumulate(heads, gradients[:, :, slice(*copy)], heads)
        return total.to(gradients.dtype)


def _input_cargo(query: Tensor, keys: Keys) -> list[Cargo]:
    cargo = [Cargo(query), *(Cargo(x, per_key=True, kv_heads=True) for x in (keys.key, keys.value))]
    if keys.mask is not None:
        cargo.append(Cargo(_tokens_first(keys.mask), per_key=True))
    if keys.bias is not None:
        cargo.append(Cargo(keys.bias.transpose(1, 2)))
    return cargo


def _as_inputs(views: list[Tensor], like: Keys) -> tuple[Tensor, Keys]:
    """The reverse of `_input_cargo`."""
    mask = None if like.mask is None else views[3][..., 0].mT
    bias = None if like.bias is None else views[-1].transpose(1, 2)
    return views[0], Keys(views[1], views[2], mask, bias)


def _tokens_first(x: Tensor) -> Tensor:
    """(batch, heads, tokens) as (batch, tokens, heads, 1)."""
    return x.mT[..., None]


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
