"""The online-softmax merge of two attention results, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.rows import (
    WARPS,
    row_offsets,
    row_tiling,
    strides_of,
    tile_columns,
    tile_offsets,
    tile_rows,
)
from cp_kernels.triton_kernels.runtime import launching_on, rounded, widened


def launch_merge(
    out: Tensor, block_out: Tensor, new_out: Tensor, lse: Tensor, block_lse: Tensor, new_lse: Tensor
) -> None:
    tiling = row_tiling((out, block_out, new_out))
    if not tiling.grid[0]:
        return
    with launching_on(new_out.device):
        merge_kernel[tiling.grid](
            out,
            block_out,
            new_out,
            lse,
            block_lse,
            new_lse,
            strides_of(out),
            strides_of(block_out),
            strides_of(new_out),
            strides_of(lse),
            strides_of(block_lse),
            strides_of(new_lse),
            tiling.sizes,
            HEAD_DIM=new_out.shape[3],
            BLOCK_M=tiling.block_m,
            BLOCK_D=tiling.block_d,
            VECTORS=tiling.vectors,
            num_warps=WARPS,
        )


# A slice of an lse starts wherever its block does, and is never read in vectors.
@triton.jit(do_not_specialize=["lse_ptr", "block_lse_ptr", "new_lse_ptr"])
def merge_kernel(
    out_ptr: tl.tensor,
    block_out_ptr: tl.tensor,
    new_out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    block_lse_ptr: tl.tensor,
    new_lse_ptr: tl.tensor,
    out_strides: tl.tuple,
    block_out_strides: tl.tuple,
    new_out_strides: tl.tuple,
    lse_strides: tl.tuple,
    block_lse_strides: tl.tuple,
    new_lse_strides: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    rows, exists = tile_rows(sizes, BLOCK_M)
    columns, mask = tile_columns(exists, HEAD_DIM, BLOCK_D)
    out = tl.load(out_ptr + tile_offsets(out_strides, rows, columns, VECTORS), mask)
    block_out = tl.load(block_out_ptr + tile_offsets(block_out_strides, rows, columns, VECTORS), mask)
    lse = tl.load(lse_ptr + row_offsets(lse_strides, rows), exists)
    block_lse = tl.load(block_lse_ptr + row_offsets(block_lse_strides, rows), exists)

    empty, block_empty = lse == -float("inf"), block_lse == -float("inf")
    ratio = tl.where(empty & block_empty, 0.0, tl.exp(-tl.abs(lse - block_lse)))  # of the lesser side to the greater
    leads = lse >= block_lse
    row_max, row_sum = tl.where(leads, lse, block_lse), 1 + ratio
    weight = tl.where(leads, 1.0, ratio) / row_sum
    block_weight = tl.where(leads, ratio, 1.0) / row_sum
    new_lse = row_max + tl.log(row_sum)
    acc = (
        tl.where(empty[:, None], 0.0, widened(out)) * weight[:, None]
        + tl.where(block_empty[:, None], 0.0, widened(block_out)) * block_weight[:, None]
    )

    new_out = rounded(acc, new_out_ptr.dtype.element_ty)
    tl.store(new_out_ptr + tile_offsets(new_out_strides, rows, columns, VECTORS), new_out, mask)
    tl.store(new_lse_ptr + row_offsets(new_lse_strides, rows), new_lse, exists & (tl.program_id(1) == 0))
