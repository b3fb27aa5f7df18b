"""Documents, windows and other masks of many blocks, on the vendors' variable-length entries."""

from itertools import accumulate
from unittest import mock

import pytest
import torch

from cp_kernels import Sharding
from cp_kernels.blocks.aten import efficient
from cp_kernels.blocks.contract import Keys, Merged, Scoring
from cp_kernels.blocks.flash import kernel as flash
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.ops import select_ops
from cp_kernels.plan.launches import plan_launches
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.plan.padding import UNMASKED
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.stages import Staging
from tests import masks
from tests.blocks import stand_ins
from tests.blocks.stand_ins import standing_in
from tests.cases import Case, check_case
from tests.marks import extended
from tests.ranks import make_mesh, run_ranks

FLASH = [name for name in stand_ins.NAMES if "flash" in name]
BOUNDARIES = tuple(accumulate([6, 18, 6, 12, 6, 6, 24, 12, 6, 6, 18, 6], initial=0))
BASE = Case(length=BOUNDARIES[-1], heads=2, kv_heads=1, dtype=torch.bfloat16)
DOCUMENTS = BASE.but(cu_seqlens=BOUNDARIES, causal=True)


def count_calls(name, case, mesh=None):
    """Forward and backward."""
    with standing_in(name) as calls:
        check_case(case.but(block=stand_ins.block_name(name)), mesh)
    return tuple(sum(call.backward == backward for call in calls) for backward in (False, True))


def check_one_device():
    ones = BASE.but(length=9, cu_seqlens=(0, 1, 2, 3, 7, 8, 9), causal=True)
    on_both = [DOCUMENTS, DOCUMENTS.but(causal=False), DOCUMENTS.but(window=(7, 0)), BASE.but(window=(7, 0)), ones]
    on_flash = [
        DOCUMENTS.but(causal=False, window=(4, 7), strides="fused", head_dim=12),
        DOCUMENTS.but(key_mask="left_padding"),
        DOCUMENTS.but(key_mask="bool", causal=False),
        BASE.but(window=(30, 50), kv_length=40, length=70),  # taller than wide, with a side longer than the keys
        BASE.but(window=(30, None), kv_length=40, length=70, key_mask="bool"),
        BASE.but(causal=True, kv_length=40),
        BASE.but(
            length=6, kv_length=12, mask=("rectangles", tuple((i, i + 1, 10 - 2 * i, 12 - 2 * i) for i in range(6)))
        ),
    ]
    for name in FLASH:
        # The packages differ from torch's copy only in how they are called.
        for case in on_both + on_flash if name == "torch flash" else [on_both[2], *on_flash[1:4]]:
            assert count_calls(name, case) == (1, 1), (name, case)
    for case in on_both:
        assert count_calls("efficient", case.but(dtype=torch.float32)) == (1, 1), case
    assert count_calls("cudnn", DOCUMENTS) == (12, 12)
    blocks = BASE.but(length=96, mask=masks.random_blocks(96, 96, (8, 8), 0.25))
    assert max(*count_calls("torch flash", blocks), *count_calls("efficient", blocks)) <= 2
    assert count_calls("cudnn", blocks)[0] > 20


def test_one_call_on_one_device():
    run_ranks(1, check_one_device)


def check_ring():
    mesh = make_mesh(3, 1)
    per_document = mock.patch(
        "tests.cases.make_sharding", lambda case, length, mesh: Sharding.zigzag(length, mesh, cu_seqlens=BOUNDARIES)
    )
    for name in ("torch flash", "efficient"):
        for case in (DOCUMENTS.but(layout="balanced"), BASE.but(window=(20, 0))):
            forward, backward = count_calls(name, case.but(schedule="ring"), mesh)
            assert name == "efficient" or (forward <= 3 and backward <= 5), case
        with per_document:  # every document has blocks in every step, with gaps between them
            assert count_calls(name, DOCUMENTS.but(schedule="ring"), mesh)[0] == 3
            assert count_calls(name, DOCUMENTS.but(schedule="staged"), mesh)[0] <= 3
            count_calls(name, DOCUMENTS.but(window=(7, 0), key_mask="bool", sinks=True, schedule="staged"), mesh)


def test_one_call_a_stage_on_a_ring():
    run_ranks(3, check_ring)


NEW_TORCH = {"torch_version": "2.16.0", "cudnn_version": 92801}


def check_cudnn(ring):
    mesh, case = make_mesh(ring, 1), DOCUMENTS.but(block="cudnn", layout="balanced", schedule="ring")
    ones = case.but(length=9, cu_seqlens=(0, 1, 2, 3, 7, 8, 9))
    blocks = case.but(causal=False, cu_seqlens=None, length=96, mask=masks.random_blocks(96, 96, (8, 8), 0.25))
    for each in (case, case.but(causal=False, strides="fused", head_dim=12, value_dim=8), ones, blocks):
        with standing_in("cudnn", **NEW_TORCH) as calls:
            check_case(each, mesh)
        assert all("varlen" in call.function.__name__ for call in calls), each
        assert ring > 1 or 0 < len(calls) <= (4 if each is blocks else 2), each
    with standing_in("cudnn", **NEW_TORCH) as calls:
        check_case(case.but(key_mask="bool"), mesh)
        check_case(case.but(window=(7, 0)), mesh)
    assert not any("varlen" in call.function.__name__ for call in calls)


@pytest.mark.parametrize("ring", [1, *extended(3)])
def test_cudnn_where_torch_enables_its_entry(ring):
    run_ranks(ring, check_cudnn, ring)


def check_cudnn_plans():
    generator, plans = torch.Generator().manual_seed(0), set()
    for length in range(100, 110):
        inner = (torch.randperm(length // 4 - 1, generator=generator)[: 4 + length % 4] + 1).sort().values * 4
        with standing_in("cudnn", **NEW_TORCH) as calls:
            check_case(DOCUMENTS.but(block="cudnn", length=length, cu_seqlens=(0, *inner.tolist(), length)))
        plans |= {call.shapes for call in calls}
    assert len(plans) == 2  # forward and backward


def test_new_documents_need_no_new_plan_of_cudnns():
    run_ranks(1, check_cudnn_plans)


def check_a_triangle_of_rectangles_under_a_softcap():
    steps = ("rectangles", ((0, 1, 0, 1), (1, 2, 0, 2), (2, 3, 0, 3), (3, 4, 0, 4)))
    case = BASE.but(length=4, batch=4, mask=steps, key_mask="bool", softcap=1.5, block="flash")
    with standing_in("flash-attn 2.8.3"):
        check_case(case)
        unguarded = mock.patch.object(flash.FlashKernel, "needs_plain_torch", return_value=False)
        with unguarded, pytest.raises(AssertionError, match="errors over their limits"):
            check_case(case)


def test_a_triangle_of_rectangles_under_a_softcap():
    run_ranks(1, check_a_triangle_of_rectangles_under_a_softcap)


def check_rocm():
    for name in ("torch flash", "efficient"):
        with standing_in(name, rocm=True) as calls:
            check_case(DOCUMENTS.but(block=stand_ins.block_name(name)))
        assert len(calls) == 24


def test_rocm_takes_a_document_at_a_time():
    run_ranks(1, check_rocm)


@pytest.mark.parametrize("kernel", [efficient.KERNEL, flash.KERNELS[-1]], ids=lambda kernel: kernel.name)
def test_aten_accepts_the_calls_on_meta_tensors(kernel):
    query, key = (torch.empty(2, 126, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    layout, scoring, ops = (((0, 126),),), Scoring(0.1), select_ops("torch", torch.device("cpu"))
    (step,) = RingPlan(layout, layout, Visibility(7, 0, BOUNDARIES), 0).schedule(Staging.ring(1)).steps
    (launch,) = plan_launches(step, 126, UNMASKED, kernel.band_rows, kernel.varlen(query, 64, scoring, False), None)
    inputs = BlockInputs.of_launch(query, Keys(key, key), launch, scoring, None)
    out, lse = kernel.forward(inputs, ops)
    assert (out.shape, lse.shape, lse.dtype) == (query.shape, (2, 4, 126), torch.float32)
    if kernel is not efficient.KERNEL:  # torch's meta kernel for that backward does not fit the op's own schema
        gradients = kernel.backward(inputs, Merged(out, out, lse), ops)
        assert [x.shape for x in gradients] == [query.shape, key.shape, key.shape]


@pytest.mark.parametrize(("document", "calls"), [(16, 8), (256, 1)])
@pytest.mark.parametrize("kernel", [efficient.KERNEL, flash.KERNELS[-1]], ids=lambda kernel: kernel.name)
def test_short_documents_do_not_multiply_the_workspace(kernel, document, calls):
    """Backward allocates up to 128 more rows of fp32 for each sequence: 8 GiB for the short ones together."""
    tokens = 2**16
    query, layout = torch.empty(1, tokens, 32, 128, dtype=torch.bfloat16, device="meta"), (((0, tokens),),)
    visibility = Visibility(UNBOUNDED, 0, tuple(range(0, tokens + 1, document)))
    (step,) = RingPlan(layout, layout, visibility, 0).schedule(Staging.ring(1)).steps
    entry = kernel.varlen(query, 128, Scoring(0.1), False)
    launches = plan_launches(step, tokens, UNMASKED, kernel.band_rows, entry, None)
    assert len(launches) == calls and sum(launch.block.queries for launch in launches) == tokens
    assert all(128 * len(launch.sequences.blocks) <= tokens for launch in launches)
