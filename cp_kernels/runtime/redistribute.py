"""Between a whole tensor and a rank's tokens: four linear ops, each pair the other's adjoint.

    take: whole -> local      spread: local -> whole, zero elsewhere
    gather: local -> whole    scatter: whole -> local, summed over the ranks

All have one signature, in which `size` is the length of the result along `dim`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cp_kernels.parallel import agreement, transport
from cp_kernels.parallel.differences import CALL
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.waiting import Waiting
from cp_kernels.plan.runs import Layout, Runs, count, with_rows
from cp_kernels.runtime import facts
from cp_kernels.runtime.layouts import layout_of
from cp_kernels.runtime.library import GRID_SCHEMA, define_gradient, define_op, grid_from, refuse_tangent


def _take(whole: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    local = _resized(whole, dim, size)
    for tokens, rows in _pairs(whole, local, dim, layout[grid.rank]):
        rows.copy_(tokens)
    return local


def _spread(local: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    whole = _resized(local, dim, size).zero_()
    for tokens, rows in _pairs(whole, local, dim, layout[grid.rank]):
        tokens.copy_(rows)
    return whole


def _gather(local: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    padded = _resized(local, dim, max(map(count, layout)))  # gloo refuses an uneven all-gather
    padded.narrow(dim, 0, local.shape[dim]).copy_(local)
    whole = _resized(local, dim, size)
    for part, runs in zip(transport.all_gather(padded, grid), layout, strict=True):
        for tokens, rows in _pairs(whole, part, dim, runs):
            tokens.copy_(rows)
    return whole


def _scatter(whole: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    shape = _shape(whole, dim, max(map(count, layout)))
    parts = whole.new_zeros((grid.world, *shape), dtype=transport.summing_dtype(whole.dtype))
    for part, runs in zip(parts, layout, strict=True):
        for tokens, rows in _pairs(whole, part, dim, runs):
            rows.copy_(tokens)
    return _resized(whole, dim, size).copy_(transport.reduce_scatter(parts, grid).narrow(dim, 0, size))


def _pairs(whole: Tensor, local: Tensor, dim: int, runs: Runs) -> list[tuple[Tensor, Tensor]]:
    """Each run in the whole tensor, beside its rows in the local one."""
    return [
        (whole.narrow(dim, start, stop - start), local.narrow(dim, row, stop - start))
        for (start, stop), row in with_rows(runs)
    ]


def _shape(x: Tensor, dim: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:dim], size, *x.shape[dim + 1 :])


def _resized(x: Tensor, dim: int, size: int, *_: Any) -> Tensor:
    return x.new_empty(_shape(x, dim, size))


def _agree(call: str, x: Tensor, dim: int, encoded: Tensor, grid: Grid) -> None:
    sizes = (*x.shape[:dim], *x.shape[dim + 1 :])
    shared = {CALL: call, "dim": dim, "the other sizes": sizes, "dtype": x.dtype, "device": x.device.type}
    agreement.require_agreement(grid, shared | facts.sharding_facts(grid, encoded, None), facts.REMEDY)


def _define(name: str, move: Callable[[Tensor, int, int, Layout, Grid], Tensor], communicates: bool = False) -> Any:
    def run(x: Tensor, dim: int, size: int, encoded: Tensor, *fields: Any) -> Tensor:
        grid = grid_from(*fields)
        if not communicates:
            if move is _take:
                facts.note_split(grid, encoded)
            return move(x, dim, size, layout_of(encoded, grid.world), grid)
        with agreement.exclusive(grid):
            if agreement.checks(grid):
                _agree("gather" if move is _gather else "gather's backward", x, dim, encoded, grid)
            with Waiting("its peers' tensors in gather"):
                return move(x, dim, size, layout_of(encoded, grid.world), grid)

    schema = f"{name}(Tensor x, int dim, SymInt size, Tensor encoded, {GRID_SCHEMA}) -> Tensor"
    return define_op(schema, run, _resized, communicates=communicates)


def _define_adjoint(op: Any, adjoint: Any) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, dim, _, encoded, *ctx.grid = inputs
        ctx.dim, ctx.size = dim, x.shape[dim]
        ctx.save_for_backward(encoded)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_tangent("the upstream gradient", gradient)
        return adjoint(gradient, ctx.dim, ctx.size, *ctx.saved_tensors, *ctx.grid), *[None] * 6

    define_gradient(op, backward, setup_context)


take, spread = _define("take", _take), _define("spread", _spread)
gather, scatter = _define("gather", _gather, communicates=True), _define("scatter", _scatter, communicates=True)
for _op, _adjoint in ((take, spread), (spread, take), (gather, scatter), (scatter, gather)):
    _define_adjoint(_op, _adjoint)
