"""Random chains of ops on a shard against the whole tensor: exact, or refused on every rank."""

import random
import traceback
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from cp_kernels.parallel.mesh import Grid
from cp_kernels.sharded_tensor import Domain, split, whole
from cp_kernels.sharded_tensor.aliases import STALE
from tests.marks import extended
from tests.ranks import make_mesh, run_ranks
from tests.sharded_tensor.ops import OPS, READS, WRITES

SHAPES = st.sampled_from([(2, 7, 4), (1, 12, 2), (3, 2, 4), (2, 2, 6, 4), (6, 6), (4, 1, 3)])
STEPS = st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 10**6))
MODES = {"training": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def _run(steps, start):
    """Every tensor of the chain is kept, so that a write must show in all of its aliases."""
    tensors = [start]
    for name, number in steps:
        choose = random.Random(number)
        x, y = choose.choice(tensors[-2:] * 2 + tensors), choose.choice(tensors)
        tensors.append(OPS[name](x, y, choose))
    return tensors


def _loss(tensors):
    generator = torch.Generator().manual_seed(2)
    return sum((x * torch.randn(x.shape, generator=generator)).sum() for x in tensors)


def _valid_steps(steps, leaf):
    """Those that torch itself takes."""
    valid = []
    for step in steps:
        try:
            tensors = _run([*valid, step], leaf * 1)
            if tensors[0].requires_grad:
                torch.autograd.grad(_loss(tensors), leaf)
        except (RuntimeError, IndexError, ValueError):
            continue
        if 0 < tensors[-1].numel() < 2000:
            valid.append(step)
    return valid


def _assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * max(1, expected.abs().max().item()))


def _compare(steps, leaf, dim, domain):
    expected = _run(steps, leaf * 1)
    try:
        got = [whole(x) for x in _run(steps, split(leaf * 1, dim, domain))]
    except RuntimeError as error:
        if str(error) != STALE or all(name in READS for name, _ in steps):
            raise
        return "refused"
    if expected[0].requires_grad:
        (gradient,) = torch.autograd.grad(_loss(got), leaf)
        gradient = gradient.contiguous()
        dist.all_reduce(gradient)
        _assert_close(gradient / dist.get_world_size(), *torch.autograd.grad(_loss(expected), leaf))
    for x, right in zip(got, expected, strict=True):
        _assert_close(x, right)
    return "exact"


def _chains(ring, ulysses, examples):
    domain, seen = Domain(Grid.of(make_mesh(ring, ulysses))), Counter()

    # The ranks draw alike, and share each verdict.
    @seed(ring)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(SHAPES, st.integers(0, 3), st.lists(STEPS, min_size=3, max_size=8), st.sampled_from(["training", *MODES]))
    def check(shape, dim, steps, mode):
        leaf = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
        with MODES[mode]():
            steps = _valid_steps(steps, leaf)
            try:
                verdict = _compare(steps, leaf, dim % len(shape), domain)
            except AssertionError:
                verdict = traceback.format_exc()
        verdicts = [None] * dist.get_world_size()
        dist.all_gather_object(verdicts, verdict)
        assert set(verdicts) in ({"exact"}, {"refused"}), (steps, set(verdicts))
        seen.update([verdict, *(name for name, _ in steps if verdict == "exact")])

    check()
    return seen


@pytest.mark.parametrize(
    ("ring", "ulysses", "examples"),
    [*extended((3, 1, 400)), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 1, 5000), (2, 2, 2000)])],
)
def test_chains_of_ops(ring, ulysses, examples):
    seen = run_ranks(ring * ulysses, _chains, ring, ulysses, examples, timeout=500)[0]
    assert seen.keys() >= READS.keys() | WRITES.keys()
    assert seen["refused"] < 0.1 * seen["exact"]
