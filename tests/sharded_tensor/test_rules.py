"""What stays on the shards, what is gathered, and what is refused."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels.parallel.mesh import Grid
from cp_kernels.sharded_tensor import Domain, ShardedTensor, split, whole
from cp_kernels.sharded_tensor.custom_functions import gather_for_custom_functions
from tests.ranks import make_mesh, run_ranks


class Scaled(torch.autograd.Function):
    """It reads memory and mixes tokens, and its backward is not linear."""

    @staticmethod
    def forward(ctx, x, weight):
        assert x.data_ptr()
        return x.cumsum(1) * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5), gradient.norm()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Incremented(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x.add_(1)) or x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


# As libraries do when they are imported. In torch 2.16 such an alias is a builtin, which nothing can intercept.
scaled = Scaled.apply if torch.__version__ < "2.16" else lambda *args: Scaled.apply(*args)


def _custom_functions(x, domain, gathers):
    def results(x, to_shards, factor):
        x, weight = x.clone().requires_grad_(), torch.tensor(1.5, requires_grad=True)
        y = to_shards(x).sin()
        Incremented.apply(y)
        out = whole(scaled(y, weight) * Reversed.apply(y.cos()) * y)
        return [out, *torch.autograd.grad(out.square().sum() * factor, (x, weight))]

    expected = results(x, lambda x: x, 1)
    for domain.grad_reduction, ranks in (("mean", 3), ("sum", 1)):
        out, *gradients = results(x, lambda x: split(x, 1, domain), ranks / 3)
        for gradient in gradients:
            dist.all_reduce(gradient)
        torch.testing.assert_close([out, *(gradient / ranks for gradient in gradients)], expected)
    assert {"Scaled", "Reversed", "Incremented"} <= set(gathers)


def _nothing_is_gathered(x, domain, gathers):
    def chain(x):
        joint = torch.cat([torch.ones(2, 4, 6), x], 1) * torch.arange(11)[:, None]
        folded = joint.unflatten(2, (2, 3)).permute(2, 0, 1, 3).flatten(1, 2).reshape(4, 11, 3)
        return folded[:, torch.tensor([9, 4, 4, -1, 5])] - folded[:, 4:].mean(1, keepdim=True)

    result = chain(split(x, 1, domain))
    assert isinstance(result, ShardedTensor) and result.local.shape[1] < 5 and not gathers
    torch.testing.assert_close(whole(result), chain(x))
    split(x, 1, domain).cumsum(1)
    assert gathers == ["cumsum"]


def _writes(x, domain, gathers):
    y, right = split(x, 1, domain), x.clone()
    for each in (y, right):
        each[:, ::2].mul_(2)
        each[:, 3] += 1
        each.view(2, 7, 2, 3)[..., 0].zero_()
    torch.testing.assert_close(whole(y), right)

    with torch.inference_mode():
        bits = split(x, 1, domain)
        bits.view(torch.int32)[:, 1].zero_()
        torch.testing.assert_close(whole(bits), x.index_fill(1, torch.tensor([1]), 0))

    for write in (dist.all_reduce, lambda y: dist.all_to_all_single(y, y.clone()), lambda y: y.apply_(abs)):
        with pytest.raises(RuntimeError, match="what it writes would be lost"):
            write(y)

    earlier_view = y[:, ::2]
    y.add_(1)
    with pytest.raises(RuntimeError, match="read after an in-place write"):
        earlier_view.sum()
    y.reshape(2, 7, 3, 2).mul_(2)
    with pytest.raises(RuntimeError, match="read after an in-place write"):
        y.sum()


def _lost_gradients(x, domain, gathers):
    y = split(x.clone().requires_grad_(), 1, domain)
    detached = y * 2
    detached.detach_()
    assert not whole(detached).requires_grad and torch.equal(whole(detached), x * 2)
    with pytest.raises(RuntimeError, match="other than as its argument"):
        checkpoint(lambda scale: y * scale, torch.ones(1, requires_grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="share of the gradient"):
        y.register_post_accumulate_grad_hook(print)
    with pytest.raises(RuntimeError, match="compiled extension"):
        y.data_ptr()
    with pytest.raises(RuntimeError, match="lie in memory"):
        y.mT.as_strided((3,), (2,))
    with pytest.raises(ValueError, match="read-only"):
        y.detach().numpy()[0] = 1
    with pytest.raises(RuntimeError, match="as its statistics"):
        F.batch_norm(x, split(torch.zeros(7), 0, domain), torch.ones(7), training=True)
    with pytest.raises(RuntimeError, match="cannot be set"):
        y.data = x
    with pytest.raises(RuntimeError, match="shape in place"):
        split(x, 1, domain).unsqueeze_(0)
    with pytest.raises(RuntimeError, match="shape in place"):
        split(x[:, :6], 1, domain).transpose_(1, 2)


def _an_operand_as_long_as_a_share(x, domain, gathers):
    with pytest.raises(RuntimeError, match="must match the size"):
        split(x[:, :6], 1, domain) + torch.ones(2, 2, 6)


def _dropout(x, domain, gathers):
    kept = whole(F.dropout(split(torch.ones(300, 20), 0, domain), 0.25))
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(kept.mean() - 1) < 0.05
    assert not torch.equal(kept[:100], kept[100:200])
    draws = [None] * 3
    dist.all_gather_object(draws, torch.rand(1).item())
    assert len(set(draws)) == 1


def _attention_dropout(x, domain, gathers):
    query, key = x.view(2, 7, 2, 3), x[:, :5].view(2, 5, 2, 3)
    torch.manual_seed(1)
    expected = cp_kernels.attention(query, key, key, dropout=0.5)
    torch.manual_seed(1)
    got = F.scaled_dot_product_attention(split(query, 1, domain).transpose(1, 2), *[key.transpose(1, 2)] * 2, None, 0.5)
    torch.testing.assert_close(whole(got).transpose(1, 2), expected)


def _printing_on_one_rank(x, domain, gathers):
    if dist.get_rank() == 0:
        assert "(2, 7, 6)" in f"{split(x, 1, domain)}"


def _compiled(x, domain, gathers):
    def function(x):
        return (x[:, 2:] * torch.arange(x.shape[1] - 2)[:, None]).flatten(0, 1)

    torch.testing.assert_close(whole(torch.compile(function, backend="eager")(split(x, 1, domain))), function(x))


def _all_cases():
    gather_for_custom_functions(Scaled)
    grid = Grid.of(make_mesh(ring=3))
    cases = [_nothing_is_gathered, _writes, _lost_gradients, _an_operand_as_long_as_a_share, _printing_on_one_rank]
    for case in (*cases, _custom_functions, _dropout, _attention_dropout, _compiled):
        gathers = []
        case(torch.randn(2, 7, 6), Domain(grid, on_gather=gathers.append), gathers)


def test_rules_and_refusals():
    run_ranks(3, _all_cases)
