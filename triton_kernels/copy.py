"""Many strided copies in one launch: pack, unpack and dense. `cp_kernels.ops.copy_jobs` describes the jobs.

Nothing about the tensors is known at compile time, so one compiled kernel serves all dtypes, shapes and meshes.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.opaque import opaque, reveal
from cp_kernels.triton_kernels.runtime import launching_on

WARPS = 4


def launch_copy(jobs: Tensor, addresses: Sequence[int], tiles: int, tile_units: int) -> None:
    job_count, fields = jobs.shape
    with launching_on(jobs.device):
        copy_kernel[(tiles,)](jobs, job_count, opaque(addresses), FIELDS=fields, BLOCK=tile_units, num_warps=WARPS)


@triton.jit(do_not_specialize=["job_count"])
def copy_kernel(
    jobs_ptr: tl.tensor, job_count: tl.tensor, addresses: tl.tuple, FIELDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    low, high = job_count * 0, job_count
    while high - low > 1:  # find the last job that starts at or before this tile
        middle = (low + high) // 2
        started = tl.load(jobs_ptr + middle * FIELDS) <= tile
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    job, addresses = jobs_ptr + low * FIELDS, reveal(addresses)

    width = tl.load(job + 1)
    if width == 16:
        _copy_tile(job, addresses, WORD=tl.int64, WORDS=2, BLOCK=BLOCK)
    elif width == 8:
        _copy_tile(job, addresses, WORD=tl.int64, WORDS=1, BLOCK=BLOCK)
    elif width == 4:
        _copy_tile(job, addresses, WORD=tl.int32, WORDS=1, BLOCK=BLOCK)
    elif width == 2:
        _copy_tile(job, addresses, WORD=tl.int16, WORDS=1, BLOCK=BLOCK)
    else:
        _copy_tile(job, addresses, WORD=tl.int8, WORDS=1, BLOCK=BLOCK)


@triton.jit
def _copy_tile(
    job: tl.tensor, addresses: tl.tuple, WORD: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copy this program's units, each of `WORDS` words."""
    unit = ((tl.program_id(0) - tl.load(job).to(tl.int32)) * BLOCK + tl.arange(0, BLOCK)).to(tl.uint32)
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
