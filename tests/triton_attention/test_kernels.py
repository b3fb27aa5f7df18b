"""The Triton passes on hand-made schedules: in the interpreter, or on the GPU if there is one."""

import gc
import itertools
import math
import random
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from cp_kernels.blocks.contract import Keys, Merged, Scoring
from cp_kernels.blocks.triton import passes
from cp_kernels.blocks.triton.configs import Variant
from cp_kernels.blocks.triton.kernel import KERNEL
from cp_kernels.ops import select_ops
from tests.cases import restride
from tests.triton_attention.problems import (
    DESCRIPTORS,
    DEVICE,
    RING,
    SMALL,
    Problem,
    band,
    documents,
    fenced_memory,
    schedule_of,
)

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32

# A GPU takes its own configurations, and older ones have no descriptors.
either_load = pytest.mark.parametrize(
    "configs",
    [None, DESCRIPTORS] if DEVICE == "cpu" else [None],
    ids=lambda configs: "descriptors" if configs else "default",
)


@either_load
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": BF16, "sinks": True, "mask": torch.bool},
        {"dtype": FP16, "mask": FP32, "bias": FP16, "softcap": 2.0},
    ],
    ids=str,
)
def test_a_ring_of_awkward_steps(options, configs):
    Problem.random(RING, **options).check(configs)


@either_load
def test_grouped_heads_in_a_batch(configs):
    schedule = schedule_of(70, (30, [band(0, 70, 0, 12), band(20, 66, 12, 30)]))
    Problem.random(schedule, FP16, batch=2, heads=4, kv_heads=2, mask=FP32, bias=FP32, sinks=True).check(configs)


@either_load
@pytest.mark.parametrize(("dim", "value_dim"), [(80, 48), (7, 1), (20, 132), (256, 192)])
def test_head_sizes(dim, value_dim, configs):
    schedule = schedule_of(20, (70, [band(0, 20, 0, 70)]))
    Problem.random(schedule, FP16, heads=2, dim=dim, value_dim=value_dim).check(configs)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": FP16, "scale": -0.3, "dim": 72},
        {"dtype": FP16, "scale": 0.0},
        {"softcap": 1e4, "bias": torch.float64},  # the series for tanh
        {"softcap": 0.3, "scale": 50.0},  # and its saturation
    ],
    ids=str,
)
def test_scores(options):
    Problem.random(SMALL, **options).check()


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 130), (129, 1), (128, 128)])
def test_lengths(queries, keys):
    Problem.random(schedule_of(queries, (keys, [band(0, queries, 0, keys)])), FP16, bias=FP16).check()


def test_a_hundred_documents_in_one_launch():
    schedule = schedule_of(200, (200, documents(*range(0, 201, 2), upper=1)))
    kernel_type = type(passes.attention_forward)  # every launch is `kernel[grid](...)`
    with mock.patch.object(kernel_type, "__getitem__", autospec=True, side_effect=kernel_type.__getitem__) as launch:
        Problem.random(schedule, FP16).check()
    assert launch.call_count == 3  # forward, dQ, and dK with dV


@pytest.mark.parametrize("variant", [Variant(), Variant(True, True, True)], ids=["default", "variants"])
def test_small_scattered_blocks(variant):
    cells = random.Random(0).sample(list(itertools.product(range(0, 91, 7), repeat=2)), 25)
    Problem.random(schedule_of(91, (91, [band(q, q + 7, k, k + 7) for q, k in cells])), FP16).check(variant=variant)


def test_heads_in_sections_of_the_cache():
    with mock.patch.object(passes, "L2_BUDGET", 2 * 70 * 32 * 2):  # two heads of three
        Problem.random(SMALL, FP16, heads=3).check()


@either_load
@pytest.mark.parametrize("strides", ["heads_first", "fused", "every_other", "unaligned"])
def test_strides(strides, configs):
    problem = Problem.random(schedule_of(20, (24, [band(0, 20, 0, 24, upper=6)])), FP16, 2, 2, mask=FP32, bias=FP16)
    [(key, value, mask, bias)] = problem.keys
    query, key, value, dout, bias = (restride(x, strides) for x in (problem.query, key, value, problem.dout, bias))
    replace(problem, query=query, dout=dout, keys=[Keys(key, value, mask.mT.contiguous().mT, bias)]).check(configs)


@either_load
def test_expanded_inputs(configs):
    problem = Problem.random(SMALL, FP16, 2, 2, bias=FP16)
    problem.dout = problem.dout[:1, :1, :1, :1].expand_as(problem.dout)  # as `out.sum()` hands it over
    problem.keys = [
        Keys(key[:1].expand_as(key), value[:, :, :1].expand_as(value), None, bias[:, :, :1].expand(2, *bias.shape[1:]))
        for key, value, _, bias in problem.keys
    ]
    problem.check(configs)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_lowest_bias_hides_a_key(dtype):
    problem = Problem.random(SMALL, dtype, bias=dtype)
    for keys in problem.keys:
        keys.bias.clamp_(min=torch.finfo(dtype).min)[:, :, 40] = torch.finfo(dtype).min
    assert problem.check()["lse"][0, 0, 40] == -math.inf


def test_a_huge_finite_mask_gives_no_nan():
    problem = Problem.random(SMALL, BF16, mask=FP32)
    for index, keys in enumerate(problem.keys):
        keys.mask.fill_(-3.3e9 * (index + 1))
    assert all(result.isfinite().all() for result in problem.solve().values())


def test_steps_whose_logits_are_far_apart():
    problem = Problem.random(schedule_of(20, *[(9, [band(0, 20, 0, 9)])] * 4), mask=FP32)
    for keys, offset in zip(problem.keys, (0, 200, -200, 200), strict=True):
        keys.mask.add_(offset)
    problem.check()


def test_steps_add_no_rounding():
    """Cut at multiples of BLOCK_N, a ring gives the very bits of one step."""
    whole = Problem.random(schedule_of(40, (512, [band(0, 40, 0, 512)])), BF16)
    cut = [Keys(key, value) for key, value in zip(*(x.split(128, 1) for x in whole.keys[0][:2]), strict=True)]
    ring = replace(whole, schedule=schedule_of(40, *[(128, [band(0, 40, 0, 128)])] * 4), keys=cut)
    torch.testing.assert_close(ring.solve(), whole.solve(), rtol=0, atol=0)


def test_out_is_read_only_in_a_tiles_first_step():
    problem = Problem.random(schedule_of(20, *[(9, [band(0, 20, 0, 9)])] * 3), FP16)
    expected = problem.solve()
    merged = Merged(expected["out"].clone(), problem.dout, expected["lse"])
    ops = select_ops("torch", problem.query.device)
    backward, dkeys = KERNEL.start_backward(problem.schedule, problem.query, merged, problem.scoring, ops), []
    for index, keys in problem.steps:
        dkeys.append(backward.step(index, keys)[0])
        backward.out.fill_(math.nan)
    assert torch.equal(backward.finish(), expected["dq"]) and torch.equal(torch.cat(dkeys, 1), expected["dk"])


@pytest.mark.parametrize("queries", [0, 5])
@pytest.mark.parametrize("sinks", [None, [0.5, -2.0]])
def test_a_schedule_without_blocks(queries, sinks):
    query, schedule = torch.randn(1, queries, 2, 8, device=DEVICE), schedule_of(queries, (3, []))
    scoring, ops = Scoring(1.0), select_ops("torch", query.device)
    with fenced_memory():
        out, lse = KERNEL.start_forward(schedule, query, 4, sinks and query.new_tensor(sinks), scoring, ops).finish()
        dquery = KERNEL.start_backward(schedule, query, Merged(out, out + 1, lse), scoring, ops).finish()
    assert torch.equal(out, query.new_zeros(1, queries, 2, 4)) and torch.equal(dquery, torch.zeros_like(query))
    assert lse.tolist() == [[[logit] * queries for logit in sinks or [-math.inf] * 2]]


def test_tables_are_built_once_and_die_with_their_schedule():
    problem = Problem.random(schedule_of(5, (5, documents(0, 5))), FP16)
    problem.solve()
    with mock.patch.object(passes, "DeviceConstant", side_effect=AssertionError("built again")):
        problem.solve()
    tables = [weakref.ref(table.records) for table in passes._TABLES[problem.schedule].values()]
    del problem
    gc.collect()
    assert tables and not any(table() for table in tables)


@pytest.mark.extended
@either_load
@pytest.mark.parametrize("axis", range(3))
def test_input_offsets_past_2_to_the_31(axis, configs):
    """Views that are spread over 2**31 elements, of which only the pages in use are ever touched."""
    batch, tokens, heads = (1, 328, 1) if axis == 1 else (3, 8, 3)
    schedule = schedule_of(tokens, (tokens, [band(0, tokens, 0, tokens, -9, 3)]))
    problem = Problem.random(schedule, FP16, batch, heads)
    bias = torch.randn(batch, heads, tokens, tokens, device=DEVICE).half()
    memory, used = problem.query.new_empty(3 * 2**30), 0

    def spread(tensor, axis):
        nonlocal used
        strides = list(tensor.select(axis, 0).contiguous().stride())
        strides.insert(axis, 2**23 - 2**16 if tokens > 8 else 2**30)
        view = memory.as_strided(tensor.shape, strides, used).copy_(tensor)
        assert (view.shape[axis] - 1) * view.stride(axis) >= 2**31
        used += 2**12
        return view

    key, value, _, _ = problem.keys[0]
    query, key, value, dout = (spread(x, axis) for x in (problem.query, key, value, problem.dout))
    problem = replace(problem, query=query, dout=dout, keys=[Keys(key, value, None, spread(bias, (0, 2, 1)[axis]))])
    with mock.patch("cp_kernels.ops.torch_ops.TorchOps.copy", side_effect=AssertionError("a copy hid the offsets")):
        problem.check(configs)
