"""Adding a block's gradient to the total in fp32, with the final cast. `rows.launch_over_rows` launches it."""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.rows import tile_columns, tile_offsets, tile_rows
from cp_kernels.triton_kernels.runtime import rounded, widened


@triton.jit
def accumulate_kernel(
    total_ptr: tl.tensor,
    block_ptr: tl.tensor,
    result_ptr: tl.tensor,
    total_strides: tl.tuple,
    block_strides: tl.tuple,
    result_strides: tl.tuple,
    sizes: tl.tuple,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    rows, exists = tile_rows(sizes, ROWS)
    columns, mask = tile_columns(exists, DIM, COLUMNS)
    total = tl.load(total_ptr + tile_offsets(total_strides, rows, columns, VECTORS), mask)
    block = tl.load(block_ptr + tile_offsets(block_strides, rows, columns, VECTORS), mask)
    result = rounded(widened(total) + widened(block), result_ptr.dtype.element_ty)
    tl.store(result_ptr + tile_offsets(result_strides, rows, columns, VECTORS), result, mask)
