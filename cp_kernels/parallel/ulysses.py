"""Ulysses around the ring: an all-to-all trades this rank's tokens of every head for every token of its own heads.

Each direction takes two all-to-alls for each group of heads. While one group computes, the next is on its way in
and the one before on its way out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cp_kernels.blocks.accumulation import RowSum
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.payload import Payload, tokens_first
from cp_kernels.parallel.pipeline import PendingOutputs, arriving
from cp_kernels.parallel.records import Records, TokenCounts, most_received_bytes, records_of
from cp_kernels.parallel.runner import Gradients, InnerRunner, Inputs, Kernels, Results, join_heads
from cp_kernels.parallel.transport import Transport
from cp_kernels.plan.heads import (
    HeadAssignment,
    Heads,
    assign_heads,
    first_uses,
    last_uses,
    regular_parts,
    separate_copies,
)
from cp_kernels.plan.pieces import MAX_TERMS
from cp_kernels.plan.runs import Run, count, depths, share


def saved_like(inputs: Inputs, gathered: Sequence[int], ranks: int, rank: int, dtype: torch.dtype) -> list[Tensor]:
    """What forward saves, given the group's numbers of queries and keys: the received records, out in `dtype`, and lse.

    Each has its groups of heads end to end. So no size depends on the groups, which the compiler never sees.
    """
    query = inputs.query
    rows = query.shape[0] * gathered[0] * share(int(query.shape[2]), ranks, rank)
    return [
        _empty_records(inputs, gathered, ranks, rank),
        query.new_empty(rows * inputs.value.shape[3], dtype=dtype),
        query.new_empty(rows, dtype=torch.float32),
    ]


@dataclass
class Ulysses:
    inner: InnerRunner  # for all of the group's tokens and some of this rank's heads
    transport: Transport
    kernels: Kernels
    tokens: TokenCounts
    assignment: HeadAssignment
    per_kv: int  # query heads for each K/V head
    return_lse: bool  # otherwise lse is zeros
    training: bool  # otherwise nothing is saved

    def forward(self, inputs: Inputs) -> Results:
        query, value_dim = inputs.query, inputs.value.shape[3]
        batch, tokens, heads, _ = query.shape
        lse = query.new_empty((batch, heads, tokens), dtype=torch.float32)
        like_out = query[..., :1].expand(-1, -1, -1, value_dim)
        like = Payload(out=like_out, lse=tokens_first(lse) if self.return_lse else None)
        incoming = self._records(Payload.of(inputs), first_uses(self.assignment))
        outgoing = self._records(like, self.assignment)
        records = self._room_for(inputs, incoming) if self.training else None

        pending = PendingOutputs(lambda: like._replace(out=query.new_empty(like_out.shape)))
        kept: list[Results] = []
        received = arriving(incoming, () if records is None else _buffers(records, incoming))
        for group, gathered in enumerate(self._gathered(received, inputs.sinks)):
            results = None if gathered is None else self._attend(gathered, self._own(group))
            sent = Payload() if results is None else Payload(out=results.out, lse=tokens_first(results.lse))
            pending.add(outgoing[group].to_tokens(sent))
            if results is not None and self.training:
                kept.append(Results(results.unrounded, results.lse, []))
        saved = [] if records is None else [records, *self._end_to_end(kept, query)]  # while the last group travels
        del kept
        out = pending.finish().out
        assert out is not None
        return Results(out, lse if self.return_lse else lse.zero_(), saved)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        """The sinks' gradient is that of this rank's heads. Of the other inputs it reads no values."""
        (batch, tokens, kv_heads, _), returning = inputs.key.shape, last_uses(self.assignment)
        separate, copies = separate_copies(returning)
        all_copies = count(copy for copy, _ in copies)  # more than kv_heads if ranks share K/V heads
        like_key, like_value = (x[:, :, :1].expand(batch, tokens, all_copies, -1) for x in (inputs.key, inputs.value))
        like = Payload(query=inputs.query, key=like_key, value=like_value)
        incoming = self._records(Payload.of(inputs), first_uses(self.assignment))
        outgoing = self._records(like, separate if all_copies > kv_heads else returning)
        records, out, lse = results.saved
        saved_inputs = self._gathered(map(Records.views, incoming, _buffers(records, incoming)), inputs.sinks)

        pending = PendingOutputs(lambda: like.map(lambda x: x.new_empty(x.shape)))
        collector = _GradientCollector(inputs.sinks, self.kernels.ops)
        douts = arriving(self._records(Payload(out=dout), self.assignment))
        for group, (gathered, received) in enumerate(zip(saved_inputs, douts, strict=True)):
            if gathered is not None and received.out is not None:
                own_results = self._saved_results(group, out, lse, received.out.shape)
                collector.add(self._attend_backward(gathered, own_results, received.out, self._own(group)))
            pending.add(outgoing[group].to_tokens(collector.take(returning[group][self.transport.rank])))

        gradients = pending.finish()
        dq, (dk, dv, *_) = gradients.query, gradients.as_keys()
        assert dq is not None
        if all_copies > kv_heads:
            dk, dv = (self._add_copies(x, copies, kv_heads) for x in (dk, dv))
        return Gradients(dq, dk, dv, collector.sinks)

    def describe(self, inputs: Inputs) -> str:
        groups = len(self.assignment)
        text = f"Ulysses ({groups} group{'s' * (groups > 1)} of heads)"
        parts = regular_parts(self._own(0), self.per_kv)
        return f"{text} around {self.inner.describe(inputs.some_heads(parts[0]))}" if parts else text

    def _own(self, group: int) -> Heads:
        return self.assignment[group][self.transport.rank]

    def _records(self, payload: Payload, assignment: HeadAssignment) -> list[Records]:
        return records_of(payload, assignment, self.tokens, self.transport, self.kernels.ops)

    def _room_for(self, inputs: Inputs, groups: Sequence[Records]) -> Tensor:
        ranks, rank = len(self.tokens.queries), self.transport.rank
        records = _empty_records(inputs, [sum(self.tokens.queries), sum(self.tokens.keys)], ranks, rank)
        if spare := records.shape[0] - sum(group.size for group in groups):
            records[-spare:].zero_()  # an op's results must not hold stray bytes
        return records

    def _gathered(self, groups: Iterable[Payload], sinks: Tensor | None) -> Iterator[Inputs | None]:
        """Each group's inputs, if this rank has heads in it. A field that a group lacks came with an earlier one."""
        fields: dict[str, Tensor] = {}
        for group, received in enumerate(groups):
            if received.query is None:
                yield None
                continue
            if group == 1 and "key_mask" in fields and received.key_mask is None:
                fields["key_mask"] = fields["key_mask"].clone()  # or it would keep the first group's buffer alive
            fields |= received.fields()
            key, value, key_mask, bias = Payload(**fields).as_keys()
            own_sinks = None if sinks is None else sinks[slice(*self._own(group).query)]
            yield Inputs(received.query, key, value, sinks=own_sinks, key_mask=key_mask, bias=bias)

    def _attend(self, inputs: Inputs, own: Heads) -> Results:
        parts = [
            self.inner.from_head(own.query[0] + part.query[0]).forward(inputs.some_heads(part))
            for part in regular_parts(own, self.per_kv)
        ]
        if len(parts) == 1:
            return parts[0]
        out, lse = join_heads([part.unrounded for part in parts]), join_heads([part.lse for part in parts], dim=1)
        return Results.rounded(out, lse, inputs.query.dtype)

    def _attend_backward(self, inputs: Inputs, results: Results, dout: Tensor, own: Heads) -> Gradients:
        if len(regular := regular_parts(own, self.per_kv)) == 1:
            return self.inner.from_head(own.query[0]).backward(inputs, results, dout)
        parts = [
            self.inner.from_head(own.query[0] + part.query[0]).backward(
                inputs.some_heads(part), results.some_heads(part), dout[:, :, slice(*part.query)]
            )
            for part in regular
        ]
        dqs, dks, dvs, dsinks = zip(*parts, strict=True)
        sinks = None if inputs.sinks is None else join_heads(dsinks, dim=0)
        return Gradients(join_heads(dqs), join_heads(dks), join_heads(dvs), sinks)

    def _end_to_end(self, groups: Sequence[Results], like: Tensor) -> list[Tensor]:
        """out and lse, as `saved_like` gives them."""
        if not groups:
            return [like.new_empty(0, dtype=dtype) for dtype in (self.kernels.out_dtype, torch.float32)]
        outs, lses = [group.out.flatten() for group in groups], [group.lse.flatten() for group in groups]
        return [join_heads(outs, dim=0), join_heads(lses, dim=0)]

    def _saved_results(self, group: int, out: Tensor, lse: Tensor, shape: torch.Size) -> Results:
        """The reverse of `_end_to_end`, for one group."""
        batch, queries, heads, dim = shape
        start = batch * queries * count(self._own(earlier).query for earlier in range(group))
        stop = start + batch * queries * heads
        return Results(out[start * dim : stop * dim].view(shape), lse[start:stop].view(batch, heads, queries), [])

    def _add_copies(self, gradients: Tensor, copies: Sequence[tuple[Run, Run]], kv_heads: int) -> Tensor:
        batch, tokens, _, dim = gradients.shape
        result = gradients.new_empty((batch, tokens, kv_heads, dim))
        by_head, terms = result.transpose(1, 2), depths((original for _, original in copies), kv_heads)
        total = RowSum(result, by_head.shape, terms, self.kernels.ops, MAX_TERMS).into(by_head)
        for copy, (first, _) in copies:
            total.add(first, gradients[:, :, slice(*copy)].transpose(1, 2))
        total.finish()
        return result


class _GradientCollector:
    """A rank's gradients, group by group. Groups that share a K/V head each give a term of its dK and dV."""

    def __init__(self, sinks: Tensor | None, ops: FusedOps) -> None:
        self.sinks, self._ops = None if sinks is None else torch.zeros_like(sinks), ops
        self._latest: Gradients | None = None
        self._dks: list[Tensor] = []
        self._dvs: list[Tensor] = []

    def add(self, gradients: Gradients) -> None:
        self._latest = gradients
        self._dks.append(gradients.key)
        self._dvs.append(gradients.value)

    def take(self, leaving: Heads) -> Payload:
        """The latest group's dQ, and dK/dV if it was the last to use its K/V heads."""
        latest, self._latest = self._latest, None
        if latest is None:
            return Payload()
        if self.sinks is not None and latest.sinks is not None:
            self.sinks[slice(*leaving.query)] = latest.sinks
        if not count([leaving.kv]):
            return Payload(query=latest.query)
        for terms in (self._dks, self._dvs):
            if len(terms) > 1:
                self._ops.accumulate(terms, terms[-1])
            terms.clear()
        return Payload(query=latest.query, key=latest.key, value=latest.value)


def _buffers(records: Tensor, groups: Sequence[Records]) -> list[Tensor]:
    sizes = [group.size for group in groups]
    return list(records.split_with_sizes([*sizes, records.shape[0] - sum(sizes)])[:-1])


def _empty_records(inputs: Inputs, gathered: Sequence[int], ranks: int, rank: int) -> Tensor:
    (assigned,) = assign_heads(int(inputs.query.shape[2]), int(inputs.key.shape[2]), ranks, 1)
    return inputs.query.new_empty(most_received_bytes(Payload.of(inputs), assigned, rank, *gathered), dtype=torch.uint8)
