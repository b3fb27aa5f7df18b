"""Properties of the planner, on drawn layouts and masks."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cp_kernels.blocks import chunked
from cp_kernels.blocks.contract import Scoring
from cp_kernels.diagnostics.reference import visible_pairs
from cp_kernels.ops import select_ops
from cp_kernels.parallel.ring import Ring
from cp_kernels.parallel.runner import Inputs, Kernels
from cp_kernels.parallel.transport import Transfer
from cp_kernels.plan import balance
from cp_kernels.plan.cut import cut
from cp_kernels.plan.heads import assign_heads, first_uses, last_uses, regular_parts
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import coalesce, count, ring_layout, select, shares
from cp_kernels.plan.stages import Staging, growing_widths
from cp_kernels.plan.work import QueryWork
from tests import masks
from tests.choices import Choice
from tests.nccl_rules import Batch, replay

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def positions(runs):
    return [position for start, stop in runs for position in range(start, stop)]


@st.composite
def boundaries(draw, length):
    return (0, *sorted(draw(st.lists(st.integers(0, length), max_size=10))), length)


@st.composite
def layouts(draw, length, world):
    if draw(st.integers(0, 4)) == 0:  # a stripe
        width = draw(st.integers(1, 3))
        starts = (range(rank * width, length, world * width) for rank in range(world))
        return tuple(coalesce((start, min(start + width, length)) for start in own) for own in starts)
    cuts = draw(boundaries(length))
    runs = draw(st.permutations([cuts[i : i + 2] for i in range(len(cuts) - 1)]))
    owners = [draw(st.integers(0, world - 1)) for _ in runs]
    return tuple(coalesce(run for run, owner in zip(runs, owners, strict=True) if owner == r) for r in range(world))


@st.composite
def problems(draw):
    world, length = draw(st.integers(1, 8)), draw(st.integers(0, 48))
    documents = draw(st.none() | boundaries(length))
    keys = length if documents else draw(st.integers(0, 48))
    window = draw(st.tuples(st.none() | st.integers(0, 20), st.sampled_from([None, 0]) | st.integers(0, 20)))
    mask = Visibility(*(UNBOUNDED if side is None else side for side in window), documents)
    visible = visible_pairs(length, keys, window=window, cu_seqlens=documents).numpy()
    if description := draw(st.none() | masks.descriptions(length, keys)):
        if draw(st.booleans()):
            mask, visible = Visibility(), np.ones_like(visible)
        mask = mask.intersected(masks.build(description)._expression())
        visible &= masks.matrix(description, length, keys).numpy()
    return draw(layouts(length, world)), draw(layouts(keys, world)), mask, visible


choices = st.builds(Choice, st.just(1) | st.integers(1, 7), *[st.integers(1, 3)] * 4)


@settings(seeded, max_examples=500)
@given(problems(), st.integers(1, 5), st.booleans(), choices)
def test_each_visible_pair_is_covered_once_and_no_hidden_one(problem, band_rows, backward, choice):
    queries, keys, mask, visible = problem
    assert mask.regions(*visible.shape).pairs == visible.sum()
    covered = np.zeros(visible.shape, dtype=int)
    for rank in range(len(queries)):
        rows = positions(queries[rank])
        for step in RingPlan(queries, keys, mask, rank).schedule(choice.staging(len(keys), 1), backward).steps:
            routes = step.sources if step.width else [(rank, [step.own_rows])]
            assert positions(step.positions) == [
                at for peer, some in routes for at in positions(select(keys[peer], some))
            ]
            columns, used = positions(step.positions), set()
            for block in (part for whole in step.blocks for part in cut(whole, band_rows)):
                is_band = block.queries <= band_rows and block.queries <= block.keys <= 3 * band_rows
                assert block.is_full or block.is_causal or (is_band and mask.reach[0] < UNBOUNDED)
                pairs = [
                    (rows[q], columns[k])
                    for q in range(block.q_start, block.q_stop)
                    for k in range(block.k_start, block.k_stop)
                    if block.lower <= k - q <= block.upper
                ]
                assert len(pairs) == block.pairs > 0
                for pair in pairs:
                    covered[pair] += 1
                used |= {key for _, key in pairs}
            assert not step.width or used == set(columns), "keys were sent that no query sees"
    assert (covered == visible).all()


@settings(seeded, max_examples=80)
@given(problems(), choices, st.sampled_from([1, 2, 6]))
def test_every_send_has_its_receive_under_nccls_rules(problem, choice, batch):
    queries, keys, mask, _ = problem
    queues = [[] for _ in queries]
    for rank, queue in enumerate(queues):

        def exchange(*sides, queue=queue):
            queue.append(Batch(*([(peer, x.nbytes) for peer, x in side] for side in sides)))
            return Transfer((), (), ())

        # The real loop, with no transport. K, V and the mask differ in size, so that a swap shows.
        query, key, value = (
            torch.zeros(batch, count(x[rank]), 3, dim) for x, dim in ((queries, 1), (keys, 1), (keys, 53))
        )
        inputs = Inputs(query, key, value, key_mask=torch.ones(batch, 1, key.shape[1], dtype=torch.bool))
        kernels = Kernels(chunked.KERNEL, select_ops("torch", key.device), Scoring(1), query.dtype)
        transport, plan = SimpleNamespace(rank=rank, exchange=exchange), RingPlan(queries, keys, mask, rank)
        ring = Ring(plan, transport, kernels, lambda *_: choice.staging(len(keys), 3))
        results = ring.forward(inputs)
        ring.backward(inputs, results, results.out)
    replay(queues)


def test_the_zigzag_takes_one_launch_a_step():
    causal = Visibility(right=0)
    layout = balance.balanced(4096, 4, 1, causal)
    assert layout[1] == ((512, 1024), (3072, 3584))
    for rank in range(4):
        local, *remote = (
            [*cut(block, 1)]
            for step in RingPlan(layout, layout, causal, rank).schedule(Staging.ring(4)).steps
            for block in step.blocks
        )
        assert [block.is_causal for block in local] == [True]
        assert [[block.is_full for block in blocks] for blocks in remote] == [[True]] * 3


def test_no_mask_takes_one_launch_whatever_the_order():
    layout = (((0, 2), (7, 9), (2, 4), (9, 12)), ((4, 7), (12, 15)))
    assert [len(step.blocks) for step in RingPlan(layout, layout, Visibility(), 0).schedule(Staging.ring(2)).steps] == [
        1,
        1,
    ]


@pytest.mark.parametrize("ring", [8, 13, 64])
@pytest.mark.parametrize("ulysses", [1, 2])
def test_a_wide_step_of_the_zigzag_is_at_most_two_rectangles(ring, ulysses):
    causal = Visibility(right=0)
    layout = ring_layout(balance.balanced(512 * ring, ring, ulysses, causal), ulysses)
    for rank in range(ring):
        _, *remote = RingPlan(layout, layout, causal, rank).schedule(Staging(growing_widths(ring - 1, 3, False))).steps
        assert all(block.is_full for step in remote for block in step.blocks)
        assert sum(len(step.blocks) for step in remote) <= len(remote) + 1


@st.composite
def square_masks(draw, longest):
    length = draw(st.integers(0, longest))
    description = draw(masks.descriptions(length, length))
    return Visibility().intersected(masks.build(description)._expression()), masks.matrix(description, length, length)


@seeded
@given(square_masks(300), st.integers(1, 6), st.integers(1, 3))
def test_balanced_assigns_every_position_once_in_even_shares(drawn, ring, ulysses):
    mask, length = drawn[0], len(drawn[1])
    layout = balance.balanced(length, ring, ulysses, mask)
    assert sorted(position for runs in layout for position in positions(runs)) == list(range(length))
    assert [count(runs) for runs in layout] == shares(length, ring * ulysses)
    assert sum(map(len, layout)) <= balance.most_balanced_runs(ring, ulysses)


@seeded
@given(square_masks(60), st.data())
def test_work_counts_visible_pairs(drawn, data):
    mask, visible = drawn
    runs = data.draw(layouts(len(visible), 2))[0]
    assert QueryWork(mask.regions(*visible.shape)).of(runs) == visible[positions(runs)].sum()


def imbalance(length, documents, ring=8, ulysses=1):
    """Counted from positions, not by the planner's cost model."""
    seen = np.arange(length) - np.repeat(documents[:-1], np.diff(documents)) + 1
    layout = ring_layout(balance.balanced(length, ring, ulysses, Visibility(UNBOUNDED, 0, documents)), ulysses)
    work = [sum(seen[start:stop].sum() for start, stop in runs) for runs in layout]
    return max(work) / np.mean(work)


@pytest.mark.parametrize("length", [65536, 65537, 64000])
def test_causal_work_is_even(length):
    assert imbalance(length, (0, length)) <= 1.02
    assert imbalance(length, (0, length), ring=4, ulysses=2) <= 1.02


@pytest.mark.parametrize("seed", range(40))
def test_packed_work_is_even(seed):
    lengths = np.random.default_rng(seed).lognormal(5.5 + seed % 4, 1.5, size=5000).astype(int) + 1
    ends = lengths.cumsum()
    assert imbalance(65536, (0, *ends[ends < 65536].tolist(), 65536)) <= 1.10


@seeded
@given(st.integers(1, 12), st.integers(1, 8), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_heads_are_assigned_once_with_the_kv_heads_that_they_use(kv_heads, per_kv, ranks, groups, split_kv):
    pairs, sent, returned = [], Counter(), Counter()
    assignment = assign_heads(kv_heads * per_kv, kv_heads, ranks, groups, split_kv)
    assert len(assignment) <= groups
    for group, first, last in zip(assignment, first_uses(assignment), last_uses(assignment), strict=True):
        for rank, own in enumerate(group):
            sent.update((rank, head) for head in range(*first[rank].kv))
            assert all(sent[rank, head] and not returned[rank, head] for head in range(*own.kv))
            returned.update((rank, head) for head in range(*last[rank].kv))
            for part in regular_parts(own, per_kv):
                ratio, remainder = divmod(count([part.query]), count([part.kv]))
                assert remainder == 0
                first_query, first_kv = own.query[0] + part.query[0], own.kv[0] + part.kv[0]
                pairs += [(first_query + i, first_kv + i // ratio) for i in range(count([part.query]))]
    assert sorted(pairs) == [(head, head // per_kv) for head in range(kv_heads * per_kv)]
    assert set(sent.values()) == {1} and returned == sent
