"""Ops that slide over an image or a video whose rows are split: convolutions, pooling, padding and resampling.

The result's rows are shared out evenly. Each rank fetches the band of the input that its share reads, halo included,
and runs the stock op on that. A result with fewer rows than there are ranks is computed whole.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cp_kernels.plan.runs import Run
from cp_kernels.runtime.halo import move_rows
from cp_kernels.sharded_tensor.dispatch import NoRule, Op, name_of, require, rule
from cp_kernels.sharded_tensor.ownership import even, from_spans
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper

# How many input rows on either side an output row reads.
_INTERPOLATION_HALOS = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}


def _by_bands(
    x: ShardedTensor, length: int, reads: Callable[[int, int], Run], compute: Callable[[Tensor, Run, Run], Tensor]
) -> Tensor:
    """Return a result of `length` rows, whose rows from `start` to `stop` need the input rows `reads(start, stop)`.

    `compute` gets those rows, their band and the result's band. Rows beyond the input's edges are zero.
    """
    result = even(x.domain.grid, max(length, 0))
    if x.ownership.bands is None or result.bands is None:
        raise NoRule
    grid, wanted = result.grid, tuple([reads(*band) for band in result.bands])
    rows = move_rows(x.local, x.axis, x.ownership.bands, wanted, grid)
    return x.like(compute(rows, wanted[grid.rank], result.bands[grid.rank]), x.axis, result)


def _per_dim(value: Any, dims: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    require(len(values) in (1, dims))
    return values * (dims // len(values))


def _replaced(values: list[Any], at: int, value: Any) -> list[Any]:
    return [*values[:at], value, *values[at + 1 :]]


def _sliding_dim(x: ShardedTensor, dims: int, *weights: Any) -> int:
    """Return which of the op's `dims` last dims is split, or a negative number if the batch is."""
    require(type(x) is ShardedTensor and x.ownership.shortest and not any(isinstance(w, Wrapper) for w in weights))
    require(x.axis != x.ndim - dims - 1)  # the channels
    return x.axis - x.ndim + dims


def _windowed(x: ShardedTensor, span: int, stride: int, padding: int, run: Callable[[Tensor], Tensor]) -> Tensor:
    """For an op whose window covers `span` rows. `run` applies it with no padding of the rows."""
    if (span, stride, padding) == (1, 1, 0):
        return x.like(run(x.local), x.axis)
    return _by_bands(
        x,
        (x.ownership.length + 2 * padding - span) // stride + 1,
        lambda start, stop: (start * stride - padding, (stop - 1) * stride - padding + span),
        lambda rows, *_: run(rows),
    )


@rule("conv1d conv2d conv3d")
def convolution(
    op: Op,
    x: ShardedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    dims = weight.ndim - 2
    if (at := _sliding_dim(x, dims, weight, bias)) < 0:
        return x.like(op(x.local, weight, bias, stride, padding, dilation, groups), x.axis)
    stride, dilation = _per_dim(stride, dims), _per_dim(dilation, dims)
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        require(set(stride) == {1} and all(span % 2 for span in spans))
        padding = [span // 2 for span in spans]
    padding = _per_dim(0 if padding == "valid" else padding, dims)
    options = stride, _replaced(padding, at, 0), dilation, groups
    return _windowed(x, spans[at], stride[at], padding[at], lambda rows: op(rows, weight, bias, *options))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    op: Op,
    x: ShardedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    dims = weight.ndim - 2
    if (at := _sliding_dim(x, dims, weight, bias)) < 0:
        return x.like(op(x.local, weight, bias, stride, padding, output_padding, groups, dilation), x.axis)
    stride, padding, extra, dilation = (_per_dim(each, dims) for each in (stride, padding, output_padding, dilation))
    # Input row i adds to the output rows from `i * step - cropped` to `reach` further.
    step, cropped, reach = stride[at], padding[at], dilation[at] * (weight.shape[2 + at] - 1)
    options = stride, _replaced(padding, at, 0), _replaced(extra, at, 0), groups, dilation

    def compute(rows: Tensor, band: Run, own: Run) -> Tensor:
        return op(rows, weight, bias, *options).narrow(x.axis, own[0] + cropped - band[0] * step, own[1] - own[0])

    return _by_bands(
        x,
        (x.ownership.length - 1) * step - 2 * cropped + reach + extra[at] + 1,
        lambda start, stop: ((start + cropped - reach) // step, (stop + cropped + step - 2) // step + 1),
        compute,
    )


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    op: Op,
    x: ShardedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *rest: Any,
    **options: Any,
) -> Tensor:
    dims = int(name_of(op)[-2])
    kernel, stride, padding = (_per_dim(each, dims) for each in (kernel_size, stride or kernel_size, padding))

    def run(rows: Tensor) -> Tensor:
        return op(rows, kernel, stride, padding, ceil_mode, *rest, **options)

    if (at := _sliding_dim(x, dims)) < 0:
        return x.like(run(x.local), x.axis)
    require(not padding[at] and not ceil_mode)
    return _windowed(x, kernel[at], stride[at], 0, run)


@rule("pixel_unshuffle")
def pixel_unshuffle(op: Op, x: ShardedTensor, downscale_factor: int) -> Tensor:
    require(_sliding_dim(x, 2) >= 0 and x.ownership.length % downscale_factor == 0)
    return _windowed(x, downscale_factor, downscale_factor, 0, lambda rows: op(rows, downscale_factor))


@rule("pixel_shuffle")
def pixel_shuffle(op: Op, x: ShardedTensor, upscale_factor: int) -> Tensor:
    require(_sliding_dim(x, 2) >= 0)
    return _upsampled(x, upscale_factor, 0, lambda rows: op(rows, upscale_factor))


def _upsampled(x: ShardedTensor, factor: int, halo: int, run: Callable[[Tensor], Tensor]) -> Tensor:
    """For an op that makes `factor` rows of each, from that row and `halo` more on either side."""
    length = x.ownership.length
    return _by_bands(
        x,
        length * factor,
        lambda start, stop: (max(start // factor - halo, 0), min((stop - 1) // factor + 1 + halo, length)),
        lambda rows, band, own: run(rows).narrow(x.axis, own[0] - band[0] * factor, own[1] - own[0]),
    )


@rule("interpolate")
def interpolate(
    op: Op, x: ShardedTensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Tensor:
    dims = x.ndim - 2
    if (at := _sliding_dim(x, dims)) < 0:
        return x.like(op(x.local, size, scale_factor, mode, **options), x.axis)
    require(mode in _INTERPOLATION_HALOS and not options.get("align_corners") and not options.get("antialias"))
    require((size is None) != (scale_factor is None))
    length, asked = x.ownership.length, _per_dim(scale_factor if size is None else size, dims)
    factor = float(asked[at]) if size is None else int(asked[at]) / length

    def run(rows: Tensor, factor: int) -> Tensor:
        if size is None:
            return op(rows, None, _replaced(asked, at, float(factor)), mode, **options)
        return op(rows, _replaced(asked, at, rows.shape[x.axis] * factor), None, mode, **options)

    # torch finds a row's source in floating point. With a power of two that is exact, wherever the band starts.
    if factor >= 1 and factor.is_integer() and int(factor).bit_count() == 1:
        return _upsampled(x, int(factor), _INTERPOLATION_HALOS[mode], lambda rows: run(rows, int(factor)))
    if size is None or mode != "nearest" or (sources := _nearest_rows(length, int(asked[at]))) is None:
        raise NoRule

    def compute(rows: Tensor, band: Run, own: Run) -> Tensor:
        picks = torch.arange(*own, device=x.device) * length // len(sources) - band[0]
        return run(rows.index_select(x.axis, picks), 1)

    return _by_bands(x, len(sources), lambda start, stop: (sources[start], sources[stop - 1] + 1), compute)


@lru_cache(64)
def _nearest_rows(length: int, size: int) -> list[int] | None:
    """Return the source of each of `size` rows, or None if torch's rounding could choose another."""
    rows = np.arange(size)
    exact = rows * length // size
    rounded = np.floor(rows.astype(np.float32) * np.float32(length / size)), np.floor(rows * (length / size))
    return exact.tolist() if all(np.array_equal(each, exact) for each in rounded) else None


@rule("pad")
def pad(op: Op, x: ShardedTensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    """The ranks at the two edges pad their own rows, so nothing is sent."""
    require(type(x) is ShardedTensor and (mode == "constant" or x.ownership.shortest))
    widths, at = [int(width) for width in pad], 2 * (x.ndim - 1 - x.axis)
    if not any(widths[at : at + 2]):
        return x.like(op(x.local, widths, mode, value), x.axis)
    before, after = widths[at : at + 2]
    require(x.ownership.bands is not None and mode != "circular" and min(before, after) >= 0)
    require(mode != "reflect" or max(before, after) < x.ownership.shortest)
    spans, grid = x.ownership.spans, x.ownership.grid
    top, bottom = spans[0][0], spans[-1][0]
    widths[at : at + 2] = before * (grid.rank == top), after * (grid.rank == bottom)
    return x.like(op(x.local, widths, mode, value), x.axis, from_spans(grid, [(top, before), *spans, (bottom, after)]))
