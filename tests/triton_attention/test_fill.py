"""The share of an H100's time in which its multiprocessors have a program, counted from the launches' real order."""

import random

import pytest
import torch
import triton
import triton.language as tl

from cp_kernels.plan.grid import PARTIAL_SUM_COLUMNS, Split, choose_split, makespan, programs
from cp_kernels.plan.tiles import Tiling, key_tiles, query_tiles
from cp_kernels.triton_kernels.attention.table import read_tile
from tests.triton_attention.problems import DEVICE, band, documents, schedule_of

MULTIPROCESSORS = 132
SECTION_HEADS = 3  # of 128 in 16 bits, at 16k tokens


@triton.jit
def record_tiles(table, num_tiles, heads, section_heads, result):
    batch, head, row, _, _, _, _, _ = read_tile(table, 0, num_tiles, heads, section_heads, 0, True)
    tl.store(result + 2 * tl.program_id(0), batch * heads + head)
    tl.store(result + 2 * tl.program_id(0) + 1, row // 16)


@pytest.mark.parametrize(("batch", "heads", "section_heads"), [(1, 7, 3), (2, 3, 2), (1, 5, 3), (1, 2, 2), (3, 1, 1)])
def test_the_counted_order_is_the_kernels(batch, heads, section_heads):
    table = torch.tensor([[16 * tile, 0, 0, 0, 0, 0] for tile in range(3)], dtype=torch.int32, device=DEVICE)
    result = table.new_zeros(3 * batch * heads, 2)
    record_tiles[(len(result),)](table, 3, heads, section_heads, result)
    order = list(programs(3, batch * heads, section_heads))
    assert list(map(tuple, result.tolist())) == order
    assert sorted(order) == [(head, tile) for head in range(batch * heads) for tile in range(3)]


def test_makespan():
    assert makespan([3, 1, 1, 1], 2) == 3 and makespan([1, 1, 1, 3], 2) == 4


def packed(tokens, seed):
    cuts = sorted(random.Random(seed).sample(range(1, tokens), 11))
    return schedule_of(tokens, (tokens, documents(0, *cuts, tokens)))


def fill(durations, slots=MULTIPROCESSORS):
    return sum(durations) / slots / makespan(durations, slots)


def forward_fills(seed):
    """With the narrow section last and powers of two; then as the default runs; then longest first."""
    exact = list(query_tiles(packed(16384, seed), Tiling(128, 128, exact_order=True)).launches[0].columns)
    rough = [count + count % 128 for count in query_tiles(packed(16384, seed), Tiling(128, 64)).launches[0].columns]
    narrow_last = [count for heads in (3, 3, 3, 3, 3, 1) for count in rough for _ in range(heads)]
    order = [tile for _, tile in programs(128, 16, SECTION_HEADS)]
    return fill(narrow_last), fill([rough[tile] for tile in order]), fill([exact[tile] for tile in order])


def test_longest_first_fills_the_gpu_on_documents():
    narrow_last, default, longest_first = zip(*map(forward_fills, range(5)), strict=True)
    assert max(narrow_last) < 0.91 and min(default) > 0.97 and min(longest_first) > 0.97
    assert sum(longest_first) > sum(default)


def key_gradient_fills(schedule, group_size):
    """Without and with the split, for one K/V head. Writing partial sums counts as idle time."""
    columns, slots = key_tiles(schedule, Tiling(64, 64, exact_order=True)).launches[0].columns, 2 * MULTIPROCESSORS
    parts = choose_split(columns, 1, group_size, 1, slots).parts
    shares = [count * group_size / parts + PARTIAL_SUM_COLUMNS for count in columns for _ in range(parts)]
    return fill(columns, slots), sum(columns) * group_size / slots / makespan(shares, slots)


FULL, CAUSAL = (schedule_of(8192, (8192, [block])) for block in (band(0, 8192, 0, 8192), *documents(0, 8192)))


@pytest.mark.parametrize(
    ("schedule", "group_size", "least"), [(FULL, 8, 0.9), (FULL, 7, 0.9), (FULL, 1, 0.85), (CAUSAL, 8, 0.9)]
)
def test_split_key_gradients_fill_the_gpu_with_one_kv_head(schedule, group_size, least):
    whole, split = key_gradient_fills(schedule, group_size)
    assert whole < 0.5 and split > least


def test_only_a_grid_that_idles_is_split():
    columns = key_tiles(FULL, Tiling(64)).launches[0].columns
    assert choose_split(columns, 1, 8, 1, 264) == Split(head_parts=2)
    assert choose_split(columns, 1, 1, 1, 264) == Split(query_parts=2)
    assert choose_split(columns, 2, 8, 2, 264) == choose_split(columns, 64, 8, 6, 264) == Split()
    assert choose_split([64, 64], 1, 1, 1, 264) == Split()  # the partial sums would cost more than the tile
