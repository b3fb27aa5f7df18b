"""Attention of a few queries to many keys, which reads each key and value once.

The query heads that share a K/V head are the rows of one tile. Such tiles are too few to fill a GPU, so each is
computed for several parts of the keys at once, and a second kernel merges the parts.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.attention.scores import LOG2E, compute_scores, dot, exp_scores, softmax_shift
from cp_kernels.triton_kernels.opaque import opaque, reveal
from cp_kernels.triton_kernels.runtime import INTERPRETED, launching_on

FEWEST_KEYS = 256  # of a part. Its fp32 result is then a small share of the bytes that it reads.
_PROGRAMS = 2  # for each multiprocessor, so that one loads while the other computes
_MOST_ROWS = 64
_TILE_BYTES = 32 << 10  # of the keys and values of one iteration
_PARTS_AT_ONCE = tl.constexpr(16)


def launch_decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    hidden_below: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Write `out`, (batch, queries, heads, value_dim), and `lse`, (batch, queries, heads). Both are dense fp32.

    Args:
        query, key, value: (batch, tokens, heads, dim), with a last stride of 1. There is at least one key.
        mask: (batch, heads, queries, keys), which may be expanded: bool, or additive.
        hidden_below: An additive mask at or below this hides its key.
    """
    (batch, queries, heads, dim), (_, keys, kv_heads, value_dim) = query.shape, value.shape
    rows, row_bytes = queries * heads // kv_heads, (memory.padded.fn(dim) + memory.padded.fn(value_dim)) * key.itemsize
    block_n = min(max(1 << (_TILE_BYTES // row_bytes).bit_length() - 1, 16), 128)
    block_m = min(max(triton.next_power_of_2(rows), 16), _MOST_ROWS, block_n)
    tiles = batch * kv_heads * triton.cdiv(rows, block_m)
    slots = _PROGRAMS * (132 if INTERPRETED.value else _multiprocessors(triton.runtime.driver.active, key.device.index))
    part_keys = triton.cdiv(max(triton.cdiv(keys, max(slots // tiles, 1)), FEWEST_KEYS), block_n) * block_n
    parts = triton.cdiv(keys, part_keys)
    outs, lses = (x if parts == 1 else x.new_empty(parts, *x.shape) for x in (out, lse))
    vector = math.gcd(16 // key.itemsize, dim, value_dim, *key.stride()[:3], *value.stride()[:3])
    key_strides, value_strides = (opaque([stride // vector for stride in x.stride()[:3]]) for x in (key, value))
    with launching_on(key.device):
        decode_kernel[tiles, parts](
            query, opaque(query.stride()[:3]), key, key_strides, value, value_strides,
            mask.view(torch.uint8) if mask.dtype == torch.bool else mask, opaque(mask.stride()), outs, lses,
            batch, queries, keys, kv_heads, heads // kv_heads, part_keys, scale, softcap,
            BLOCK_M=block_m, BLOCK_N=block_n, DIM=dim, VALUE_DIM=value_dim, VECTOR=vector, HIDDEN_BELOW=hidden_below,
            num_warps=4 if block_m * value_dim <= 4096 else 8, num_stages=3 if row_bytes <= 512 else 2,
        )  # fmt: skip
        if parts > 1:
            merge_parts_kernel[(lse.numel(),)](outs, lses, out, lse, parts, VALUE_DIM=value_dim, num_warps=4)


@cache
def _multiprocessors(driver: Any, index: int) -> int:
    return int(driver.utils.get_device_properties(index)["multiprocessor_count"])


@triton.jit(
    do_not_specialize=["batches", "queries", "keys", "kv_heads", "group_size", "part_keys"],
    do_not_specialize_on_alignment=["mask", "lses"],
)
def decode_kernel(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple, mask: tl.tensor, mask_strides: tl.tuple,
    outs: tl.tensor, lses: tl.tensor,
    batches: tl.int32, queries: tl.int32, keys: tl.int32, kv_heads: tl.int32, group_size: tl.int32,
    part_keys: tl.int32, scale: tl.tensor, softcap: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    VECTOR: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of rows, for one part of the keys. Tiles that read the same keys are neighbours, and share the L2."""
    row_tiles, part = tl.cdiv(queries * group_size, BLOCK_M), tl.program_id(1)
    batch_head = tl.program_id(0) // row_tiles
    batch, kv_head = batch_head // kv_heads, batch_head % kv_heads
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    token, head, exists = rows // group_size, kv_head * group_size + rows % group_size, rows < queries * group_size

    batch_stride, token_stride, head_stride = reveal(query_strides)
    dims, q_rows = tl.arange(0, memory.padded(DIM)), batch * batch_stride + token * token_stride + head * head_stride
    q = tl.load(query + q_rows[:, None] + dims[None, :], exists[:, None] & (dims < DIM)[None, :], 0.0)
    batch_stride, head_stride, token_stride, key_stride = reveal(mask_strides)
    mask_rows = mask + batch * batch_stride + head * head_stride + token * token_stride

    acc = tl.full((BLOCK_M, memory.padded(VALUE_DIM)), 0, tl.float32)
    row_max, row_sum = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.full((BLOCK_M,), 0, tl.float32)
    stop = tl.minimum((part + 1) * part_keys, keys)
    for start in range(part * part_keys, stop, BLOCK_N):
        k = memory.load_rows(key, key_strides, batch, kv_head, start, stop, BLOCK_N, DIM, VECTOR)
        v = memory.load_rows(value, value_strides, batch, kv_head, start, stop, BLOCK_N, VALUE_DIM, VECTOR)
        columns = start + tl.arange(0, BLOCK_N)
        in_bounds = exists[:, None] & (columns < stop)[None, :]
        term = tl.load(mask_rows[:, None] + (columns * key_stride)[None, :], in_bounds, 0).to(tl.float32)
        scores = compute_scores(dot(q, k.T), scale, softcap, False)[0]
        if mask.dtype.element_ty == tl.uint8:
            scores = tl.where(term != 0, scores, -float("inf"))
        else:
            scores = tl.where(in_bounds & (term > HIDDEN_BELOW), scores + term, -float("inf"))

        row_max_prev, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        shift = softmax_shift(row_max, False)
        p, row_scale = exp_scores(scores, shift[:, None], scale, False), tl.exp2((row_max_prev - shift) * LOG2E)
        row_sum = row_sum * row_scale + tl.sum(p, 1)
        acc = dot(p, v, acc * row_scale[:, None])

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    results = ((part.to(tl.int64) * batches + batch) * queries + token) * kv_heads * group_size + head
    dims = tl.arange(0, memory.padded(VALUE_DIM))
    in_bounds = exists[:, None] & (dims < VALUE_DIM)[None, :]
    tl.store(outs + results[:, None] * VALUE_DIM + dims[None, :], acc / row_sum[:, None], in_bounds)
    tl.store(lses + results, row_max + tl.log(row_sum), exists)


@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["lse"])
def merge_parts_kernel(
    outs: tl.tensor, lses: tl.tensor, out: tl.tensor, lse: tl.tensor, parts: tl.int32, VALUE_DIM: tl.constexpr
) -> None:
    """One query of one head. The parts are added in a fixed order, so every run gives the same bits."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, memory.padded(VALUE_DIM))
    acc = tl.full((memory.padded(VALUE_DIM),), 0, tl.float32)
    row_max, row_sum = tl.full((), -float("inf"), tl.float32), tl.full((), 0, tl.float32)
    for first in range(0, parts, _PARTS_AT_ONCE):
        part = first + tl.arange(0, _PARTS_AT_ONCE)
        rows, exists = part.to(tl.int64) * tl.num_programs(0) + row, part < parts
        part_lse = tl.load(lses + rows, exists, -float("inf"))
        in_bounds = exists[:, None] & (dims < VALUE_DIM)[None, :]
        part_out = tl.load(outs + rows[:, None] * VALUE_DIM + dims[None, :], in_bounds, 0.0)
        row_max_prev, row_max = row_max, tl.maximum(row_max, tl.max(part_lse, 0))
        shift = softmax_shift(row_max, False)
        weights, row_scale = tl.exp(part_lse - shift), tl.exp(row_max_prev - shift)
        row_sum = row_sum * row_scale + tl.sum(weights, 0)
        acc = acc * row_scale + tl.sum(part_out * weights[:, None], 0)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(out + row * VALUE_DIM + dims, acc / row_sum, dims < VALUE_DIM)
    tl.store(lse + row, row_max + tl.log(row_sum))
