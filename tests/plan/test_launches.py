"""The kernel calls that a step becomes, with padding and with a variable-length entry."""

from itertools import accumulate, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cp_kernels.blocks.aten import efficient
from cp_kernels.plan import balance
from cp_kernels.plan.block import tight
from cp_kernels.plan.launches import FlashWindow, Varlen, plan_launches
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.plan.padding import (
    CHUNKS,
    FEWEST_KEYS,
    HIDDEN,
    MIXED,
    UNMASKED,
    VISIBLE,
    Chunks,
    chunk_size,
    plan_padding,
)
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import shares
from cp_kernels.plan.schedule import Step
from cp_kernels.plan.stages import Staging
from tests.plan.test_plans import choices, positions, problems, seeded

FLASH = Varlen(lambda block, window: True, 65535)
EFFICIENT = Varlen(efficient._takes, 65535, pads=True)
ENTRIES = [None, FLASH, EFFICIENT, FLASH._replace(most_sequences=2, most_rows=20)]
LONG_TAILED = tuple(accumulate((16 * (1 + 400 // (1 + index * 7 % 48)) for index in range(48)), initial=0))


def pairs_of(launch):
    """As a kernel reads the launch: rows of the rank's queries and of the step's keys."""
    rows, columns = iter(positions(launch.queries)), iter(positions(launch.keys))
    blocks, window = (launch.sequences.blocks, launch.sequences.window) if launch.sequences else ([launch.block], None)
    for block in blocks:
        queries, keys = [next(rows) for _ in range(block.queries)], [next(columns) for _ in range(block.keys)]
        corner = block.keys - block.queries
        lower, upper = (corner - window.left, corner + window.right) if window else (block.lower, block.upper)
        yield from (
            (q, k) for (i, q), (j, k) in product(enumerate(queries), enumerate(keys)) if lower <= j - i <= upper
        )
    assert next(rows, None) is next(columns, None) is None


@seeded
@given(
    problems(),
    choices,
    st.booleans(),
    st.tuples(st.sampled_from(ENTRIES), st.sampled_from(ENTRIES)),
    st.just(UNMASKED)
    | st.lists(st.integers(1, 3), min_size=7, max_size=7).map(lambda states: Chunks(7, bytes(states))),
)
def test_each_pair_is_computed_once_and_masked_only_in_a_mixed_chunk(problem, choice, backward, entries, chunks):
    queries, keys, mask, visible = problem
    states = np.array([chunks.states[key // chunks.size] for key in range(visible.shape[1])], dtype=int)
    covered = np.zeros(visible.shape, dtype=int)
    for rank, own in enumerate(queries):
        schedule = RingPlan(queries, keys, mask, rank).schedule(choice.staging(len(keys), 1), backward)
        for step in schedule.steps:
            rows, columns = positions(own), positions(step.positions)
            for launch in plan_launches(step, schedule.queries, chunks, 4, *entries):
                for query, key in pairs_of(launch):
                    covered[rows[query], columns[key]] += 1
                    assert launch.masked == (states[columns[key]] == MIXED)
                if launch.sequences:
                    entry, blocks = entries[launch.masked], launch.sequences.blocks
                    assert all(entry.takes(block, launch.sequences.window) for block in blocks)
                    assert len(blocks) <= entry.most_sequences and min(launch.sequences.window) >= 0
                    assert launch.block.queries + launch.block.keys <= entry.most_rows
    assert (covered == (visible & (states != HIDDEN))).all()


def most_launches(layout, mask, entry, backward):
    return max(
        len(plan_launches(step, schedule.queries, UNMASKED, UNBOUNDED, entry, entry))
        for rank, widths in product(range(8), [(1,) * 7, (3, 4)])
        for schedule in [
            RingPlan(layout, layout, mask, rank).schedule(Staging.ring(8)._replace(widths=widths), backward)
        ]
        for step in schedule.steps
    )


@pytest.mark.parametrize("kind", ["contiguous", "balanced", "zigzag"])
def test_documents_take_one_call_a_stage(kind):
    mask, length = Visibility(right=0, documents=LONG_TAILED), LONG_TAILED[-1]
    layout = {
        "contiguous": balance.in_rank_order(shares(length, 8)),
        "balanced": balance.balanced(length, 8, 1, mask),
        "zigzag": balance.zigzag(LONG_TAILED, 8),
    }[kind]
    assert most_launches(layout, mask, None, False) > 9
    assert most_launches(layout, mask, FLASH, False) == 1
    assert most_launches(layout, mask, FLASH, True) <= 2  # backward halves a rank's own keys, inside some document
    assert most_launches(layout, mask, EFFICIENT, True) <= 3  # which pads, and so takes long ones apart from short


@pytest.mark.parametrize("mask", [Visibility(1023, 0), Visibility(500, 500), Visibility(6000, 0)], ids=str)
def test_a_window_takes_one_call_for_each_peer(mask):
    layout = balance.in_rank_order(shares(32768, 8))
    for rank, backward in product(range(8), (False, True)):
        schedule = RingPlan(layout, layout, mask, rank).schedule(Staging.ring(8), backward)
        for step in schedule.steps:
            assert len(plan_launches(step, 4096, UNMASKED, UNBOUNDED, FLASH, FLASH)) == bool(step.blocks)


def test_two_large_rectangles_are_not_copied_to_share_a_call():
    layout = balance.zigzag((0, 65536), 8)
    schedule = RingPlan(layout, layout, Visibility(right=0), 2).schedule(Staging.ring(8)._replace(widths=(3, 4)))
    launches = [
        each for step in schedule.steps for each in plan_launches(step, 8192, UNMASKED, UNBOUNDED, FLASH, FLASH)
    ]
    assert len(launches) == 4 and all(len(each.queries) == len(each.keys) == 1 for each in launches)
    assert all(each.sequences is None and FlashWindow.of(each.block).left == UNBOUNDED for each in launches)


def test_one_long_document_does_not_multiply_a_workspace_that_follows_the_keys():
    blocks = [tight(32 * n, 32 * n + 32, 32 * n, 32 * n + (32 if n < 31 else 3000), -9999, 9999) for n in range(32)]
    step = Step(tuple(blocks), ((0, blocks[-1].k_stop),))
    for pads_keys, expected in ((False, [32]), (True, [1, 31])):
        launches = plan_launches(step, 1024, UNMASKED, UNBOUNDED, EFFICIENT._replace(pads_keys=pads_keys), None)
        assert [len(each.sequences.blocks) if each.sequences else 1 for each in launches] == expected


def test_a_chunk_holds_under_a_tenth_of_a_causal_calls_pairs():
    for keys in [*range(FEWEST_KEYS, 20_000), 2**20 + 1]:
        size = chunk_size(keys)
        assert size * CHUNKS >= keys and size * keys < 0.1 * keys**2 / 2
        assert size % 128 == 0 or keys < 8192


def test_rows_part_only_where_that_masks_less():
    def rows(*valid_chunks):
        return b"".join(bytes([VISIBLE] * n + [MIXED] + [HIDDEN] * (CHUNKS - 1 - n)) for n in valid_chunks)

    assert len(plan_padding(rows(20, 20, 20), 4096)) == 1
    assert len(plan_padding(rows(20, 21, 3), 4096)) == 3
    assert len(plan_padding(rows(*[20, 23] * 16), 512)) == 1  # many short rows
    assert len(plan_padding(rows(20, 23), 4096, rows_may_part=False)) == 1
    assert plan_padding(rows(1, 30), 4096, rows_may_part=False) is None
    assert plan_padding(bytes([MIXED] * CHUNKS), 4096) is None
