"""Adding blocks of a gradient in fp32, with the final cast, in one pass."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.rows import (
    WARPS,
    load_fence,
    load_tiles,
    row_tiling,
    strides_of,
    tile_columns,
    tile_offsets,
    tile_rows,
)
from cp_kernels.triton_kernels.runtime import launching_on, rounded, widened


def launch_accumulate(terms: Sequence[Tensor], result: Tensor) -> None:
    tiling = row_tiling(terms, result)
    if not tiling.grid[0]:
        return
    with launching_on(result.device):
        accumulate_kernel[tiling.grid](
            tuple(terms),
            result,
            tuple(map(strides_of, terms)),
            strides_of(result),
            tiling.sizes,
            HEAD_DIM=result.shape[3],
            BLOCK_M=tiling.block_m,
            BLOCK_D=tiling.block_d,
            VECTORS=tiling.vectors,
            num_warps=WARPS,
        )


@triton.jit
def accumulate_kernel(
    term_ptrs: tl.tuple,
    result_ptr: tl.tensor,
    term_strides: tl.tuple,
    result_strides: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    rows, exists = tile_rows(sizes, BLOCK_M)
    columns, mask = tile_columns(exists, HEAD_DIM, BLOCK_D)
    terms = load_tiles(term_ptrs, term_strides, rows, columns, mask, VECTORS)
    if load_fence(sizes):
        return
    acc = widened(terms[0])
    for i in tl.static_range(1, len(terms)):
        acc += widened(terms[i])
    result = rounded(acc, result_ptr.dtype.element_ty)
    tl.store(result_ptr + tile_offsets(result_strides, rows, columns, VECTORS), result, mask)
