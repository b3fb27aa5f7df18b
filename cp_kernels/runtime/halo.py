"""`move_rows`: each rank holds one band of a dim, and gets another. Only the rows that change rank are sent.

A row of the result is the sum of that row over the ranks that hold it. So a row that nobody holds is zero, which is a
convolution's padding, and the op's adjoint is the op itself with its two lists of bands exchanged.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.relay import Route, deliver
from cp_kernels.peers import agreement
from cp_kernels.plan.runs import Run, Runs, count, union
from cp_kernels.runtime.library import GRID_SCHEMA, define_gradient, define_op, grid_fields, grid_from, refuse_tangent
from cp_kernels.runtime.redistribute import resized_shape

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def move_rows(x: Tensor, dim: int, held: Runs, wanted: Runs, grid: Grid) -> Tensor:
    """Return the rows `wanted[grid.rank]` of `dim`, given the rows `held[grid.rank]` as `x`. All ranks call this."""
    if held == wanted:
        return x
    refuse_tangent("a sharded tensor", x)
    return _MOVE(x, dim, list(chain(*held)), list(chain(*wanted)), *grid_fields(grid))


@lru_cache(256)
def _overlaps(held: Runs, wanted: Runs) -> dict[Route, Run]:
    """Return the rows that each rank gives to each, itself included."""
    return {
        (source, target): rows
        for source, has in enumerate(held)
        for target, needs in enumerate(wanted)
        if (rows := (max(has[0], needs[0]), min(has[1], needs[1])))[0] < rows[1]
    }


def _move(x: Tensor, dim: int, held_ends: list[int], wanted_ends: list[int], *fields: Any) -> Tensor:
    grid, held, wanted = grid_from(*fields), _bands(held_ends), _bands(wanted_ends)
    rank, overlaps, result = grid.rank, _overlaps(held, wanted), _empty(x, dim, held_ends, wanted_ends, *fields)

    def rows(of: Tensor, band: Run, part: Run) -> Tensor:
        return of.narrow(dim, part[0] - band[0], part[1] - part[0])

    first, last = wanted[rank]
    kept = overlaps.get((rank, rank), (first, first))
    for margin in ((first, kept[0]), (kept[1], last)):
        if margin[0] < margin[1]:
            rows(result, wanted[rank], margin).zero_()
    if kept[0] < kept[1]:
        rows(result, wanted[rank], kept).copy_(rows(x, held[rank], kept))

    moved = {route: part for route, part in overlaps.items() if route[0] != route[1]}
    shapes = {route: resized_shape(x, dim, stop - start) for route, (start, stop) in moved.items()}
    sent = {target: rows(x, held[rank], part) for (source, target), part in moved.items() if source == rank}
    facts = {"the rows": (held, wanted), "the other sizes": resized_shape(x, dim, 0), "dtype": x.dtype}
    with agreement.collective(grid, "an exchange of rows", facts):
        received = deliver(grid, shapes, sent, x)
    write = Tensor.copy_ if count(union(held)) == count(held) else Tensor.add_
    for source, part in received.items():
        write(rows(result, wanted[rank], moved[source, rank]), part)
    return result


def _bands(ends: Sequence[int]) -> Runs:
    return tuple(zip(ends[::2], ends[1::2], strict=True))


def _empty(x: Tensor, dim: int, held_ends: list[int], wanted_ends: list[int], *fields: Any) -> Tensor:
    """The result keeps a channels-last layout, which cuDNN would otherwise restore in every convolution."""
    start, stop = _bands(wanted_ends)[grid_from(*fields).rank]
    is_channels_last = x.ndim in _CHANNELS_LAST and x.stride(1) == 1 and x.stride(-1) > 1
    layout = _CHANNELS_LAST[x.ndim] if is_channels_last else torch.contiguous_format
    return torch.empty(resized_shape(x, dim, stop - start), dtype=x.dtype, device=x.device, memory_format=layout)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.dim, ctx.held, ctx.wanted, *ctx.grid = inputs


def _adjoint(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    refuse_tangent("the upstream gradient", gradient)
    return _MOVE(gradient, ctx.dim, ctx.wanted, ctx.held, *ctx.grid), *[None] * 6


_MOVE = define_op(
    f"move_rows(Tensor x, int dim, SymInt[] held, SymInt[] wanted, {GRID_SCHEMA}) -> Tensor",
    _move,
    _empty,
    communicates=True,
)
define_gradient(_MOVE, _adjoint, _keep_arguments)
