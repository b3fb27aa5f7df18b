import copy

import pytest
import torch
import torch.distributed as dist

from cp_kernels import Sharding
from tests.ranks import make_mesh, run_ranks


def check_shardings():
    mesh, rank = make_mesh(2, 2), dist.get_rank()
    for length in (0, 3, 10):
        assert torch.equal(Sharding.contiguous(length, mesh).positions(), torch.arange(length).tensor_split(4)[rank])
    with torch.inference_mode():  # and they still serve for training
        text, image = Sharding.contiguous(7, mesh), Sharding.balanced(15, mesh)
        joint = Sharding.cat(text, image)
    assert torch.equal(copy.deepcopy(joint).positions(), joint.positions())
    assert torch.equal(joint.positions(), torch.cat([text.positions(), 7 + image.positions()]))

    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        whole = (torch.arange(3 * 22).view(3, 22) % 5).to(dtype)
        assert torch.equal(joint.split(whole), whole[:, joint.positions()])
        assert torch.equal(joint.gather(joint.split(whole.mT, dim=0), dim=-2), whole.mT)

    # split's gradient is zero-padded, and gather's is summed over the ranks.
    whole, weights = torch.randn(2, 22, requires_grad=True), torch.randn(4, 2, 22)
    joint.gather(joint.split(whole)).backward(weights[rank])
    own = torch.zeros(22).index_fill(0, joint.positions(), 1)
    torch.testing.assert_close(whole.grad, weights.sum(dim=0) * own)

    with pytest.raises(ValueError, match="dim 0 must be the whole sequence, 22 tokens"):
        joint.split(whole, dim=0)
    with pytest.raises(ValueError, match="must be this rank's part"):
        joint.gather(whole)
    with pytest.raises(ValueError, match="different meshes"):
        Sharding.cat(text, Sharding.contiguous(3, None))
    with pytest.raises(ValueError, match="length is -1"):
        Sharding.contiguous(-1, mesh)
    with pytest.raises(ValueError, match="cu_seqlens runs from 0 to 5"):
        Sharding.balanced(9, mesh, cu_seqlens=[0, 5])


def test_shardings():
    run_ranks(4, check_shardings)
