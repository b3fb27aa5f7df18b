"""The kernels' loads and stores. The offset of an access's first element is 64-bit; those within it are 32-bit."""

from collections.abc import Callable

import triton
import triton.language as tl

from cp_kernels.triton_kernels.opaque import reveal
from cp_kernels.triton_kernels.runtime import rounded

ALIGN = tl.constexpr(8)  # `load_slice` and `load_bias` start at a multiple of this many elements, and so of 16 bytes


def jit_for_all_lengths(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit` that compiles once for all lengths, whatever the values of the integers and the address of lse."""
    integers = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=["sinks", "lse"])


@triton.constexpr_function
def padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def load_rows(
    source: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor, stop: tl.tensor,
    BLOCK: tl.constexpr, DIM: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`source[batch, start : start + BLOCK, head]`, padded with zeros. Rows from `stop` on may or may not be zeros.

    `source` is a (batch, heads, tokens, dim) descriptor, or a pointer. Then its opaque (batch, token, head) strides
    count vectors of VECTOR elements, which tells the compiler their alignment and nothing else about them.
    """
    if isinstance(source, tl.tensor_descriptor):
        values = source.load([batch, head, start, 0]).reshape(BLOCK, padded(DIM))
    else:
        batch_stride, token_stride, head_stride = reveal(strides)
        base = batch * batch_stride + start * token_stride + head * head_stride
        offsets, in_bounds = _row_offsets(token_stride.to(tl.int32) * VECTOR, stop - start, BLOCK, DIM)
        values = tl.load(source + base * VECTOR + offsets, in_bounds, 0.0)
    return values


@triton.jit
def load_slice(
    matrix: tl.tensor, stride: tl.tensor, row: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """`matrix[row, start : start + BLOCK]`, by descriptor or pointer. Rows are padded, so it needs no bounds check."""
    if isinstance(matrix, tl.tensor_descriptor):
        values = matrix.load([row, start]).reshape(BLOCK)
    else:
        values = tl.load(matrix + tl.cast(row, tl.int64) * stride + start + tl.arange(0, BLOCK))
    return values


@triton.jit
def load_bias(
    bias: tl.tensor, layout: tl.tuple, batch: tl.tensor, head: tl.tensor, start_m: tl.tensor, start_n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`bias[batch, head, start_m : start_m + BLOCK_M, start_n : start_n + BLOCK_N]` in fp32.

    The opaque layout is three strides and the length of a row, all in units of ALIGN, then the number of queries.
    """
    batch_stride, head_stride, query_stride, row_length, seqlen_q = reveal(layout)
    offs_m, offs_n = start_m + tl.arange(0, BLOCK_M)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :]
    rows = bias + (batch * batch_stride + head * head_stride + offs_m * query_stride) * ALIGN
    in_bounds = (offs_m < seqlen_q.to(tl.int32)) & (offs_n < row_length.to(tl.int32) * ALIGN)
    values = tl.load(rows + offs_n, in_bounds, 0.0).to(tl.float32)
    return tl.where(values <= HIDDEN_BELOW, -float("inf"), values)


@triton.jit
def load_dense(source: tl.tensor, coords: tl.tuple, BLOCK: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Rows of a dense (batch, tokens, heads, dim) tensor. `coords` is (batch, head, start, stop, heads, tokens)."""
    pointers, in_bounds = _dense_pointers(source, coords, BLOCK, DIM)
    return tl.load(pointers, in_bounds, 0.0)


@triton.jit
def store_dense(target: tl.tensor, coords: tl.tuple, values: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, in_bounds = _dense_pointers(target, coords, values.shape[0], DIM)
    tl.store(pointers, rounded(values, target.dtype.element_ty), in_bounds)


@triton.jit
def _dense_pointers(tensor: tl.tensor, coords: tl.tuple, BLOCK: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    batch, head, start, stop, heads, tokens = coords
    base = ((batch.to(tl.int64) * tokens + start) * heads + head) * DIM
    offsets, in_bounds = _row_offsets(heads * DIM, stop - start, BLOCK, DIM)
    return tensor + base + offsets, in_bounds


@triton.jit
def _row_offsets(stride: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    rows, dims = tl.arange(0, BLOCK)[:, None], tl.arange(0, padded(DIM))[None, :]
    in_bounds = rows < count
    if padded(DIM) != DIM:
        in_bounds = in_bounds & (dims < DIM)
    return rows * stride + dims, in_bounds
