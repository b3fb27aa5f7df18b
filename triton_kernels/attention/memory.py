"""Moving tiles to and from memory. Offsets are 64-bit up to a tile's corner."""

from collections.abc import Callable

import triton
import triton.language as tl

from cp_kernels.triton_kernels.opaque import reveal
from cp_kernels.triton_kernels.runtime import rounded

GRAIN = tl.constexpr(8)  # tiles of a line or a bias start at a multiple of this, which puts them on 16 bytes


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit` that compiles once for all lengths, whatever the values of the integers and the address of lse."""
    integers = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=["sinks", "lse"])


@triton.constexpr_function
def padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def load_rows(
    source: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor, stop: tl.tensor,
    ROWS: tl.constexpr, DIM: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`source[batch, start : start + ROWS, head]`, padded with zeros. Rows from `stop` on may or may not be zeros.

    `source` is a (batch, heads, tokens, dim) descriptor, or a pointer. Then its opaque (batch, token, head) strides
    count vectors of VECTOR elements, which tells the compiler their alignment and nothing else about them.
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
def load_line(lines: tl.tensor, pitch: tl.tensor, line: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`lines[line, start : start + SIZE]`, by descriptor or pointer. Lines are padded, so that it needs no mask."""
    if isinstance(lines, tl.tensor_descriptor):
        values = lines.load([line, start]).reshape(SIZE)
    else:
        values = tl.load(lines + line.to(tl.int64) * pitch + start + tl.arange(0, SIZE))
    return values


@triton.jit
def load_bias(
    bias: tl.tensor, layout: tl.tuple, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 tile at (query, key). The opaque layout is three strides and the keys, in grains, then the queries."""
    batch_stride, head_stride, query_stride, grains, query_count = reveal(layout)
    queries, keys = query + tl.arange(0, QUERIES)[:, None], key + tl.arange(0, KEYS)[None, :]
    rows = bias + (batch * batch_stride + head * head_stride + queries * query_stride) * GRAIN
    inside = (queries < query_count.to(tl.int32)) & (keys < grains.to(tl.int32) * GRAIN)
    tile = tl.load(rows + keys, inside, 0.0).to(tl.float32)
    return tl.where(tile <= HIDDEN_BELOW, -float("inf"), tile)


@triton.jit
def load_dense(source: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """The tile of a contiguous (batch, tokens, heads, dim) tensor at `place`: (batch, head, row, heads, tokens)."""
    pointers, inside = _dense_tile(source, place, ROWS, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_dense(target: tl.tensor, place: tl.tuple, tile: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, inside = _dense_tile(target, place, tile.shape[0], DIM)
    tl.store(pointers, rounded(tile, target.dtype.element_ty), inside)


@triton.jit
def _dense_tile(tensor: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    batch, head, start, heads, tokens = place
    corner = ((batch.to(tl.int64) * tokens + start) * heads + head) * DIM
    offsets, inside = _tile(heads * DIM, tokens - start, ROWS, DIM)
    return tensor + corner + offsets, inside


@triton.jit
def _tile(stride: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(DIM))[None, :]
    inside = rows < count
    if padded(DIM) != DIM:
        inside = inside & (dims < DIM)
    return rows * stride + dims, inside
