"""A table of strided copies in one launch: pack, unpack and dense. `cp_kernels.ops.copy_jobs` describes the table.

Nothing about the tensors is known at compile time, so one compiled kernel serves all dtypes, shapes and meshes.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.opaque import opaque, reveal
from cp_kernels.triton_kernels.runtime import launching_on

WARPS = 4


def launch_copy(table: Tensor, addresses: Sequence[int], tiles: int, tile_units: int) -> None:
    jobs, fields = table.shape
    with launching_on(table.device):
        copy_kernel[(tiles,)](table, jobs, opaque(addresses), fields, tile_units, num_warps=WARPS)


@triton.jit(do_not_specialize=["jobs"])
def copy_kernel(
    table: tl.tensor, jobs: tl.tensor, addresses: tl.tuple, FIELDS: tl.constexpr, TILE: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    low, high = jobs * 0, jobs
    while high - low > 1:  # find the last job that starts at or before this tile
        middle = (low + high) // 2
        started = tl.load(table + middle * FIELDS) <= tile
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    job, addresses = table + low * FIELDS, reveal(addresses)

    width = tl.load(job + 1)
    if width == 16:
        _copy_tile(job, addresses, tl.int64, 2, TILE)
    elif width == 8:
        _copy_tile(job, addresses, tl.int64, 1, TILE)
    elif width == 4:
        _copy_tile(job, addresses, tl.int32, 1, TILE)
    elif width == 2:
        _copy_tile(job, addresses, tl.int16, 1, TILE)
    else:
        _copy_tile(job, addresses, tl.int8, 1, TILE)


@triton.jit
def _copy_tile(
    job: tl.tensor, addresses: tl.tuple, WORD: tl.constexpr, WORDS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Copy this program's units, each of `WORDS` words."""
    unit = ((tl.program_id(0) - tl.load(job).to(tl.int32)) * TILE + tl.arange(0, TILE)).to(tl.uint32)
    mask = (unit < tl.load(job + 2).to(tl.uint32))[:, None]
    size_1 = tl.load(job + 3).to(tl.uint32)
    size_2 = tl.load(job + 4).to(tl.uint32)
    size_3 = tl.load(job + 5).to(tl.uint32)
    row = unit // size_3
    plane = row // size_2
    outer = plane // size_1
    index = (outer, plane - outer * size_1, row - plane * size_2, unit - row * size_3)
    source = _pointers(job + 6, addresses, index, WORD, WORDS)
    target = _pointers(job + 12, addresses, index, WORD, WORDS)
    tl.store(target, tl.load(source, mask), mask)


@triton.jit
def _pointers(
    side: tl.tensor, addresses: tl.tuple, index: tl.tuple, WORD: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    slot, address = tl.load(side), addresses[0]
    for other in tl.static_range(1, len(addresses)):
        address = tl.where(slot == other, addresses[other], address)
    start = (address + tl.load(side + 1)).to(tl.pointer_type(WORD))
    start = tl.multiple_of(start, WORDS * WORD.primitive_bitwidth // 8)
    units = index[0].to(tl.int64) * tl.load(side + 2)
    for axis in tl.static_range(1, 4):
        units += index[axis].to(tl.int64) * tl.load(side + 2 + axis)
    return start + units[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
