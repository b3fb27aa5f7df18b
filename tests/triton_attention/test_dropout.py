"""Dropout in the Triton kernels, against the reference and against the plain-torch twin of its hash."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from cp_kernels.blocks.contract import Dropout, Keys
from cp_kernels.blocks.dropout import MULTIPLIERS, factors
from cp_kernels.blocks.triton import passes
from cp_kernels.blocks.triton.configs import Variant
from cp_kernels.blocks.triton.kernel import VARIANTS
from cp_kernels.ops.indices import indices
from cp_kernels.plan.grid import Split
from cp_kernels.plan.schedule import Schedule, Step
from cp_kernels.triton_kernels.attention.dropout import is_kept
from tests.triton_attention.problems import DESCRIPTORS, DEVICE, RING, SMALL, Problem, band, documents, schedule_of

SEED = 0x5EED_0BAD_F00D_CAFE  # its low half is negative as an int32


@pytest.mark.parametrize("configs", [None, DESCRIPTORS] if DEVICE == "cpu" else [None])
def test_a_ring_of_awkward_steps(configs):
    Problem.random(RING, torch.bfloat16, sinks=True, mask=torch.bool, dropout=Dropout(0.3, SEED)).check(configs)


@pytest.mark.parametrize("kernel", VARIANTS, ids=lambda kernel: kernel.name)
def test_each_variant_with_every_option(kernel):
    schedule = schedule_of(70, (30, documents(0, 9, 30)), (21, [band(20, 70, 3, 21)]))
    options = {"bias": torch.float32, "softcap": 2.0, "sinks": True, "dropout": Dropout(0.1, 7)}
    Problem.random(schedule, heads=2, kv_heads=1, **options).check(variant=kernel.variant)


def test_split_key_gradients_in_a_batch():
    problem = Problem.random(
        schedule_of(70, (9, [band(0, 70, 0, 9)])), batch=2, heads=4, kv_heads=2, dropout=Dropout(0.5, 1)
    )
    with mock.patch.object(passes, "choose_split", return_value=Split(2, 2)):
        problem.check(variant=Variant(split_key_gradients=True))


@pytest.mark.parametrize("dropout", [Dropout(0.4, SEED, first_head=5), Dropout(0.9, 2**63 - 1), Dropout(0.5, 0)])
def test_the_very_weights_of_the_twin_are_dropped(dropout):
    """With even weights, and one-hot values and gradients, out and dV spell out each weight's factor."""
    queries, steps = ((900, 907), (3, 12)), [((2**31 - 6, 2**31 - 1), (40, 44)), ((0, 7),)]
    schedule = Schedule(
        16, tuple(Step((band(0, 16, 0, keys),), runs) for keys, runs in zip((9, 7), steps, strict=True)), queries
    )
    problem = Problem.random(schedule, batch=2, heads=2, scale=0.0, dropout=dropout)
    one_hot = torch.eye(16, device=DEVICE)[None, :, None].expand(2, 16, 2, 16)
    keys = [Keys(keys.key, value) for keys, value in zip(problem.keys, one_hot.split(9, 1), strict=True)]
    results = replace(problem, keys=keys, dout=one_hot).solve()
    positions = (indices(runs).on(one_hot.device) for runs in (queries, steps[0] + steps[1]))
    expected = factors(dropout, 2, 2, *positions) / 16
    assert 0 < expected.count_nonzero() < expected.numel()
    torch.testing.assert_close(results["out"].transpose(1, 2), expected)
    torch.testing.assert_close(results["dv"].permute(0, 2, 3, 1), expected)


@triton.jit
def record_kept(hashes, threshold, result):
    offsets = tl.arange(0, 64)
    kept = is_kept(tl.load(hashes + offsets), tl.full((1,), 0, tl.int32), threshold)
    tl.store(result + offsets[:, None], kept.to(tl.int32))


@pytest.mark.parametrize("threshold", [0x1999_999A, 0xC000_FFF0])
def test_hashes_next_to_the_threshold(threshold):
    """The kernel skips the mix's last step, which only one weight in 65,536 could show. So the mix is run backwards."""
    results = [threshold + offset for offset in range(-32, 32)]
    hashes = []
    for result in results:
        x = (result ^ result >> 16) * pow(MULTIPLIERS[1], -1, 2**32) % 2**32
        hashes.append((x ^ x >> 13 ^ x >> 26) * pow(MULTIPLIERS[0], -1, 2**32) % 2**32)
    *hashes, signed_threshold = torch.tensor([*hashes, threshold]).int().tolist()
    hashes = torch.tensor(hashes, dtype=torch.int32, device=DEVICE)
    kept = torch.zeros_like(hashes)
    record_kept[(1,)](hashes, signed_threshold, kept)
    assert kept.tolist() == [result >= threshold for result in results]


def test_a_rate_of_one_drops_everything_but_leaves_lse():
    problem = Problem.random(SMALL, torch.float16, dropout=Dropout(1.0, SEED))
    results = problem.solve()
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))
    torch.testing.assert_close(results["lse"], Problem.random(SMALL, torch.float16).forward()[1])
