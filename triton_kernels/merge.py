"""The online-softmax merge of several attention results, in one pass."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.opaque import opaque, reveal
from cp_kernels.triton_kernels.rows import (
    WARPS,
    load_fence,
    load_tiles,
    row_offsets,
    row_tiling,
    strides_of,
    tile_columns,
    tile_offsets,
    tile_rows,
)
from cp_kernels.triton_kernels.runtime import launching_on, rounded, widened


def launch_merge(outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor) -> None:
    tiling = row_tiling(outs, new_out)
    if not tiling.grid[0]:
        return
    with launching_on(new_out.device):
        merge_kernel[tiling.grid](
            tuple(outs),
            opaque([lse.data_ptr() for lse in lses]),
            new_out,
            new_lse,
            tuple(map(strides_of, outs)),
            tuple(map(strides_of, lses)),
            strides_of(new_out),
            strides_of(new_lse),
            tiling.sizes,
            HEAD_DIM=new_out.shape[3],
            BLOCK_M=tiling.block_m,
            BLOCK_D=tiling.block_d,
            VECTORS=tiling.vectors,
            num_warps=WARPS,
        )


# A slice of an lse starts wherever its block does, and is never read in vectors, so its alignment must not compile a
# new kernel. In a tuple, only an opaque address hides it.
@triton.jit(do_not_specialize=["new_lse_ptr"])
def merge_kernel(
    out_ptrs: tl.tuple,
    lse_addresses: tl.tuple,
    new_out_ptr: tl.tensor,
    new_lse_ptr: tl.tensor,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    new_out_strides: tl.tuple,
    new_lse_strides: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    rows, exists = tile_rows(sizes, BLOCK_M)
    columns, mask = tile_columns(exists, HEAD_DIM, BLOCK_D)
    outs = load_tiles(out_ptrs, out_strides, rows, columns, mask, VECTORS)
    lses = _load_lses(reveal(lse_addresses), lse_strides, rows, exists)
    if load_fence(sizes):
        return

    row_max = lses[0]
    for i in tl.static_range(1, len(lses)):
        row_max = tl.maximum(row_max, lses[i])
    weights = [tl.exp(tl.where(lse == row_max, 0.0, lse - row_max)) for lse in lses]  # inf - inf would be NaN
    row_sum = weights[0]
    for i in tl.static_range(1, len(lses)):
        row_sum += weights[i]

    scale = 1 / row_sum
    acc = _weighted(outs[0], lses[0], weights[0] * scale)
    for i in tl.static_range(1, len(outs)):
        acc += _weighted(outs[i], lses[i], weights[i] * scale)

    new_out, new_lse = rounded(acc, new_out_ptr.dtype.element_ty), row_max + tl.log(row_sum)
    tl.store(new_out_ptr + tile_offsets(new_out_strides, rows, columns, VECTORS), new_out, mask)
    # Triton 3.9's interpreter broadcasts a scalar comparison as integers, and then refuses it as a mask.
    is_first = tl.full(exists.shape, tl.program_id(1), tl.int32) == 0
    tl.store(new_lse_ptr + row_offsets(new_lse_strides, rows), new_lse, exists & is_first)


@triton.jit
def _load_lses(addresses: tl.tuple, strides: tl.tuple, rows: tl.tuple, exists: tl.tensor) -> tl.tuple:
    lses: tl.tuple = ()
    for i in tl.static_range(len(addresses)):
        lses += (tl.load(addresses[i].to(tl.pointer_type(tl.float32)) + row_offsets(strides[i], rows), exists),)
    return lses


@triton.jit
def _weighted(out: tl.tensor, lse: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """A weight of 0 would not remove the NaN of an empty row."""
    return tl.where((lse == -float("inf"))[:, None], 0.0, widened(out)) * weight[:, None]
