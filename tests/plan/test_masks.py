"""Balance and planning cost on masks and layouts as models have them."""

import cProfile
import pstats

import numpy as np
import pytest
import torch

from bench import masks
from cp_kernels import Mask, Sharding
from cp_kernels.api.mask import read_mask
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.stages import Staging
from cp_kernels.runtime import layouts, plans
from cp_kernels.runtime.spec import decode_mask
from tests.marks import extended

RING = Grid(ring=8, ring_rank=4)


def _random_blocks(blocks, density=0.1):
    return torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(0)) < density


def _with_global_rows(matrix, rows):
    matrix[rows] = True
    return matrix


UNEVEN = {
    "prefix": masks.prefix,
    "long prefix": lambda length: masks.prefix(length, 0.7),
    "images": masks.image_spans,
    "one image": lambda length: masks.image_spans(length, 1, 0.3),
    "images in a window": lambda length: Mask.window(64, 0) | Mask.rectangles([(900, 2100, 900, 2100)]),
    "sink": lambda length: masks.attention_sink(length, 1024),
    "sink, short window": lambda length: masks.attention_sink(length, 16, 256),
    "video": lambda length: masks.video(length, 32),
    "video, long text": lambda length: masks.video(length, 32, frames=5, text=7),
    "video, coarse": masks.video,
    "a few rows see all": lambda length: Mask.blocks(
        _with_global_rows(_random_blocks(-(-length // 16), 0.01), [3, 4]), 16
    ),
}


@pytest.mark.parametrize(("ring", "ulysses", "length"), [(8, 1, 5003), *extended((8, 1, 8192), (8, 2, 4099))])
@pytest.mark.parametrize("name", UNEVEN)
def test_the_busiest_rank_has_at_most_a_tenth_more_than_the_mean(name, ring, ulysses, length):
    mask = UNEVEN[name](length)
    seen = mask.dense(length, length).sum(dim=1)
    grids = [Grid(ring, ulysses, *divmod(rank, ulysses), checked=False) for rank in range(ring * ulysses)]
    work = np.array([seen[Sharding.balanced(length, grid, mask=mask).positions()].sum() for grid in grids])
    assert work.reshape(ring, ulysses).sum(axis=1).max() <= 1.10 * work.sum() / ring


def _plan(sharding, mask):
    encoded = layouts.as_bytes(sharding._encoded)
    plan = plans._plan.__wrapped__(encoded, encoded, read_mask(False, None, None, mask).key(), 8, 1, 4, 0, "", "")
    return [plan.ring.schedule(Staging.ring(8), backward) for backward in (False, True)]


def _stripe(n):
    return Sharding.from_positions([range(rank, 8 * n, 8) for rank in range(8)], RING)


def _columns(n):
    return Mask.rectangles([(10 * at, 10 * n, 10 * at, 10 * at + 2) for at in range(n)])


def _causal_slices(n):
    first, *rest = (Mask.causal() & Mask.rectangles([(9 * at, 9 * at + 9, 9 * at, 9 * at + 9)]) for at in range(n))
    for mask in rest:
        first |= mask
    return first


GROWING = {
    "stripe": lambda n: (_stripe(n), Mask.causal()),
    "stripe, window": lambda n: (_stripe(n), Mask.window(100, 7)),
    "cat": lambda n: (Sharding.cat(*[Sharding.contiguous(50, RING)] * n), Mask.causal()),
    "permutation": lambda n: (Sharding.from_positions(torch.randperm(8 * n).view(8, n), RING), Mask.causal()),
    "zigzag documents": lambda n: (
        Sharding.zigzag(32 * n, RING, ends := range(0, 32 * n + 1, 32)),
        Mask.causal() & Mask.documents(ends),
    ),
    "staggered columns": lambda n: (Sharding.contiguous(10 * n, RING), _columns(n) | Mask.window(5, 0)),
    "nested": lambda n: (Sharding.contiguous(n, RING), Mask.rectangles([(at, n, 0, at + 1) for at in range(n)])),
    "causal slices": lambda n: (Sharding.contiguous(9 * n, RING), _causal_slices(n)),
    "blocks": lambda n: (
        Sharding.contiguous(4 * n, RING),
        Mask.blocks(_random_blocks(n, 8 / n), 4) | Mask.window(9, 0),
    ),
}


@pytest.mark.parametrize("name", GROWING)
def test_planning_grows_as_n_log_n(name):
    """Counted in function calls. Four times the runs or rectangles would make 16 times as many, were it quadratic."""
    calls = []
    for n in (128, 512):
        arguments = GROWING[name](n)
        with cProfile.Profile() as profile:
            _plan(*arguments)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] <= 4 * np.log(512) / np.log(128) * calls[0]


@pytest.mark.parametrize("mask", [Mask.causal(), Mask.window(100, 7)], ids=repr)
def test_a_stripe_takes_one_block_a_step(mask):
    forward, _ = _plan(_stripe(512), mask)
    assert [len(step.blocks) for step in forward.steps] == [1] * 8


def test_a_prefix_is_a_square_and_a_trapezoid():
    regions = decode_mask(*read_mask(False, None, None, masks.prefix(1024)).key()).regions(1024, 1024)
    assert regions.strips == [(0, 256, ((0, 256),))]
    assert [band[:4] for band in regions.bands] == [(256, 1024, 0, 1024)]
