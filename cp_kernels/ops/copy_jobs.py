"""Pack, unpack and dense as lists of strided copies, which the Triton, CUDA and C++ kernels all run.

A job copies a 4-D array of units, the widest words (1 to 16 bytes) that its addresses and strides allow. Its row
is 18 int64s, as `CopyJob` in csrc/api.h has them:

    first tile, width of a unit in bytes, number of units, the last three sizes,
    then for the source and for the target: which tensor, offset in bytes, four strides in units
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.pieces import ALIGNMENT, Packing

TILE_UNITS = 512  # `kTileUnits` in csrc/api.h
_AXES = 4
_MAX_UNITS = 2**31 - 1  # in a job, so that kernels can divide its indices in 32 bits


class Geometry(NamedTuple):
    """All that a job depends on in a tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    element_size: int
    misalignment: int


class CopyJobs(NamedTuple):
    rows: DeviceConstant
    tiles: int


class _Side(NamedTuple):
    slot: int  # which of the launch's tensors
    offset: int  # bytes
    strides: Sequence[int]  # bytes


_Copy = tuple[Sequence[int], int, _Side, _Side]  # shape, element size, source, target


def geometries_of(tensors: Sequence[Tensor]) -> tuple[tuple[Sequence[int], Sequence[int], int, int], ...]:
    """The fields of each `Geometry`, in plain tuples since every launch makes them."""
    return tuple([(t.shape, t.stride(), t.element_size(), t.data_ptr() % ALIGNMENT) for t in tensors])


@sized_cache(512, 8 << 20, lambda jobs, packing, *_, **__: 500 * len(packing.pieces))
def packing_jobs(packing: Packing, fields: tuple[Geometry, ...], unpack: bool) -> CopyJobs:
    """The jobs for the tensors followed by the buffer. Kernels check no bounds, so this does."""
    geometries = [Geometry(*each) for each in fields]
    buffer = geometries[-1]
    if len(buffer.shape) != 1 or buffer.element_size != 1 or (buffer.strides[0] != 1 and buffer.shape[0] > 1):
        raise ValueError(f"the buffer must be contiguous 1-D bytes, but got {buffer}")
    copies = []
    for piece in packing.pieces:
        (batch, tokens, heads, dim), _, size, _ = geometry = geometries[:-1][piece.tensor]
        if not (
            0 <= piece.token_start <= piece.token_stop <= tokens and 0 <= piece.head_start <= piece.head_stop <= heads
        ):
            raise ValueError(f"{piece} lies outside its tensor of shape {tuple(geometry.shape)}")
        shape = (batch, piece.token_stop - piece.token_start, piece.head_stop - piece.head_start, dim)
        strides = _byte_strides(geometry)
        loose = _Side(piece.tensor, piece.token_start * strides[1] + piece.head_start * strides[2], strides)
        packed = _Side(len(geometries) - 1, piece.offset, (piece.batch_stride, piece.token_stride, dim * size, size))
        end = packed.offset + size + sum((n - 1) * stride for n, stride in zip(shape, packed.strides, strict=True))
        if all(shape) and (min(packed.offset, *packed.strides) < 0 or end > buffer.shape[0]):
            raise ValueError(f"{piece} lies outside the buffer of {buffer.shape[0]} bytes")
        copies.append((shape, size, packed, loose) if unpack else (shape, size, loose, packed))
    return _jobs(copies, geometries)


@lru_cache(maxsize=512)
def pair_jobs(fields: tuple[Geometry, ...]) -> CopyJobs:
    """The jobs for some sources followed by their targets."""
    geometries = [Geometry(*each) for each in fields]
    sides = [_Side(slot, 0, _byte_strides(geometry)) for slot, geometry in enumerate(geometries)]
    pairs = len(geometries) // 2
    copies = [(geometries[i].shape, geometries[i].element_size, sides[i], sides[pairs + i]) for i in range(pairs)]
    return _jobs(copies, geometries)


def _byte_strides(geometry: Geometry) -> list[int]:
    return [stride * geometry.element_size for stride in geometry.strides]


def _jobs(copies: Iterable[_Copy], geometries: Sequence[Geometry]) -> CopyJobs:
    rows, tiles = [], 0
    for shape, size, source, target in copies:
        if not all(shape):
            continue
        *axes, (run, _, _) = _joined_axes(shape, size, source, target)
        starts = [geometries[side.slot].misalignment + side.offset for side in (source, target)]
        width = math.gcd(ALIGNMENT, run, *starts, *(stride for axis in axes for stride in axis[1:]))
        if run > width:
            axes.append((run // width, width, width))
        if len(axes) > _AXES:
            raise ValueError(f"a copy needs at most {_AXES} dimensions and aligned elements, but got shape {shape}")
        sizes, source_strides, target_strides = zip(*[(1, 0, 0)] * (_AXES - len(axes)), *axes, strict=True)
        source, target = source._replace(strides=source_strides), target._replace(strides=target_strides)
        for part, *sides in _parts(sizes, source, target):
            row = [tiles, width, math.prod(part), *part[1:]]
            for side in sides:
                row += [side.slot, side.offset, *(stride // width for stride in side.strides)]
            rows.append(row)
            tiles += -(-math.prod(part) // TILE_UNITS)
    return CopyJobs(DeviceConstant(torch.tensor(rows, dtype=torch.int64, device="cpu")), tiles)


def _joined_axes(shape: Sequence[int], size: int, source: _Side, target: _Side) -> list[tuple[int, int, int]]:
    """As few (size, source stride, target stride) as describe the copy, in the target's order, ending in bytes."""
    axes = [(size, 1, 1)]
    for n, source_stride, target_stride in sorted(
        zip(shape, source.strides, target.strides, strict=True), key=lambda axis: axis[2]
    ):
        inner, inner_source, inner_target = axes[0]
        if (source_stride, target_stride) == (inner * inner_source, inner * inner_target):
            axes[0] = (n * inner, inner_source, inner_target)
        elif n > 1:
            axes.insert(0, (n, source_stride, target_stride))
    return axes


def _parts(sizes: Sequence[int], source: _Side, target: _Side) -> Iterator[tuple[Sequence[int], _Side, _Side]]:
    """The copy, halved until each part is small enough to be a job."""
    if math.prod(sizes) <= _MAX_UNITS:
        yield sizes, source, target
        return
    axis = sizes.index(max(sizes))
    half = sizes[axis] // 2
    for start, n in ((0, half), (half, sizes[axis] - half)):
        sides = [side._replace(offset=side.offset + start * side.strides[axis]) for side in (source, target)]
        yield from _parts((*sizes[:axis], n, *sizes[axis + 1 :]), *sides)
