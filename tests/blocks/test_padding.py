"""Padding costs only the keys that it can hide: counted in the stand-ins' calls, and exact for every row."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import cp_kernels
from cp_kernels.blocks import registry
from cp_kernels.runtime import attention_op, call, padding
from tests import cases
from tests.blocks import stand_ins, suite
from tests.blocks.stand_ins import standing_in
from tests.cases import Case, check_case
from tests.ranks import make_mesh, run_ranks

LM = Case(length=512, heads=2, kv_heads=1, head_dim=8, dtype=torch.bfloat16, causal=True, layout="balanced")
LM = LM.but(key_mask="given", block="cudnn")


def valid_between(length, *rows):
    at = torch.arange(length)
    return torch.stack([(start <= at) & (at < stop) for start, stop in rows])


@contextmanager
def with_mask(mask):
    with mock.patch.object(cases, "_key_mask", return_value=mask):
        yield


def masked_pairs(calls):
    """Over all ranks, in the pass that has more."""
    pairs = torch.tensor([sum(c.pairs for c in calls if c.masked and c.backward == back) for back in (False, True)])
    dist.all_reduce(pairs)
    return int(pairs.max())


def check_share(case, mask, mesh):
    with standing_in("cudnn") as calls, with_mask(mask):
        check_case(case, mesh)
    pairs = case.batch * case.heads * case.length * ((case.length + 1) / 2 if case.causal else case.length)
    assert 0 < masked_pairs(calls) <= 0.12 * pairs, (case, mesh)


def check_direct_calls(checks):
    os.environ["CP_KERNELS_CHECK"] = checks
    right, left = valid_between(512, (0, 401), (0, 3)), valid_between(512, (3, 512), (300, 512))
    text = valid_between(592, (0, 5), (0, 13)) | valid_between(592, (16, 592))
    for mesh in (make_mesh(2, 1), make_mesh(1, 2)):
        check_share(LM, right, mesh)
        check_share(LM.but(layout="asked"), left, mesh)
        check_share(LM.but(length=592, causal=False, layout="cat"), text, mesh)


@pytest.mark.parametrize("checks", ["1", "0"])
def test_a_mask_on_the_host_is_read_in_the_call(checks):
    run_ranks(2, check_direct_calls, checks)


def check_a_mode_on_one_rank():
    """Its backward goes through the op and plans again, while its peer's keeps the forward's plan."""
    mesh, counting = make_mesh(2, 1), FlopCounterMode(display=False) if dist.get_rank() == 0 else nullcontext()
    with with_mask(valid_between(512, (0, 401), (0, 3))), counting:
        check_case(LM.but(block="native", dtype=torch.float32), mesh)


def test_a_rank_that_plans_its_backward_alone_waits_for_nobody():
    run_ranks(2, check_a_mode_on_one_rank)


def check_every_kernel():
    mesh, holes = make_mesh(3, 1), valid_between(512, (0, 90), (0, 0)) | valid_between(512, (200, 470), (0, 0))
    additive = torch.zeros(2, 2, 512).masked_fill(~holes[:, None], torch.finfo(torch.float32).min)
    additive[0, 1, 300] = -2.0
    for name in ("cudnn", "efficient", "torch flash"):
        case = LM.but(block=stand_ins.block_name(name))
        with standing_in(name), with_mask(holes):
            check_case(case.but(schedule="staged", sinks=True, layout="shuffled"), mesh)
            check_case(case.but(window=(70, 0), cu_seqlens=(0, 40, 41, 333, 512)), mesh)
    with with_mask(additive):
        check_case(LM.but(block="native", dtype=torch.float32, causal=False), mesh)


def test_holes_windows_documents_and_a_row_of_only_padding():
    run_ranks(3, check_every_kernel)


def check_faults():
    """Chunks of 64 keys make the very shapes that cuDNN gets wrong."""
    case, mask = LM.but(length=64, kv_length=2048, causal=False), valid_between(2048, (0, 200), (0, 2000))
    for version in (91002, 92000):
        with standing_in("cudnn", cudnn_version=version) as calls, with_mask(mask), suite.low_logits():
            check_case(case)
        assert {call.shapes[1][0][2] for call in calls if not call.backward} == {64, 192, 1984}


def test_the_cuts_stay_behind_the_guards():
    run_ranks(1, check_faults)


def check_plans():
    x = torch.randn(1, 256, 1, 8, dtype=torch.bfloat16)

    def shapes(lengths):
        with standing_in("cudnn") as calls:
            for valid in lengths:
                cp_kernels.attention(x, x, x, causal=True, key_mask=valid_between(256, (0, valid)), block="cudnn")
        return {call.shapes for call in calls}

    assert len(shapes(range(81, 88))) == 4  # before the chunk and in it, each a triangle and a rectangle
    known = shapes([*range(1, 256, 8), *range(0, 257, 8)])
    assert len(known) <= 3 * 32 and shapes(range(2, 256, 5)) <= known


def test_any_padding_takes_a_bounded_set_of_shapes():
    run_ranks(1, check_plans)


def spec_off_the_cpu(mask, **options):
    x = torch.empty(*mask.shape, 1, 8, device="meta")
    with mock.patch.object(attention_op, "run", return_value=(None, None)) as run:
        cp_kernels.attention(x, x, x, key_mask=mask, ops="torch", **options)
    return run.call_args.args[0]


def has_few_masked_keys(mask, **options):
    with mock.patch.object(registry, "choose", wraps=registry.choose) as choose:
        call.prepare(spec_off_the_cpu(mask, **options), 0)
    return choose.call_args.args[1].few_masked_keys


@mock.patch.object(padding, "_lengths", set())
def test_auto_is_told_when_few_keys_are_masked():
    mask = valid_between(2048, (0, 2001), (9, 2048))
    assert has_few_masked_keys(mask)
    assert not has_few_masked_keys(mask.to("meta"))  # which it would have to wait for
    assert not has_few_masked_keys(valid_between(2048, (0, 1300), (0, 2048)))
    assert not has_few_masked_keys(mask, bias=torch.zeros(2048, 2048, device="meta"))


@mock.patch.object(padding, "_lengths", set())
def test_lengths_that_keep_changing_do_not_go_to_cudnn():
    masks = [valid_between(2048 + more, (0, 2001)) for more in [*range(10), 0, 9]]
    assert list(map(has_few_masked_keys, masks)) == [True] * 8 + [False, False, True, False]


@pytest.mark.parametrize(
    ("block", "keys", "rows"),
    [("auto", 1024, 0), ("auto", 4096, 1), ("auto", 8192, 2), ("cudnn", 1024, 2), ("triton", 8192, 0)],
)
def test_off_the_cpu_auto_cuts_only_large_calls(block, keys, rows):
    mask = valid_between(keys, (0, keys - 3), (0, keys * 7 // 8 - 3))
    assert len(padding.padding_of(spec_off_the_cpu(mask, block=block)) or ()) == rows


def test_a_mask_on_the_host_goes_with_queries_elsewhere():
    x = torch.empty(2, 512, 1, 8, device="meta")
    inputs = cp_kernels.api.validation.read_inputs(x, x, x, None, valid_between(512, (0, 401), (9, 512)), None)
    assert inputs.key_mask.is_cpu and call._for_kernels(inputs).key_mask.is_meta
    with pytest.raises(ValueError, match="key_mask is on meta"):
        cp_kernels.attention(*[torch.empty(x.shape)] * 3, key_mask=x[:, :, 0, 0])
