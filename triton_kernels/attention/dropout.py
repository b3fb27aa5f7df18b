"""The hash of `cp_kernels.blocks.dropout`, in two parts: once for each query and key, and then for each pair.

A pair is kept if mix(row ^ column) >= threshold. The attention kernels load each row's and column's hash, and never
see the seed. They scale the kept weights after the sums over them, where they can.
"""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.attention import memory

GOLDEN = tl.constexpr(0x9E3779B9)


@memory.jit_for_all_lengths
def dropout_hashes(
    positions: tl.tensor, length: tl.int32, seed_low: tl.int32, seed_high: tl.int32,
    heads: tl.int32, first_head: tl.int32, hashes: tl.tensor, hashes_stride: tl.tensor,
    BLOCK: tl.constexpr, OF_QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `hashes`: a row for each batch entry and head of the queries, or one row for the keys."""
    blocks = hashes_stride // BLOCK
    batch_head, offsets = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    position, low = tl.load(positions + offsets, offsets < length, 0).to(tl.uint32), seed_low.to(tl.uint32)
    if OF_QUERIES:
        batch, head = (batch_head // heads).to(tl.uint32), (first_head + batch_head % heads).to(tl.uint32)
        hashed = _mix(_mix(_mix(_mix(low) + batch) + head) + position)
    else:
        hashed = _mix(_mix(_mix(seed_high.to(tl.uint32) ^ GOLDEN) + position) + low)
    hashed ^= hashed >> 16  # the first step of the pair's mix, which distributes over row ^ column
    tl.store(hashes + batch_head.to(tl.int64) * hashes_stride + offsets, hashed.to(tl.int32))


@triton.jit
def is_kept(row_hashes: tl.tensor, column_hashes: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """(rows, columns). Either may be the queries."""
    hashed = _multiply((row_hashes[:, None] ^ column_hashes[None, :]).to(tl.uint32))
    # The mix ends with hashed ^= hashed >> 16. That matters only where the high half is the threshold's.
    threshold = threshold.to(tl.uint32)
    return (hashed ^ (threshold >> 16)) >= threshold


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = _multiply(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def _multiply(x: tl.tensor) -> tl.tensor:
    x *= 0x85EBCA6B
    return (x ^ (x >> 13)) * 0xC2B2AE35
