"""The passes of the block contract, for kernels that compute one block at a time."""

from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cp_kernels.blocks.accumulation import RowMerge, RowSum
from cp_kernels.blocks.contract import BackwardPass, ForwardPass, KernelRequest, Keys, Merged, Scoring
from cp_kernels.blocks.inputs import BlockInputs, Positions, merged_rows
from cp_kernels.ops import FusedOps
from cp_kernels.ops.indices import indices
from cp_kernels.plan.block import Block
from cp_kernels.plan.cut import cut
from cp_kernels.plan.runs import Depths, depths
from cp_kernels.plan.schedule import Schedule


class BlockwiseKernel(ABC):
    """A block is never empty. It is full, a causal square, or a band as `plan.cut` describes."""

    name: str
    band_rows: int  # the most queries in a band, whose mask may have to be a dense tensor

    @abstractmethod
    def why_not(self, request: KernelRequest) -> str | None: ...

    @abstractmethod
    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        """out, and lse as fp32 (batch, heads, queries). An empty row has an lse of -inf, and any out."""

    @abstractmethod
    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        """The block's share of dq, dk and dv, in the inputs' dtype or fp32. `merged.lse` is finite."""

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> ForwardPass:
        return _Forward(self, schedule, query, value_dim, sinks, scoring, ops)

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> BackwardPass:
        return _Backward(self, schedule, query, merged, scoring, ops)


class _Cuts(NamedTuple):
    blocks: list[list[Block]]  # for each step
    key_depths: list[Depths]  # for each step
    query_depths: Depths
    # Steps whose dK/dV are sums that the ring adds to again on this rank. Rounding in between would lose bits.
    unrounded: set[int]


_CUTS: WeakKeyDictionary[Schedule, dict[int, _Cuts]] = WeakKeyDictionary()  # they last as long as the plan


def _cut(schedule: Schedule, band_rows: int) -> _Cuts:
    known = _CUTS.setdefault(schedule, {})
    return known.get(band_rows) or known.setdefault(band_rows, _cut_anew(schedule, band_rows))


def _cut_anew(schedule: Schedule, band_rows: int) -> _Cuts:
    blocks = [[part for block in step.blocks for part in cut(block, band_rows)] for step in schedule.steps]
    key_depths = [
        depths(((block.k_start, block.k_stop) for block in parts), step.keys)
        for parts, step in zip(blocks, schedule.steps, strict=True)
    ]
    query_rows = ((block.q_start, block.q_stop) for parts in blocks for block in parts)
    local = (index for index, step in enumerate(schedule.steps) if not step.width and len(schedule.steps) > 1)
    unrounded = {index for index in local if any(depth > 1 for _, _, depth in key_depths[index])}
    return _Cuts(blocks, key_depths, depths(query_rows, schedule.queries), unrounded)


class _Forward:
    def __init__(
        self,
        kernel: BlockwiseKernel,
        schedule: Schedule,
        query: Tensor,
        value_dim: int,
        sinks: Tensor | None,
        scoring: Scoring,
        ops: FusedOps,
    ) -> None:
        cuts = _cut(schedule, kernel.band_rows)
        self.kernel, self.blocks, self.query, self.scoring, self.ops = kernel, cuts.blocks, query, scoring, ops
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
        inputs_of = partial(BlockInputs.of, self.query, keys, scoring=self.scoring, positions=positions)
        pending = deque(map(inputs_of, self.blocks[index]))
        del keys, inputs_of  # the received K/V can then be freed before the last merge allocates the fp32 total
        for block in self.blocks[index]:
            self.result.add(block.q_start, *self.kernel.forward(pending.popleft(), self.ops))

    def finish(self) -> tuple[Tensor, Tensor]:
        return self.result.finish()


class _Backward:
    def __init__(
        self,
        kernel: BlockwiseKernel,
        schedule: Schedule,
        query: Tensor,
        merged: Merged,
        scoring: Scoring,
        ops: FusedOps,
    ) -> None:
        self.kernel, self.query, self.scoring, self.ops = kernel, query, scoring, ops
        self.schedule, self.cuts, self.most_terms = schedule, _cut(schedule, kernel.band_rows), schedule.most_terms
        # Made dense once, not for each block that needs it so.
        out, dout = ops.dense(merged.out, merged.dout) if len(schedule.steps) > 1 else merged[:2]
        self.merged = Merged(out, dout, merged.lse)
        self.dq = RowSum(query, query.shape, self.cuts.query_depths, ops, self.most_terms)

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        merged, key_depths = with_finite_lse(self.merged, keys), self.cuts.key_depths[index]
        like = merged.lse if index in self.cuts.unrounded else keys.key  # lse is fp32
        dk, dv = (RowSum(like, x.shape, key_depths, self.ops, self.most_terms) for x in (keys.key, keys.value))
        positions = _positions(self.schedule, index, self.scoring, self.query.device)
        for block in self.cuts.blocks[index]:
            inputs = BlockInputs.of(self.query, keys, block, self.scoring, positions)
            block_dq, block_dk, block_dv = self.kernel.backward(inputs, merged_rows(merged, block), self.ops)
            self.dq.add(block.q_start, block_dq)
            dk.add(block.k_start, block_dk)
            dv.add(block.k_start, block_dv)
        return dk.finish(), dv.finish()

    def finish(self) -> Tensor:
        return self.dq.finish()


def _positions(schedule: Schedule, index: int, scoring: Scoring, device: torch.device) -> Positions | None:
    if scoring.dropout is None:
        return None
    return indices(schedule.query_positions).on(device), indices(schedule.steps[index].positions).on(device)


def with_finite_lse(merged: Merged, keys: Keys) -> Merged:
    """An empty row's scores are all -inf. Any finite lse turns them into zeros, where -inf would give NaN."""
    if keys.mask is None and keys.bias is None:
        return merged
    return merged._replace(lse=merged.lse.masked_fill(merged.lse == -torch.inf, 0.0))
