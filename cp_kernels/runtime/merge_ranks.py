"""Joining the attention of the same queries to each rank's keys."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from cp_kernels.ops import select_ops
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import agreement
from cp_kernels.peers.state import as_ring
from cp_kernels.plan.pieces import MAX_TERMS
from cp_kernels.runtime.options import read_option


def merge_ranks(partial: Tensor, like: Tensor, sinks: Tensor | None, grid: Grid, ops: str | None) -> Tensor:
    """Return the whole result on every rank, with the shape and dtype of `like`: (batch, tokens, heads, head_dim).

    `partial` is this rank's out and then its lse, flat and in fp32. `sinks` are (heads,).
    """
    return _Merge.apply(partial, like, sinks, grid, read_option("ops", ops))


class _Merge(Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, like: Tensor, sinks: Tensor | None, grid: Grid, ops: str) -> Tensor:
        with agreement.collective(grid, "attention to a sharded cache"):
            gathered = transport.all_gather(partial, as_ring(grid) or grid)
        shape, rows = like.shape, like.shape[:3]
        outs = list(gathered[:, : like.numel()].unflatten(1, shape))
        lses = list(gathered[:, like.numel() :].unflatten(1, rows))
        if sinks is not None:  # one more term, whose output is zero
            outs.append(partial.new_zeros(shape[3]).expand(shape))
            lses.append(sinks.float().expand(rows))
        while True:
            is_last = len(outs) <= MAX_TERMS
            merged, merged_lse = (like if is_last else partial).new_empty(shape), partial.new_empty(rows)
            select_ops(ops, like.device).merge(outs[:MAX_TERMS], lses[:MAX_TERMS], merged, merged_lse)
            if is_last:
                return merged
            outs, lses = [*outs[MAX_TERMS:], merged], [*lses[MAX_TERMS:], merged_lse]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError(
            "a call that attends to a sharded cache has no backward; to train, pass the whole sequence in one call"
        )
