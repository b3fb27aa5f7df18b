"""`flex_attention` on sharded tensors, under any name that it was imported by."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from cp_kernels import patches
from cp_kernels.parallel.mesh import Grid
from cp_kernels.sharded_tensor import Domain, ShardedTensor, split, whole
from cp_kernels.sharded_tensor.rules.flex import split_flex_attention
from tests.flex import dense_flex_attention
from tests.ranks import make_mesh, run_ranks


def _compare(with_torchs):
    gathers, code, running = [], flex_attention.__code__, [None]
    domain = Domain(Grid.of(make_mesh(2, 1)), on_gather=gathers.append)
    split_flex_attention(domain, lambda: running[0])
    mask = create_block_mask(lambda b, h, q, k: k <= q + 3 * h, None, 4, 24, 24, "cpu", 8)
    operands = [torch.randn(2, heads, 24, 16, requires_grad=True) for heads in (4, 2, 2)]
    shards, options = [split(x, 2, domain) for x in operands], {"block_mask": mask, "scale": 0.4, "enable_gqa": True}
    right = dense_flex_attention(*operands, **options)

    out = flex_attention(*shards, **options)
    assert type(out) is ShardedTensor and not gathers
    torch.testing.assert_close(whole(out), right)
    ours, theirs = (torch.autograd.grad(x.square().sum(), operands) for x in (whole(out), right))
    for gradient, expected in zip(ours, theirs, strict=True):  # the ranks' mean, and each has only its own rows
        torch.testing.assert_close(split(gradient / 2, 2, domain).local, split(expected, 2, domain).local)

    running[0] = domain
    out = flex_attention(*operands, **options)
    assert type(out) is ShardedTensor
    torch.testing.assert_close(whole(out), right)
    running[0] = None
    lists = (split(x, 2, domain) for x in (mask.kv_num_blocks, mask.kv_indices))
    assert torch.equal(BlockMask.from_kv_blocks(*lists).q_indices, mask.q_indices)

    if with_torchs:
        operands = [x.detach() for x in operands]
        shards = [split(x, 2, domain) for x in operands]
        torch.testing.assert_close(flex_attention(*operands, **options), right)
        torch.testing.assert_close(whole(torch.compile(flex_attention, backend="eager")(*shards, **options)), right)
        compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(*operands, **options), right)
        options["score_mod"] = lambda score, b, h, q, k: score + 0.1 * (k - q)
        torch.testing.assert_close(flex_attention(*shards, **options), flex_attention(*operands, **options))
    patches.release(domain)
    assert flex_attention.__code__ is code


@pytest.mark.parametrize("with_torchs", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_it_runs_as_attention(with_torchs):
    run_ranks(2, _compare, with_torchs)
