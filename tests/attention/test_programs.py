"""Warm calls: they are exact, cheap, and notice all that has changed since the call that prepared them."""

import gc
import itertools
import os
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

import cp_kernels
from bench.calls import python_calls
from cp_kernels import Sharding
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.runtime import call
from cp_kernels.runtime.options import Options
from tests import cases
from tests.attention.test_drift import failing_at
from tests.cases import Case, check_case, run_case
from tests.choices import IN_GROUPS, Choice
from tests.marks import extended, slow
from tests.ranks import make_mesh, run_ranks


def after_other_values(query, key, value, **options):
    """Prepare the call on other values, so that the one that is checked is a replay, forward and backward."""
    others = [torch.randn_like(x).requires_grad_(x.requires_grad) for x in (query, key, value)]
    changed = {name: x.detach().flip(0) for name in ("key_mask", "bias") if (x := options.get(name)) is not None}
    if options.get("sinks") is not None:
        changed["sinks"] = (options["sinks"].detach() + 1).requires_grad_(options["sinks"].requires_grad)
    result = cp_kernels.attention(*others, **options | changed)
    if (out := result[0] if isinstance(result, tuple) else result).requires_grad:
        out.backward(torch.randn_like(out))
    return cp_kernels.attention(query, key, value, **options)


def check_replays(ring, ulysses, choice, drawn):
    mesh = make_mesh(ring, ulysses)
    with choice.forced():
        for case in drawn:
            check_case(case, mesh, after_other_values)


SOME = [cases.EVERYTHING.but(key_mask=None), Case(causal=True, layout="balanced", dtype=torch.bfloat16)]


@pytest.mark.parametrize(
    ("ring", "ulysses", "choice", "drawn"),
    [
        (2, 1, Choice(), SOME),
        (1, 2, IN_GROUPS, SOME),
        *extended((2, 2, IN_GROUPS, SOME)),
        *slow((2, 2, IN_GROUPS, cases.ALL)),
    ],
)
def test_a_replay_is_exact(ring, ulysses, choice, drawn):
    run_ranks(ring * ulysses, check_replays, ring, ulysses, choice, drawn)


def test_tritons_passes_are_replayed():
    check_case(Case(causal=True, block="triton", batch=1, heads=1), None, after_other_values)


def count_calls():
    counts = []
    for degrees in ((1, 2), (2, 1)):
        x = torch.randn(1, 16, 4, 16)
        attend = partial(cp_kernels.attention, x, x, x, sharding=Sharding.contiguous(32, make_mesh(*degrees)))
        attend()
        counts.append(python_calls(attend).total())
    return counts


def test_a_warm_forward_enters_few_functions():
    for ulysses, ring in run_ranks(2, count_calls, nccl_rules=False):
        assert ulysses <= 120 and ring <= 160


def test_each_change_prepares_the_call_again():
    x, boundaries = torch.randn(1, 8, 2, 8), torch.tensor([0, 3, 8])

    def prepares():
        with mock.patch.object(call, "prepare", wraps=call.prepare) as prepare:
            cp_kernels.attention(x, x, x, cu_seqlens=boundaries)
        return prepare.called

    assert prepares() and not prepares()
    for change in (
        partial(mock.patch.dict, os.environ, CP_KERNELS_OPS="torch"),
        partial(sdpa_kernel, SDPBackend.MATH),
        partial(torch.autocast, "cpu"),
    ):
        with change():
            assert prepares() and not prepares()
    assert not prepares()
    boundaries[1] = 5
    assert prepares()
    x.requires_grad_()
    assert prepares()
    with torch.autocast("cpu"):
        assert [cp_kernels.attention(x, x, x).dtype for _ in range(2)] == [torch.bfloat16] * 2


def test_every_option_is_in_the_key():
    x = torch.randn(1, 8, 2, 8)
    changes = {"scale": 0.1, "softcap": 2.0, "dropout": 0.5, "dropout_seed": 1, "return_lse": True}
    changes |= {"block": "native", "ops": "torch", "schedule": "ring"}
    assert changes.keys() == set(Options._fields)
    cp_kernels.attention(x, x, x)
    for name, value in changes.items():
        with mock.patch.object(call, "prepare", wraps=call.prepare) as prepare:
            cp_kernels.attention(x, x, x, **{name: value})
        assert getattr(prepare.call_args.args[0].options, name) == value


def test_blocks_that_are_chosen_on_the_device_are_never_kept():
    x, matrix = torch.randn(1, 32, 2, 16), torch.eye(2, dtype=torch.bool).repeat(1, 2, 1, 1)
    mask = cp_kernels.Mask.blocks(matrix, 16)
    with mock.patch.object(call, "prepare", wraps=call.prepare) as prepare:
        outs = [cp_kernels.attention(x, x, x, mask=each) for each in (mask, cp_kernels.Mask.blocks(~matrix, 16), mask)]
    assert prepare.call_count == 3 and torch.equal(outs[0], outs[2]) and not torch.allclose(outs[0], outs[1])


def check_a_warm_rank_beside_a_cold_one():
    sharding, x = Sharding.contiguous(8, make_mesh(2)), torch.ones(1, 4, 2, 8)
    attend = partial(cp_kernels.attention, x, x, x, sharding=sharding)
    attend()
    for changes, message in (({"causal": True}, "disagree on causal"), ({"scale": [1]}, "scale is")):
        with pytest.raises(ValueError, match=message):
            attend(**changes if dist.get_rank() else {})
    if dist.get_rank():
        cp_kernels.runtime.programs.forget()
    assert torch.equal(attend(), x)


def check_a_failure_in_a_replay():
    case = Case(length=32, heads=8)
    for degrees, name in itertools.product(((2, 1), (1, 2)), ("run_forward", "run_backward")):
        mesh = make_mesh(*degrees)
        with Choice(ring_groups=2, ulysses_groups=2).forced():
            for _ in range(2):  # in the pass that would be recorded, and in a replay
                with failing_at(cpu_flash.KERNEL, name, dist.get_rank()), pytest.raises(torch.OutOfMemoryError):
                    run_case(case, mesh)
                check_case(case, mesh)


def check_a_program_keeps_no_group():
    group, x = dist.new_group(), torch.ones(1, 4, 2, 8)
    cp_kernels.attention(x, x, x, sharding=Sharding.contiguous(8, group))
    dist.barrier()
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    gc.collect()
    assert group() is None


@pytest.mark.parametrize(
    "check", [check_a_warm_rank_beside_a_cold_one, check_a_failure_in_a_replay, check_a_program_keeps_no_group]
)
def test_on_two_ranks(check):
    run_ranks(2, check, timeout=60)
