"""The passes of the block contract, for kernels that compute one block at a time."""

from abc import ABC, abstractmethod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cp_kernels.blocks.accumulation import RowMerge, RowSum
from cp_kernels.blocks.contract import BackwardPass, ForwardPass, KernelRequest, Keys, Merged, Scoring
from cp_kernels.blocks.inputs import BlockInputs, Positions, take_merged
from cp_kernels.blocks.selection import Term, terms_of
from cp_kernels.ops import FusedOps
from cp_kernels.ops.indices import indices
from cp_kernels.plan.launches import Launch, Varlen, plan_launches
from cp_kernels.plan.padding import ALL_MASKED, Chunks
from cp_kernels.plan.runs import Depths, depths
from cp_kernels.plan.schedule import Schedule

_MOST_CUTS = 128  # of one schedule: padding on either side can end in any chunk


class BlockwiseKernel(ABC):
    """A block is never empty. It is full, a causal square, a band as `plan.cut` describes, or what `varlen` allows."""

    name: str
    band_rows: int  # the most queries in a band, whose mask may have to be a dense tensor
    # The multiply-adds that take as long as a call's overhead. Above 0, small blocks may come as one, with a bias.
    call_cost = 0

    @abstractmethod
    def why_not(self, request: KernelRequest) -> str | None: ...

    @abstractmethod
    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        """Return out, and lse as fp32 (batch, heads, queries). An empty row has an lse of -inf, and any out."""

    @abstractmethod
    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        """Return the block's share of dq, dk and dv, in the inputs' dtype or fp32. `merged.lse` is finite."""

    def varlen(self, query: Tensor, value_dim: int, scoring: Scoring, masked: bool) -> Varlen | None:
        """Return which blocks it takes together, as `BlockInputs.sequences`. If `masked`, with a mask or a bias."""
        return None

    def start_forward(
        self,
        schedule: Schedule,
        query: Tensor,
        value_dim: int,
        sinks: Tensor | None,
        scoring: Scoring,
        ops: FusedOps,
        chunks: Chunks = ALL_MASKED,
    ) -> ForwardPass:
        cuts = self._cuts(schedule, query, value_dim, scoring, chunks)
        return _Forward(self, schedule, cuts, query, value_dim, sinks, scoring, ops)

    def start_backward(
        self,
        schedule: Schedule,
        query: Tensor,
        merged: Merged,
        scoring: Scoring,
        ops: FusedOps,
        chunks: Chunks = ALL_MASKED,
    ) -> BackwardPass:
        cuts = self._cuts(schedule, query, merged.out.shape[3], scoring, chunks)
        return _Backward(self, schedule, cuts, query, merged, scoring, ops)

    def _cuts(self, schedule: Schedule, query: Tensor, value_dim: int, scoring: Scoring, chunks: Chunks) -> "_Cuts":
        entries = self.varlen(query, value_dim, scoring, False), self.varlen(query, value_dim, scoring, True)
        batch, _, heads, head_dim = query.shape
        call_pairs = self.call_cost // (batch * heads * (head_dim + value_dim))
        known, name = _CUTS.setdefault(schedule, {}), (chunks, self.band_rows, entries, call_pairs)
        if (cuts := known.get(name)) is None:
            if len(known) >= _MOST_CUTS:
                known.clear()
            cuts = known[name] = _cut(schedule, *name)
        return cuts


class _Planned(NamedTuple):
    launch: Launch
    query_terms: list[Term]
    key_terms: list[Term]


class _Cuts(NamedTuple):
    launches: list[list[_Planned]]  # for each step
    key_depths: list[Depths]  # for each step
    query_depths: Depths
    # Steps whose dK/dV are sums that the ring adds to again on this rank. Rounding in between would lose bits.
    unrounded: set[int]


_CUTS: WeakKeyDictionary[Schedule, dict[object, _Cuts]] = WeakKeyDictionary()  # they last as long as the plan


def _cut(
    schedule: Schedule, chunks: Chunks, band_rows: int, entries: tuple[Varlen | None, Varlen | None], call_pairs: int
) -> _Cuts:
    by_step = (
        plan_launches(step, schedule.queries, chunks, band_rows, *entries, call_pairs) for step in schedule.steps
    )
    launches = [[_Planned(each, terms_of(each.queries), terms_of(each.keys)) for each in step] for step in by_step]
    key_depths = [
        depths((term.span for each in planned for term in each.key_terms), step.keys)
        for planned, step in zip(launches, schedule.steps, strict=True)
    ]
    query_rows = (term.span for planned in launches for each in planned for term in each.query_terms)
    local = (index for index, step in enumerate(schedule.steps) if not step.width and len(schedule.steps) > 1)
    unrounded = {index for index in local if any(depth > 1 for _, _, depth in key_depths[index])}
    return _Cuts(launches, key_depths, depths(query_rows, schedule.queries), unrounded)


class _Forward:
    def __init__(
        self,
        kernel: BlockwiseKernel,
        schedule: Schedule,
        cuts: _Cuts,
        query: Tensor,
        value_dim: int,
        sinks: Tensor | None,
        scoring: Scoring,
        ops: FusedOps,
    ) -> None:
        self.kernel, self.launches, self.query, self.scoring, self.ops = kernel, cuts.launches, query, scoring, ops
        self.schedule = schedule
        batch, queries, heads, _ = query.shape
        shape = (batch, queries, heads, value_dim)
        if sinks is None:
            self.result = RowMerge(query, shape, cuts.query_depths, ops, schedule.most_terms)
        else:  # a sink is one more block, whose output is zero
            one_more = tuple((start, stop, depth + 1) for start, stop, depth in cuts.query_depths)
            self.result = RowMerge(query, shape, one_more, ops, schedule.most_terms)
            self.result.add(0, query.new_zeros(value_dim).expand(shape), sinks[:, None].expand(batch, heads, queries))

    def step(self, index: int, keys: Keys) -> None:
        positions = _positions(self.schedule, index, self.scoring, self.query.device)
        references = [keys] * len(self.launches[index])
        del keys  # the received K/V can then be freed before the last merge allocates the fp32 total
        for launch, terms, _ in self.launches[index]:
            out, lse = self.kernel.forward(
                BlockInputs.of_launch(self.query, references.pop(), launch, self.scoring, positions), self.ops
            )
            for term in terms:
                self.result.add(term.span[0], term.of(out, gaps=None), term.of(lse, gaps=-torch.inf, dim=2))
            del out, lse

    def finish(self) -> tuple[Tensor, Tensor]:
        return self.result.finish()


class _Backward:
    def __init__(
        self,
        kernel: BlockwiseKernel,
        schedule: Schedule,
        cuts: _Cuts,
        query: Tensor,
        merged: Merged,
        scoring: Scoring,
        ops: FusedOps,
    ) -> None:
        self.kernel, self.query, self.scoring, self.ops = kernel, query, scoring, ops
        self.schedule, self.cuts, self.most_terms = schedule, cuts, schedule.most_terms
        # Made dense once, not for each block that needs it so.
        out, dout = ops.dense(merged.out, merged.dout) if len(schedule.steps) > 1 else merged[:2]
        self.merged = Merged(out, dout, merged.lse)
        self.dq = RowSum(query, query.shape, self.cuts.query_depths, ops, self.most_terms)

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        merged, key_depths = with_finite_lse(self.merged, keys), self.cuts.key_depths[index]
        like = merged.lse if index in self.cuts.unrounded else keys.key  # lse is fp32
        dk, dv = (RowSum(like, x.shape, key_depths, self.ops, self.most_terms) for x in (keys.key, keys.value))
        positions = _positions(self.schedule, index, self.scoring, self.query.device)
        for launch, query_terms, key_terms in self.cuts.launches[index]:
            inputs = BlockInputs.of_launch(self.query, keys, launch, self.scoring, positions)
            block_dq, block_dk, block_dv = self.kernel.backward(inputs, take_merged(merged, launch.queries), self.ops)
            for term in query_terms:
                self.dq.add(term.span[0], term.of(block_dq, gaps=0))
            for term in key_terms:
                dk.add(term.span[0], term.of(block_dk, gaps=0))
                dv.add(term.span[0], term.of(block_dv, gaps=0))
        return dk.finish(), dv.finish()

    def finish(self) -> Tensor:
        return self.dq.finish()


def _positions(schedule: Schedule, index: int, scoring: Scoring, device: torch.device) -> Positions | None:
    if not scoring.needs_positions:
        return None
    return indices(schedule.query_positions).on(device), indices(schedule.steps[index].positions).on(device)


def with_finite_lse(merged: Merged, keys: Keys) -> Merged:
    """Return `merged` with an lse of 0 for empty rows. Their scores of -inf then give weights of 0, and not NaN."""
    if keys.mask is None and keys.bias is None:
        return merged
    return merged._replace(lse=merged.lse.masked_fill(merged.lse == -torch.inf, 0.0))
