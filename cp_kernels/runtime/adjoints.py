"""Reductions over the ranks, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import agreement
from cp_kernels.runtime.library import GRID_SCHEMA, define_gradient, define_op, grid_fields, grid_from, refuse_tangent


def sum_ranks(x: Tensor, grid: Grid) -> Tensor:
    """The sum over the ranks. Its gradient is summed too, which is the true adjoint."""
    refuse_tangent("a summand", x)
    return _SUM(x, *grid_fields(grid))


def sum_gradient(x: Tensor, grid: Grid, factor: float) -> Tensor:
    """`x`, whose gradient is summed over the ranks and multiplied by `factor`."""
    return _ReducedGradient.apply(x, grid, factor)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """`x`, whose gradient is multiplied by `factor`."""
    return _ReducedGradient.apply(x, Grid(), factor)


def ends_shares(node: Any) -> bool:
    """Whether this autograd node is that of `sum_gradient`, behind which gradients are the same on all ranks."""
    return isinstance(getattr(node, "grid", None), Grid) and hasattr(node, "factor") and node.grid.world > 1


class _ReducedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid, factor: float) -> Tensor:
        ctx.grid, ctx.factor = grid, factor
        return x.clone()  # autograd forbids changing a view from here in place, and callers do that to outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient * ctx.factor
        return sum_ranks(gradient, ctx.grid) if ctx.grid.world > 1 else gradient, None, None


def _sum(x: Tensor, *grid: Any) -> Tensor:
    total = x.to(transport.summing_dtype(x.dtype), memory_format=torch.contiguous_format, copy=True)
    with agreement.collective(
        grid_from(*grid), "a sum over the ranks", {"the shape": tuple(x.shape), "dtype": x.dtype}
    ):
        transport.all_reduce(total, grid_from(*grid))
    return total.to(x.dtype)


def _keep_grid(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.grid = inputs[1:]


_SUM = define_op(
    f"sum_ranks(Tensor x, {GRID_SCHEMA}) -> Tensor", _sum, lambda x, *_: x.new_empty(x.shape), communicates=True
)
define_gradient(_SUM, lambda ctx, gradient: (sum_ranks(gradient, grid_from(*ctx.grid)), None, None, None), _keep_grid)
