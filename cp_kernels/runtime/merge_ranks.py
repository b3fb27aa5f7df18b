"""Joining the attention of the same queries to each rank's keys."""

from typing import Any

import torch
from torch import Tensor

from cp_kernels.ops import select_ops
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import agreement
from cp_kernels.plan.pieces import MAX_TERMS
from cp_kernels.runtime.options import read_option


def merge_ranks(out: Tensor, lse: Tensor, grid: Grid, ops: str | None) -> Tensor:
    """From each rank's (batch, tokens, heads, head_dim) and its lse to the whole result, on every rank."""
    return _Merge.apply(out, lse, grid, read_option("ops", ops))


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, grid: Grid, ops: str) -> Tensor:
        with agreement.collective(grid, "attention to a sharded cache"):
            gathered = transport.all_gather(torch.cat([out.flatten().float(), lse.flatten()]), grid)
        outs = list(gathered[:, : out.numel()].unflatten(1, out.shape))
        lses = list(gathered[:, out.numel() :].unflatten(1, lse.shape))
        while True:
            is_last = len(outs) <= MAX_TERMS
            merged, merged_lse = (out if is_last else outs[0]).new_empty(out.shape), lse.new_empty(lse.shape)
            select_ops(ops, out.device).merge(outs[:MAX_TERMS], lses[:MAX_TERMS], merged, merged_lse)
            if is_last:
                return merged
            outs, lses = [*outs[MAX_TERMS:], merged], [*lses[MAX_TERMS:], merged_lse]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError(
            "a call that attends to a sharded cache has no backward; to train, pass the whole sequence in one call"
        )
