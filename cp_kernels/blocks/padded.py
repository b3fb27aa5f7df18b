"""A blockwise kernel that is told which keys the key mask can hide, as `plan/padding.py` describes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import BackwardPass, ForwardPass, KernelRequest, Keys, Merged, Scoring
from cp_kernels.ops import FusedOps
from cp_kernels.plan.padding import Padding
from cp_kernels.plan.schedule import Schedule


class PaddedKernel:
    def __init__(self, inner: BlockwiseKernel, padding: Padding) -> None:
        self.name, self._inner, self._padding = inner.name, inner, padding

    def why_not(self, request: KernelRequest) -> str | None:
        return self._inner.why_not(request)

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> ForwardPass:
        start, padding = self._inner.start_forward, self._padding
        if len(padding) == 1:
            return start(schedule, query, value_dim, sinks, scoring, ops, padding[0])
        rows = zip(query.split(1), padding, strict=True)
        return _ForwardByRow([start(schedule, row, value_dim, sinks, scoring, ops, chunks) for row, chunks in rows])

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> BackwardPass:
        start, padding = self._inner.start_backward, self._padding
        if len(padding) == 1:
            return start(schedule, query, merged, scoring, ops, padding[0])
        rows = zip(query.split(1), map(Merged, *(x.split(1) for x in merged)), padding, strict=True)
        return _BackwardByRow([start(schedule, row, results, scoring, ops, chunks) for row, results, chunks in rows])


class _ForwardByRow(NamedTuple):
    passes: Sequence[ForwardPass]

    def step(self, index: int, keys: Keys) -> None:
        for row, attend in enumerate(self.passes):
            attend.step(index, _row_of(keys, row))

    def finish(self) -> tuple[Tensor, Tensor]:
        outs, lses = zip(*(attend.finish() for attend in self.passes), strict=True)
        return torch.cat(outs), torch.cat(lses)


class _BackwardByRow(NamedTuple):
    passes: Sequence[BackwardPass]

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        dks, dvs = zip(*(attend.step(index, _row_of(keys, row)) for row, attend in enumerate(self.passes)), strict=True)
        return torch.cat(dks), torch.cat(dvs)

    def finish(self) -> Tensor:
        return torch.cat([attend.finish() for attend in self.passes])


def _row_of(keys: Keys, row: int) -> Keys:
    assert keys.mask is not None and keys.bias is None
    return Keys(keys.key[row : row + 1], keys.value[row : row + 1], keys.mask[row : row + 1])
