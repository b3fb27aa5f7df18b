"""Data that other libraries laid out, passed as it is."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.experimental import _attention as cp
from torch.nn.attention.flex_attention import create_block_mask

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.diagnostics.reference import error_ratios
from cp_kernels.parallel.mesh import Grid
from tests.cases import Case, whole_inputs
from tests.ranks import make_mesh, run_ranks

DOCUMENTS = (0, 8, 8, 32, 48)


def _zigzag(positions, rank, world):
    chunks = positions.tensor_split(2 * world)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def _check(sharding, own, **options):
    """`own` is this rank's positions, as the other library has them."""
    assert torch.equal(sharding.positions(), own)
    (*whole, dout), _ = whole_inputs(Case(length=sharding.length, batch=1))
    leaves = [x[:, own].requires_grad_() for x in whole]
    out = cp_kernels.attention(*leaves, sharding=sharding, causal=True, **options)
    local = out.detach(), *torch.autograd.grad(out, leaves, dout[:, own])
    results = dict(zip(("out", "dq", "dk", "dv"), map(sharding.gather, local), strict=True))
    assert all(ratio <= 1 for ratio in error_ratios(results, *whole, dout, causal=True, **options).values())


def _layouts():
    rank, world, positions = dist.get_rank(), dist.get_world_size(), torch.arange(48)
    balancers = []
    if hasattr(cp, "_PTRRLoadBalancer"):
        block_mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 48, 48, device="cpu", BLOCK_SIZE=4)
        balancers = [
            cp._HeadTailLoadBalancer(48, world, "cpu"),
            cp._PerDocumentHeadTailLoadBalancer([[8, 24, 16]], world, "cpu"),
            cp._PTRRLoadBalancer(block_mask, world),
        ]
    for mesh in (make_mesh(4, 1), make_mesh(2, 2), make_mesh(1, 4)):
        _check(Sharding.zigzag(48, mesh), _zigzag(positions, rank, world))
        own = torch.cat([_zigzag(document, rank, world) for document in positions.tensor_split(DOCUMENTS[1:-1])])
        _check(Sharding.zigzag(48, mesh, torch.tensor(DOCUMENTS, dtype=torch.int32)), own, cu_seqlens=DOCUMENTS)
        stripe = Sharding.from_positions(np.arange(48).reshape(-1, world).T, mesh)
        _check(stripe, positions[rank::world], window=(9, 0))
        for balancer in balancers:
            indices = balancer._generate_indices().view(world, -1)
            _check(Sharding.from_positions(indices, mesh), indices[rank].long(), cu_seqlens=DOCUMENTS)
        uneven = [[], [6, 5, 4, 3, 2], [0], [1]]
        _check(Sharding.from_positions(uneven, mesh), torch.tensor(uneven[rank], dtype=torch.int64))


def test_other_libraries_layouts():
    run_ranks(4, _layouts)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex64], ids=str)
def test_many_runs_of_any_dtype(dtype):
    order, x = torch.randperm(20), (torch.arange(40).view(20, 2) % 3).to(dtype).mT
    sharding = Sharding.from_positions([order], None)
    assert sharding.split(x).tolist() == [[row[at] for at in order] for row in x.tolist()]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda grid: Sharding.from_positions([[0, 1], [1, 3]], grid), "1 is repeated and 2 is missing"),
        (lambda grid: Sharding.from_positions([[0, 1], [2, 4]], grid), "4 is out of range and 3 is missing"),
        (lambda grid: Sharding.from_positions([[-1, 1], [2, 0]], grid), "-1 is out of range"),
        (lambda grid: Sharding.from_positions(torch.arange(4)[None], grid), r"Reshape .* to \(2, -1\)"),
        (lambda grid: Sharding.from_positions([0, 1], grid), r"positions\[0\] is 0; it must be a list"),
        (lambda grid: Sharding.from_positions(torch.zeros(2, 2), grid), "of integers"),
        (lambda grid: Sharding.zigzag(10, grid), "multiple of 4.*10 tokens; pad it, or use Sharding.balanced"),
        (lambda grid: Sharding.zigzag(12, grid, [0, 6, 12]), "the one from 0 to 6"),
        (lambda grid: Sharding.zigzag(12, grid, [0, 8]), "append 12"),
    ],
)
def test_bad_layouts_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(Grid(ring=2))
