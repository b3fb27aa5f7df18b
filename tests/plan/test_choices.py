"""What the cost model chooses."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.suites.scale import beside_published
from cp_kernels.plan import hardware
from cp_kernels.plan.balance import in_rank_order
from cp_kernels.plan.choice import Candidate, Workload, choose_assignment, choose_degrees, choose_staging, prefers_ring
from cp_kernels.plan.cost import CostModel, Sizes
from cp_kernels.plan.hardware import CPU, H100
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import count
from cp_kernels.plan.stages import Staging, growing_widths

FLUX, LLAMA, WIDE = (Sizes(1, heads, kv_heads, 128, 128, 2) for heads, kv_heads in ((24, 24), (32, 8), (32, 32)))
FULL, CAUSAL = Visibility(), Visibility(right=0)


def workload(ring, tokens, mask=FULL):
    layout = in_rank_order([tokens] * ring)
    return Workload.of(layout, layout, mask)


@given(st.integers(1, 600), st.integers(1, 20), st.booleans())
@settings(derandomize=True, database=None, deadline=None)
def test_each_step_arrives_while_those_before_it_compute(peers, growth, backward):
    widths = growing_widths(peers, growth, backward)
    assert sum(widths) == peers and min(widths) >= 1
    for order in (widths, widths[::-1]) if backward else (widths,):
        assert all(sum(order[: i + 1]) <= 4 / 3 * growth * (1 + sum(order[:i])) for i in range(len(order) - backward))


@pytest.mark.parametrize("device", [CPU, H100])
@pytest.mark.parametrize("backward", [False, True])
def test_a_schedule_that_is_named_is_obeyed(device, backward):
    ring, staged = (choose_staging(name, workload(8, 64), WIDE, device, backward) for name in ("ring", "staged"))
    assert ring == Staging((1,) * 7, depth=1, head_groups=1)
    assert staged == Staging((3, 4), depth=2, head_groups=1)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("sizes", [WIDE, LLAMA])
@pytest.mark.parametrize("mask", [FULL, CAUSAL], ids=["full", "causal"])
def test_auto_stages_on_a_gpu(mask, sizes, backward):
    staging = choose_staging("auto", workload(8, 8192, mask), sizes, H100, backward)
    assert len(staging.widths) <= 2 and staging.head_groups == 1


@pytest.mark.parametrize("backward", [False, True])
def test_auto_lets_no_rank_wait_for_another_on_documents(backward):
    documents = Visibility(right=0, documents=(0, 300, 9000, 11000, 40000, 41000, 65536))
    staging = choose_staging("auto", workload(8, 8192, documents), LLAMA, H100, backward)
    assert staging.depth == len(staging.widths)


@given(
    st.integers(2, 64),
    st.integers(0, 1 << 17),
    st.sampled_from([FLUX, LLAMA, Sizes(4, 8, 1, 64, 64, 4)]),
    st.sampled_from([FULL, CAUSAL, Visibility(left=1000, right=0)]),
    st.sampled_from([CPU, H100, H100._replace(ring_rate=hardware.NETWORK_RATE)]),
    st.booleans(),
)
@settings(derandomize=True, database=None, deadline=None)
def test_auto_keeps_to_its_budget_even_if_every_key_travels(ring, tokens, sizes, mask, device, backward):
    layout, model = in_rank_order([tokens] * ring), CostModel(device, backward)
    plan = RingPlan(layout, layout, FULL, 0)
    staging = choose_staging("auto", workload(ring, tokens, mask), sizes, device, backward)
    peers_in_flight = max(staging.widths) * staging.depth / staging.key_parts
    assert peers_in_flight == 1 or model.ring_bytes(plan.schedule(staging, backward), staging, sizes) <= device.budget


def test_auto_cuts_by_heads_to_fit_its_budget():
    roomy, tight = (
        choose_staging("auto", workload(8, 8192, CAUSAL), WIDE, H100._replace(budget=budget), True)
        for budget in (5 << 30, 1 << 30)
    )
    assert roomy.head_groups == 1 < tight.head_groups


@pytest.mark.parametrize("backward", [False, True])
def test_on_a_cpu_only_a_large_call_starts_on_part_of_a_message(backward):
    small, large = (
        choose_staging("auto", workload(2, n), Sizes(1, 8, 8, 128, 128, 4), CPU, backward) for n in (8, 1024)
    )
    assert small == Staging.ring(2) and large.head_groups * large.key_parts > 1


def waves(heads, tokens):
    return math.ceil(heads * math.ceil(tokens / 128) / 132)


@pytest.mark.parametrize("side", [512, 768, 1024, 1328, 1536, 2048])
def test_flux_on_8_ranks_takes_no_more_waves_than_one_call(side):
    tokens = (side // 16) ** 2 + 512
    assignment = choose_assignment("auto", workload(1, tokens), FLUX, H100, 8)
    assert sum(waves(count([group[0].query]), tokens) for group in assignment) == waves(3, tokens)


@pytest.mark.parametrize("tokens", [16384, 65536, 131072, 1 << 20])
def test_llama_on_8_ranks_overlaps(tokens):
    assignment = choose_assignment("auto", workload(1, tokens, CAUSAL), LLAMA, H100, 8)
    assert len(assignment) > 1 and all(count([own.query]) for group in assignment for own in group)


def test_around_a_ring_no_kv_head_is_in_two_groups():
    assert len(choose_assignment("auto", workload(2, 65536, CAUSAL), LLAMA, H100, 8)) == 1


@pytest.mark.parametrize(
    ("world", "heads", "kv_heads", "per_node", "degrees"),
    [
        (8, 24, 24, 8, (1, 8)),
        (16, 32, 8, 8, (2, 8)),
        (8, 32, 2, 8, (4, 2)),
        (2, 3, 3, 2, (2, 1)),
        (8, 12, 12, 8, (2, 4)),
    ],
)
def test_choice_of_degrees(world, heads, kv_heads, per_node, degrees):
    assert choose_degrees(world, heads, kv_heads, per_node) == degrees


def test_predictions_are_near_the_published_speeds():
    ratios = [row.values["predicted / published"] for row in beside_published().rows]
    assert len(ratios) == 6 and all(0.9 <= ratio <= 1.03 for ratio in ratios)


@pytest.mark.parametrize(
    ("world", "heads", "document", "device", "on_a_ring"),
    [
        (4, (8, 8), 150, CPU, True),
        (4, (8, 8), 65536, CPU, False),  # Ulysses sends less
        (4, (32, 8), 65536, CPU, True),
        (4, (32, 8), 65536, H100, False),  # the ring sends less, but NVLink hides both, and its backward is slower
        (8, (32, 8), 1024, H100, True),
        (8, (32, 8), 65536, H100, False),
    ],
)
def test_the_mesh_follows_the_mask(world, heads, document, device, on_a_ring):
    mask = Visibility(right=0, documents=(*range(0, 65536, document), 65536))
    meshes = Candidate(1, world, device), Candidate(world, 1, device)
    assert prefers_ring(*meshes, 65536, mask, *heads, training=True) == on_a_ring
