"""The public `merge`. `tests/ops` holds the kernels beneath it to their contract."""

import pytest
import torch

import cp_kernels
from tests.cases import Case, whole_inputs


def halves():
    (query, key, value, _), _ = whole_inputs(Case())
    parts = [cp_kernels.attention(query, key[:, s], value[:, s], return_lse=True) for s in (slice(9), slice(9, None))]
    return *parts, cp_kernels.attention(query, key, value, return_lse=True)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_merged_halves_are_the_whole(inplace, compiled):
    first, second, whole = halves()
    before = first[0].clone()
    merge = torch.compile(cp_kernels.merge, fullgraph=True, backend="aot_eager") if compiled else cp_kernels.merge
    merged = merge(*first, *second, inplace=inplace)
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(first[0], whole[0] if inplace else before)
    assert (merged[0] is first[0] and merged[1] is first[1]) == inplace


def test_autograd_sees_a_merge_in_place():
    (out, lse), second, _ = halves()
    product = out * torch.ones((), requires_grad=True)
    cp_kernels.merge(out, lse, *second, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_refusals():
    (out, lse), second, _ = halves()
    with pytest.raises(ValueError, match="out requires a gradient"):
        cp_kernels.merge(out.clone().requires_grad_(), lse, *second)
    with pytest.raises(ValueError, match=r"lse is .* it must be float32, \(batch, tokens, heads\) = \(2, 22, 4\)"):
        cp_kernels.merge(out, lse.mT, *second)
    with pytest.raises(ValueError, match=r"block_out is .* of one shape"):
        cp_kernels.merge(out, lse, second[0][:1], second[1])
    with pytest.raises(ValueError, match="must not overlap"):
        cp_kernels.merge(out[:1].expand_as(out), lse, *second, inplace=True)


def test_a_side_with_an_infinite_lse_takes_all_the_weight():
    outs, lse = torch.randn(2, 1, 3, 2, 4), torch.zeros(1, 3, 2)
    out, merged_lse = cp_kernels.merge(outs[0], lse, outs[1], lse + torch.inf)
    assert torch.equal(out, outs[1]) and merged_lse.isposinf().all()
