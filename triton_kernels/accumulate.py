"""Adding a block's gradient to the accumulator in fp32, with the final cast."""

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.rows import WARPS, row_tiling, strides_of, tile_columns, tile_offsets, tile_rows
from cp_kernels.triton_kernels.runtime import launching_on, rounded, widened


def launch_accumulate(acc: Tensor, block: Tensor, result: Tensor) -> None:
    tiling = row_tiling((acc, block, result))
    if not tiling.grid[0]:
        return
    with launching_on(result.device):
        accumulate_kernel[tiling.grid](
            acc,
            block,
            result,
            strides_of(acc),
            strides_of(block),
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
    acc_ptr: tl.tensor,
    block_ptr: tl.tensor,
    result_ptr: tl.tensor,
    acc_strides: tl.tuple,
    block_strides: tl.tuple,
    result_strides: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    rows, exists = tile_rows(sizes, BLOCK_M)
    columns, mask = tile_columns(exists, HEAD_DIM, BLOCK_D)
    acc = tl.load(acc_ptr + tile_offsets(acc_strides, rows, columns, VECTORS), mask)
    block = tl.load(block_ptr + tile_offsets(block_strides, rows, columns, VECTORS), mask)
    result = rounded(widened(acc) + widened(block), result_ptr.dtype.element_ty)
    tl.store(result_ptr + tile_offsets(result_strides, rows, columns, VECTORS), result, mask)
