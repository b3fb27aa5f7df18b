"""Moving tiles of (batch, tokens, heads, dim) tensors. Offsets are 64-bit up to a tile's corner, and 32-bit inside it."""

from collections.abc import Callable

import triton
import triton.language as tl

from cp_kernels.triton_kernels.opaque import reveal
from cp_kernels.triton_kernels.runtime import rounded


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit` with one compilation for all lengths: no integer is specialised, nor the address of a small input."""
    integers = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    unaligned = [name for name in ("mask", "bias", "sinks", "lse") if name in function.__code__.co_varnames]
    return triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=unaligned)


@triton.constexpr_function
def padded(dim):
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def load_rows(source, strides, batch, head, start, stop, ROWS: tl.constexpr, DIM: tl.constexpr, VECTOR: tl.constexpr):
    """`source[batch, start : start + ROWS, head]`, padded with zeros. Rows from `stop` on may or may not be zeros.

    `source` is a pointer or a (batch, heads, tokens, dim) descriptor. The opaque (batch, token, head) strides count
    vectors of VECTOR elements, which tells the compiler their alignment and nothing else about them.
    """
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([batch, head, start, 0]).reshape(ROWS, padded(DIM))
    else:
        batch_stride, token_stride, head_stride = reveal(strides)
        corner = batch * batch_stride + start * token_stride + head * head_stride
        offsets, inside = _tile(token_stride.to(tl.int32) * VECTOR, stop - start, ROWS, DIM)
        tile = tl.load(source + corner * VECTOR + offsets, inside, 0.0)
    return tile


@triton.jit
def load_dense(source, place, ROWS: tl.constexpr, DIM: tl.constexpr):
    """The tile of a contiguous tensor at `place`: (batch, head, first row, heads, tokens)."""
    pointers, inside = _dense_tile(source, place, ROWS, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_dense(target, place, tile, DIM: tl.constexpr):
    pointers, inside = _dense_tile(target, place, tile.shape[0], DIM)
    tl.store(pointers, rounded(tile, target.dtype.element_ty), inside)


@triton.jit
def _dense_tile(tensor, place, ROWS: tl.constexpr, DIM: tl.constexpr):
    batch, head, start, heads, tokens = place
    corner = ((batch.to(tl.int64) * tokens + start) * heads + head) * DIM
    offsets, inside = _tile(heads * DIM, tokens - start, ROWS, DIM)
    return tensor + corner + offsets, inside


@triton.jit
def _tile(stride, count, ROWS: tl.constexpr, DIM: tl.constexpr):
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(DIM))[None, :]
    inside = rows < count
    if padded(DIM) != DIM:
        inside = inside & (dims < DIM)
    return rows * stride + dims, inside
