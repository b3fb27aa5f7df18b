"""The tile tables, read back as the kernels read them, against the pairs that the blocks cover."""

import itertools
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cp_kernels.plan.tiles import Tiling, key_tiles, query_tiles, tile_edges
from tests.triton_attention.problems import band, documents, schedule_of, visible


@st.composite
def schedules(draw):
    queries, steps = draw(st.integers(1, 40)), []
    for keys in draw(st.lists(st.integers(1, 40), min_size=1, max_size=4)):
        blocks = []
        for _ in range(draw(st.integers(0, 8))):
            rows, columns, diagonals = (
                sorted(draw(st.tuples(*[st.integers(*ends)] * 2))) for ends in ((0, queries), (0, keys), (-40, 40))
            )
            if block := band(*rows, *columns, *diagonals):
                [both] = schedule_of(queries, (keys, [*blocks, block])).steps
                if visible(queries, both).sum() == sum(block.pairs for block in both.blocks):
                    blocks.append(block)
        steps.append((keys, blocks))
    return schedule_of(queries, *steps)


def read(table, index):
    """A launch's tiles as (row, load_state, store_state, spans), each span as (start, stop, unmasked range, bands)."""
    records = torch.frombuffer(table.records, dtype=torch.int32).view(-1, 6).tolist()
    start, count, _, _ = table.launches[index]
    return [
        (*tile[:3], [(*span[:2], span[2:4], records[span[4] : span[5]]) for span in records[tile[3] : tile[4]]])
        for tile in records[start : start + count]
    ]


def check_launch(launch, expected, tiling):
    size = tiling.rows
    counted = torch.zeros_like(expected, dtype=torch.int32)
    rows, columns = torch.arange(expected.shape[0])[:, None], torch.arange(expected.shape[1])
    assert len({row for row, *_ in launch}) == len(launch), "two programs own a tile"
    for row, _, _, spans in launch:
        for start, stop, unmasked, bands in spans:
            seen = torch.zeros_like(expected)
            for top, bottom, left, right, lower, upper in bands:
                assert row <= top < bottom <= row + size and not seen[top:bottom].any()
                inside = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
                seen |= inside & (columns - rows >= lower) & (columns - rows <= upper)
            needed = seen.any(0).nonzero()[:, 0].tolist()
            assert (needed[0], needed[-1] + 1) == (start, stop)
            blocks = {(column - start) // tiling.columns for column in needed}
            assert blocks == set(range(len(blocks))), "a block of hidden columns is loaded"
            by_all = seen[row : row + size].all(0).nonzero()[:, 0].tolist()
            assert set(range(*unmasked)) <= set(by_all), "an edge goes unmasked"
            assert len(bands) > 1 or list(range(*unmasked)) == by_all, "a column that every row sees is masked"
            counted += seen
    assert torch.equal(counted, expected.int())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(schedules(), st.builds(Tiling, st.sampled_from([4, 16]), st.sampled_from([1, 8]), st.booleans(), st.none()))
def test_tables_cover_each_pair_once(schedule, tiling):
    size = tiling.rows
    by_query, by_key = query_tiles(schedule, tiling), key_tiles(schedule, tiling)
    steps = {index: step for index, step in enumerate(schedule.steps) if step.blocks}
    assert by_query.launches.keys() == by_key.launches.keys() == steps.keys()
    visits = {}
    for index, step in steps.items():
        check_launch(read(by_query, index), visible(schedule.queries, step), tiling)
        check_launch(read(by_key, index), visible(schedule.queries, step).T, tiling)
        assert sorted(row for row, *_ in read(by_key, index)) == list(range(0, step.keys, size))
        for row, load_state, store_state, _ in read(by_query, index):
            visits.setdefault(row, []).append((load_state, store_state))
    for index in steps:
        assert by_query.launches[index].loads_state == any(tile[1] for tile in read(by_query, index))
    assert sorted(visits) == (list(range(0, schedule.queries, size)) if steps else [])
    for states in visits.values():
        assert states == [(visit > 0, visit < len(states) - 1) for visit in range(len(states))]
    assert by_query.stores_state == any(len(states) > 1 for states in visits.values())


def test_a_tile_lies_in_one_chosen_block():
    assert tile_edges(((0, 10),), 4, None) == [0, 4, 8, 10]
    assert tile_edges(((4, 14), (15, 17), (0, 1)), 4, 6) == [0, 2, 6, 8, 12, 13]
    assert tile_edges((), 4, 6) == [0]


def test_short_documents_share_one_span():
    schedule = schedule_of(16384, (16384, documents(*range(0, 16385, 4))))
    for build_table in (query_tiles, key_tiles):
        spans = [
            (row, [span[:2] for span in spans]) for row, _, _, spans in read(build_table(schedule, Tiling(128)), 0)
        ]
        assert spans == [(row, [(row, row + 128)]) for row in range(0, 16384, 128)]


def test_long_tiles_come_first_and_neighbours_stay_together():
    launch = read(query_tiles(schedule_of(56, (56, documents(0, 28, 56))), Tiling(4)), 0)
    assert [row // 4 for row, *_ in launch] == [3, 4, 5, 6, 10, 11, 12, 13, 1, 2, 8, 9, 0, 7]


def test_an_exact_order_counts_whole_blocks_of_columns():
    blocks = [band(0, 4, 0, 9), band(4, 8, 0, 1), band(4, 8, 2, 3), band(4, 8, 4, 5), band(8, 12, 0, 8)]
    table = query_tiles(schedule_of(12, (9, blocks)), Tiling(4, 8, exact_order=True))
    assert [row for row, *_ in read(table, 0)] == [4, 0, 8] and list(table.launches[0].columns) == [24, 16, 8]


def test_small_blocks_in_other_rows_share_a_block_of_columns():
    blocks = [band(8, 12, 0, 2), band(0, 4, 3, 5), band(8, 10, 5, 6), band(4, 8, 6, 8), band(12, 16, 20, 22)]
    [(*_, spans)] = read(query_tiles(schedule_of(16, (22, blocks)), Tiling(16, 8)), 0)
    assert [(start, stop, len(bands)) for start, stop, _, bands in spans] == [(0, 8, 3), (5, 6, 1), (20, 22, 1)]


def lines_run(function, *arguments):
    """A measure of work that does not depend on the machine."""
    count = itertools.count()

    def trace(frame, event, argument):
        next(count)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return next(count)


def sparse_blocks(side):
    cells = random.Random(0).sample(list(itertools.product(range(side), repeat=2)), side * side // 10)
    return schedule_of(4 * side, (4 * side, [band(4 * q, 4 * q + 4, 4 * k, 4 * k + 4) for q, k in cells]))


def single_rows(side):
    rows = side * side // 10
    return schedule_of(rows, (9, [band(row, row + 1, 0, row % 9 + 1) for row in range(rows)]))


@pytest.mark.parametrize("build_table", [query_tiles, key_tiles])
@pytest.mark.parametrize("mask", [sparse_blocks, single_rows])
def test_many_small_bands_take_linear_work(mask, build_table):
    small, large = (lines_run(build_table, mask(side), Tiling(128, 64, True)) for side in (64, 256))
    assert large < 16 * 1.5 * small  # 16 times the bands


def test_the_table_grows_with_the_tiles_and_not_the_pairs():
    length = 1 << 20
    assert (
        len(query_tiles(schedule_of(length, (length, documents(0, length))), Tiling(128)).records)
        == 3 * 6 * length // 128
    )
