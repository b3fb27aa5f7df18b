"""Dropout's seeds and statistics. Its results on every mesh and kernel are in `cases.DROPOUT` and the drawn calls."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.blocks.contract import Dropout
from cp_kernels.blocks.dropout import factors
from tests.marks import extended, slow
from tests.ranks import make_mesh, run_ranks

LENGTH = 16


def _kept(seed, rate=0.3, size=256):
    return factors(Dropout(rate, seed), 2, 2, torch.arange(size), torch.arange(size)) > 0


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
@pytest.mark.parametrize("seed", [0, 1, 2**32, 2**63 - 1])
def test_weights_are_dropped_at_the_rate_and_independently(seed, rate):
    kept = _kept(seed, rate)
    x = (kept.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    others = [(_kept(seed ^ bit, rate).double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for bit in (1, 2**32)]
    others += [x.roll(1, dim) for dim in range(4)] + [x.roll((1, 1), (2, 3)), x.mT.triu(1), torch.ones_like(x)]
    assert max(abs((x * other).mean()) for other in others) < 5 / (x.numel() / 2) ** 0.5  # five standard deviations
    for dim in (2, 3):  # no query or key is spared
        assert 0.8 < (x.mean(dim) * x.shape[dim] ** 0.5).var() < 1.2


def _weights(sharding, attention=cp_kernels.attention, **options):
    """What forward and backward multiplied the weights by: equal scores, and one-hot values and gradients."""
    one_hot = sharding.split(torch.eye(LENGTH)[None, :, None].expand(1, -1, 2, -1))
    value, zeros = one_hot.clone().requires_grad_(), torch.zeros_like(one_hot)
    out = attention(zeros, zeros, value, sharding=sharding, dropout=0.5, **options)
    torch.rand(3)  # whatever else a step draws
    out.backward(one_hot)
    forward, backward = sharding.gather(out.detach()) * LENGTH, sharding.gather(value.grad) * LENGTH
    torch.testing.assert_close(forward, backward.transpose(1, 3))
    assert forward.round().unique().tolist() == [0, 2]
    return forward.round()


def _seeds():
    torch.manual_seed(0)
    first, second = (_weights(Sharding.contiguous(LENGTH, None)) for _ in range(2))
    assert not torch.equal(first, second)
    for mesh in (make_mesh(2, 1), make_mesh(1, 2)):
        sharding = Sharding.zigzag(LENGTH, mesh)
        for attention in (cp_kernels.attention, partial(checkpoint, cp_kernels.attention, use_reentrant=False)):
            torch.manual_seed(dist.get_rank())  # as many scripts do
            assert torch.equal(_weights(sharding, attention), first)
            assert torch.equal(_weights(sharding, attention), second)

        def reentrant(*tensors, **options):
            return checkpoint(partial(cp_kernels.attention, **options), *tensors, use_reentrant=True)

        torch.manual_seed(0)
        assert torch.equal(_weights(sharding, reentrant), first)
        with pytest.raises(ValueError, match=r"disagree on dropout_seed \(0 on ranks \[0\], 1 on ranks \[1\]\)"):
            _weights(sharding, dropout_seed=dist.get_rank())


def test_all_ranks_use_the_first_ranks_draw_and_a_checkpoint_repeats_it():
    run_ranks(2, _seeds)


def test_nothing_is_drawn_without_dropout_or_with_a_seed():
    x = torch.randn(1, 8, 2, 8)
    before = torch.get_rng_state()
    assert torch.equal(cp_kernels.attention(x, x, x, dropout=0, dropout_seed=3), cp_kernels.attention(x, x, x))
    seeded = [cp_kernels.attention(x, x, x, dropout=0.5, dropout_seed=seed) for seed in (-1, 2**64 - 1, 2**63 - 1)]
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(seeded[0], seeded[1]) and torch.equal(seeded[0], seeded[2])


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"dropout": 1.5}, ValueError), ({"dropout": float("nan")}, ValueError), ({"dropout_seed": 0.5}, TypeError)],
)
def test_bad_options_are_refused(options, kind):
    x = torch.randn(1, 8, 2, 8)
    with pytest.raises(kind, match=f"{next(iter(options))} is"):
        cp_kernels.attention(x, x, x, **options)


def _compiled(backend):
    sharding, counter = Sharding.zigzag(LENGTH, make_mesh(2)), CompileCounterWithBackend(backend)
    torch.manual_seed(dist.get_rank())

    def checkpointed(*tensors, **options):
        return checkpoint(cp_kernels.attention, *tensors, use_reentrant=False, **options)

    for function in (cp_kernels.attention, checkpointed):
        attention = torch.compile(function, backend=counter, fullgraph=True)
        assert not torch.equal(_weights(sharding, attention), _weights(sharding, attention))
    assert counter.frame_count == 2
    attention = torch.compile(cp_kernels.attention, backend=counter, fullgraph=True)
    for seed in range(5, 9):
        assert torch.equal(_weights(sharding, attention, dropout_seed=seed), _weights(sharding, dropout_seed=seed))
    assert counter.frame_count <= 4  # the compiler takes an int for a constant until it changes


@pytest.mark.parametrize("backend", [*extended("aot_eager"), *slow("inductor")])
def test_compiled(backend):
    run_ranks(2, _compiled, backend)
