"""Between a whole tensor and a rank's tokens: four linear ops, each pair the other's adjoint.

    take: whole -> local      spread: local -> whole, zero elsewhere
    gather: local -> whole    scatter: whole -> local, summed over the ranks

All have one signature, in which `size` is the length of the result along `dim`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cp_kernels.ops.indices import indices
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import has_peers
from cp_kernels.peers import agreement
from cp_kernels.plan.runs import Layout, Runs, count, with_rows
from cp_kernels.runtime import facts
from cp_kernels.runtime.layouts import layout_of
from cp_kernels.runtime.library import GRID_SCHEMA, define_gradient, define_op, grid_from, refuse_tangent

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_FEW_RUNS = 4  # which take a copy each. More take one launch, by their indices.
_LARGE_BYTES, _SLABS = 1 << 20, 4


def _take(whole: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    local = _resized(whole, dim, size)
    _read_runs(whole, local, dim, layout[grid.rank])
    return local


def _spread(local: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    whole = _resized(local, dim, size).zero_()
    _write_runs(whole, local, dim, layout[grid.rank])
    return whole


def _gather(local: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    whole = _resized(local, dim, size)
    if local.ndim < 4 or whole.nbytes < _LARGE_BYTES:
        _gather_into(whole, local, dim, layout, grid)
        return whole
    # A decoded video may be a rank's largest tensor. In slabs, the message needs only a part of its memory again.
    across = max((length, at) for at, length in enumerate(local.shape) if at != dim)[1]
    for slab, own in zip(whole.chunk(_SLABS, across), local.chunk(_SLABS, across), strict=True):
        _gather_into(slab, own, dim, layout, grid)
    return whole


def _gather_into(whole: Tensor, local: Tensor, dim: int, layout: Layout, grid: Grid) -> None:
    padded = _resized(local, dim, max(map(count, layout)))  # gloo refuses an uneven all-gather
    padded.narrow(dim, 0, local.shape[dim]).copy_(local)
    for part, runs in zip(transport.all_gather(padded, grid), layout, strict=True):
        _write_runs(whole, part, dim, runs)


def _scatter(whole: Tensor, dim: int, size: int, layout: Layout, grid: Grid) -> Tensor:
    shape = resized_shape(whole, dim, max(map(count, layout)))
    parts = whole.new_zeros((grid.world, *shape), dtype=transport.summing_dtype(whole.dtype))
    for part, runs in zip(parts, layout, strict=True):
        _read_runs(whole, part, dim, runs)
    return _resized(whole, dim, size).copy_(transport.reduce_scatter(parts, grid).narrow(dim, 0, size))


def _read_runs(whole: Tensor, local: Tensor, dim: int, runs: Runs) -> None:
    """Into the first rows of `local`."""
    if len(runs) > _FEW_RUNS:
        index = indices(runs).on(whole.device)
        local.narrow(dim, 0, index.shape[0]).copy_(_as_bits(whole).index_select(dim, index).view(whole.dtype))
        return
    for (start, stop), row in with_rows(runs):
        local.narrow(dim, row, stop - start).copy_(whole.narrow(dim, start, stop - start))


def _write_runs(whole: Tensor, local: Tensor, dim: int, runs: Runs) -> None:
    if len(runs) > _FEW_RUNS:
        index = indices(runs).on(whole.device)
        _as_bits(whole).index_copy_(dim, index, _as_bits(local).narrow(dim, 0, index.shape[0]))
        return
    for (start, stop), row in with_rows(runs):
        whole.narrow(dim, start, stop - start).copy_(local.narrow(dim, row, stop - start))


def _as_bits(x: Tensor) -> Tensor:
    """Indexing lacks some dtypes that copying has, such as fp8 and uint16."""
    return x if x.is_complex() else x.resolve_neg().view(_INTEGERS[x.itemsize])


def resized_shape(x: Tensor, dim: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:dim], size, *x.shape[dim + 1 :])


def _resized(x: Tensor, dim: int, size: int, *_: Any) -> Tensor:
    return x.new_empty(resized_shape(x, dim, size))


def _facts(x: Tensor, dim: int, encoded: Tensor, grid: Grid) -> dict[str, object]:
    sizes = (*x.shape[:dim], *x.shape[dim + 1 :])
    shared = {"dim": dim, "the other sizes": sizes, "dtype": x.dtype, "device": x.device.type}
    return shared | facts.sharding_facts(grid, encoded, None)


def _define(name: str, move: Callable[[Tensor, int, int, Layout, Grid], Tensor], communicates: bool = False) -> Any:
    def run(x: Tensor, dim: int, size: int, encoded: Tensor, *fields: Any) -> Tensor:
        grid = grid_from(*fields)
        if not communicates:
            if move is _take:
                facts.note_split(grid, encoded)
            return move(x, dim, size, layout_of(encoded, grid.world), grid)
        shared = _facts(x, dim, encoded, grid) if has_peers(grid) else None
        remedy = facts.REMEDY if grid.checked else agreement.IN_STEP
        with agreement.collective(grid, "gather" if move is _gather else "gather's backward", shared, remedy):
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
