"""The variants compute what the default does: in the interpreter, or on the GPU if there is one."""

from unittest import mock

import pytest
import torch

from bench.problem import BACKWARD, FORWARD, Shape
from bench.problem import Problem as BenchProblem
from bench.variants import triton_variants
from cp_kernels.blocks.contract import Merged
from cp_kernels.blocks.triton import passes
from cp_kernels.blocks.triton.configs import Variant
from cp_kernels.blocks.triton.kernel import KERNEL, VARIANTS
from cp_kernels.ops import select_ops
from cp_kernels.plan.grid import Split
from tests.triton_attention.problems import DESCRIPTORS, DEVICE, RING, SMALL, Problem, band, fenced_memory, schedule_of

SPLIT = Variant(split_key_gradients=True)


def test_each_kernel_has_its_own_name_and_hands_its_variant_to_both_passes():
    assert VARIANTS[0] is KERNEL and KERNEL.name == "triton" and not any(KERNEL.variant)
    assert len({kernel.name for kernel in VARIANTS}) == len({kernel.variant for kernel in VARIANTS}) == len(VARIANTS)
    problem = Problem.random(SMALL)
    query, options = problem.query, (problem.scoring, select_ops("torch", problem.query.device))
    for kernel in VARIANTS:
        forward = kernel.start_forward(SMALL, query, 16, None, *options)
        backward = kernel.start_backward(SMALL, query, Merged(forward.out, problem.dout, forward.lse), *options)
        assert forward.variant == backward.variant == kernel.variant


def test_all_changes_at_once():
    Problem.random(RING, torch.bfloat16, sinks=True, mask=torch.bool).check(variant=Variant(True, True, True))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's look-ahead takes other blocks; test_gpu.py covers it")
@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16, "sinks": True}, {"mask": torch.float32, "bias": torch.float32, "softcap": 2.0}],
    ids=str,
)
def test_looking_ahead_changes_no_bit(options, descriptors):
    problem = Problem.random(RING, value_dim=48, **options)
    config = DESCRIPTORS.forward._replace(descriptors=descriptors)
    with fenced_memory():
        plain, ahead = (
            problem.forward(DESCRIPTORS._replace(forward=config._replace(look_ahead=on))) for on in (False, True)
        )
    torch.testing.assert_close(ahead, plain, rtol=0, atol=0)


def test_the_order_of_the_tiles_changes_no_bit():
    problem = Problem.random(RING, torch.float16)
    torch.testing.assert_close(problem.solve(variant=Variant(longest_first=True)), problem.solve(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("split", "batch", "heads", "kv_heads"), [(Split(2, 1), 1, 8, 2), (Split(1, 3), 2, 1, 1), (Split(2, 2), 1, 4, 2)]
)
def test_a_split_of_the_key_gradients(split, batch, heads, kv_heads):
    schedule = schedule_of(100, (30, [band(3, 100, 0, 12), band(20, 26, 12, 25)]))
    problem = Problem.random(schedule, torch.float16, batch, heads, kv_heads, value_dim=24, mask=torch.float32)
    with mock.patch.object(passes, "choose_split", return_value=split) as choose_split:
        problem.check(variant=SPLIT)
    choose_split.assert_called_once()


def test_the_split_is_chosen_once_for_a_schedule():
    problem = Problem.random(schedule_of(5, (5, [band(0, 5, 0, 5)])), torch.float16)
    with mock.patch.object(passes, "choose_split", wraps=passes.choose_split) as choose_split:
        problem.solve(variant=SPLIT)
        problem.solve(variant=SPLIT)
    choose_split.assert_called_once()


@pytest.mark.parametrize("direction", [FORWARD, BACKWARD])
def test_the_benchmark_runs_each_variant_under_its_name(direction):
    problem = BenchProblem(Shape(20, 20, 1, 1, "causal"), torch.float16, torch.device(DEVICE))
    entries = triton_variants(problem, direction)
    assert list(entries) == [f"block={kernel.name}" for kernel in VARIANTS[1:]]
    for contender, kernel in zip(entries.values(), VARIANTS[1:], strict=True):
        with mock.patch.object(passes._Pass, "prepare", autospec=True, side_effect=passes._Pass.prepare) as prepare:
            trial = contender()
            trial.check()
            trial.run()
        assert {call.args[0].variant for call in prepare.call_args_list} == {kernel.variant}
        assert not any(KERNEL.variant)
