"""Tiles of whole rows of (batch, tokens, heads, dim) tensors: the indexing that merge and accumulate share."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.opaque import opaque, reveal
from cp_kernels.triton_kernels.runtime import INTERPRETED

TILE = 16384 if INTERPRETED.value else 2048  # elements for each program; the interpreter's time goes by programs
WARPS = 4
MAX_ROWS = 2**31  # rows are divided in 32 bits, which is several times faster; offsets have 64
VECTOR = tl.constexpr(8)  # elements in 16 bytes of the narrowest dtype


class RowTiling(NamedTuple):
    grid: tuple[int, int]
    sizes: tuple[int, ...]  # opaque (rows, tokens, heads)
    block_m: int
    block_d: int
    vectors: bool  # whether all rows are dense and start at a multiple of VECTOR


def row_tiling(terms: Sequence[Tensor], result: Tensor) -> RowTiling:
    return _row_tiling(result.shape, tuple([tensor.stride() for tensor in (*terms, result)]))


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """The strides, as `row_offsets` and `tile_offsets` take them."""
    return _opaque_strides(tensor.stride())


_opaque_strides = lru_cache(maxsize=1024)(opaque)


@lru_cache(maxsize=1024)
def _row_tiling(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> RowTiling:
    batch, tokens, heads, dim = shape
    rows = batch * tokens * heads
    if rows > MAX_ROWS:
        raise ValueError(f'batch x tokens x heads is {rows}, but Triton takes at most {MAX_ROWS}; use ops="cuda"')
    vectors = all(each[3] == 1 and math.gcd(dim, *each[:3]) % VECTOR.value == 0 for each in strides)
    # All terms are in registers at once, and without vectors each element has an address there too.
    tile = TILE if vectors or len(strides) <= 3 else TILE // 4
    block_d = min(triton.next_power_of_2(max(dim, 1)), tile)
    block_m = tile // max(block_d, 16)  # few rows for each thread, since their offsets take registers
    grid = (triton.cdiv(rows, block_m), triton.cdiv(max(dim, 1), block_d))  # a row of no elements still has an lse
    return RowTiling(grid, opaque((rows, tokens, heads)), block_m, block_d, vectors)


@triton.jit
def tile_rows(sizes: tl.tuple, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The (batch, token, head) of this program's rows, and which of them exist."""
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.uint32)
    rows, tokens, heads = [size.to(tl.uint32) for size in reveal(sizes)]
    token = row // heads
    batch = token // tokens
    return (batch, token - batch * tokens, row - token * heads), row < rows


@triton.jit
def tile_columns(exists: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """This program's columns, and the mask of its tile."""
    columns = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    return columns, exists[:, None] & (columns < HEAD_DIM)[None, :]


@triton.jit
def row_offsets(strides: tl.tuple, rows: tl.tuple) -> tl.tensor:
    strides = reveal(strides)
    return rows[0] * strides[0] + rows[1] * strides[1] + rows[2] * strides[2]


@triton.jit
def tile_offsets(strides: tl.tuple, rows: tl.tuple, columns: tl.tensor, VECTORS: tl.constexpr) -> tl.tensor:
    starts = row_offsets(strides, rows)
    if VECTORS:
        starts = starts // VECTOR * VECTOR  # changes nothing, but proves the alignment to the compiler
    else:
        columns = columns * reveal(strides)[3]
    return starts[:, None] + columns[None, :]


@triton.jit
def load_tiles(
    pointers: tl.tuple, strides: tl.tuple, rows: tl.tuple, columns: tl.tensor, mask: tl.tensor, VECTORS: tl.constexpr
) -> tl.tuple:
    """Each term's tile in its own dtype. Loading is apart from converting, so that all loads are in flight together."""
    tiles: tl.tuple = ()
    for i in tl.static_range(len(pointers)):
        tiles += (tl.load(pointers[i] + tile_offsets(strides[i], rows, columns, VECTORS), mask),)
    return tiles


@triton.jit
def load_fence(sizes: tl.tuple) -> tl.tensor:
    """Always false. `if load_fence(sizes): return` has the loads above it issued before any of them is used.

    Otherwise ptxas puts loads off to save registers, and their latencies add up. It moves no load down past the
    barrier, and no arithmetic up past a branch that it cannot decide.
    """
    tl.debug_barrier()
    return sizes[0] == 0  # an opaque integer never is
