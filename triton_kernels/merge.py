"""The online-softmax merge of two attention results, in one pass. `rows.launch_over_rows` launches it."""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.rows import row_offsets, tile_columns, tile_offsets, tile_rows
from cp_kernels.triton_kernels.runtime import rounded, widened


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
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    rows, exists = tile_rows(sizes, ROWS)
    columns, mask = tile_columns(exists, DIM, COLUMNS)
    out = tl.load(out_ptr + tile_offsets(out_strides, rows, columns, VECTORS), mask)
    block_out = tl.load(block_out_ptr + tile_offsets(block_out_strides, rows, columns, VECTORS), mask)
    lse = tl.load(lse_ptr + row_offsets(lse_strides, rows), exists)
    block_lse = tl.load(block_lse_ptr + row_offsets(block_lse_strides, rows), exists)

    empty, block_empty = lse == -float("inf"), block_lse == -float("inf")
    ratio = tl.where(empty & block_empty, 0.0, tl.exp(-tl.abs(lse - block_lse)))  # of the lesser side to the greater
    leads = lse >= block_lse
    weight = tl.where(leads, 1.0, ratio) / (1 + ratio)
    block_weight = tl.where(leads, ratio, 1.0) / (1 + ratio)
    new_lse = tl.where(leads, lse, block_lse) + tl.log(1 + ratio)
    new_out = (
        tl.where(empty[:, None], 0.0, widened(out)) * weight[:, None]
        + tl.where(block_empty[:, None], 0.0, widened(block_out)) * block_weight[:, None]
    )

    new_out = rounded(new_out, new_out_ptr.dtype.element_ty)
    tl.store(new_out_ptr + tile_offsets(new_out_strides, rows, columns, VECTORS), new_out, mask)
    tl.store(new_lse_ptr + row_offsets(new_lse_strides, rows), new_lse, exists & (tl.program_id(1) == 0))
