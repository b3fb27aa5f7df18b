import itertools
import math

import pytest
import torch

from tests.ops.tensors import DTYPES, LAYOUTS, assert_nothing_around, assert_same, place, unwritten

INF = math.inf
FP32_EPS = torch.finfo(torch.float32).eps


def partial_result(shape, dtype, device):
    return torch.randn(shape).to(device, dtype), 3 * torch.randn(shape[:3]).to(device)


def check_merge(ops, out, lse, block_out, block_lse, new_out=None, new_lse=None):
    """Merge, and compare with fp64: the error allowed is fp32 arithmetic's plus one rounding to the nearest."""
    new_out = unwritten(out.shape, torch.float32, out.device) if new_out is None else new_out
    new_lse = unwritten(lse.shape, torch.float32, out.device) if new_lse is None else new_lse
    lses = torch.stack([lse, block_lse]).double()
    outs = torch.stack([out.double(), block_out.double()])
    terms = (outs * lses.softmax(0)[..., None]).masked_fill((lses == -INF)[..., None], 0)
    inputs = [(tensor, tensor.clone()) for tensor in (out, lse, block_out, block_lse) if tensor is not new_out]

    ops.merge(out, lse, block_out, block_lse, new_out, new_lse)

    limits = torch.finfo(new_out.dtype)
    arithmetic = 4 * FP32_EPS * outs.nan_to_num(0, 0, 0).abs().sum(0)
    rounding = limits.eps / 2 * terms.sum(0).abs().clamp(min=limits.tiny)
    assert ((new_out - terms.sum(0)).abs() <= arithmetic + rounding).all()
    torch.testing.assert_close(new_lse.double(), lses.logsumexp(0), rtol=FP32_EPS, atol=2 * FP32_EPS)
    assert_nothing_around(new_out)
    assert_nothing_around(new_lse)
    for tensor, before in inputs:
        assert_same(tensor, before)
    return new_out, new_lse


def test_merged_blocks_are_attention_over_all_keys(ops, device):
    scores, value = torch.randn(2, 5, 3, 12, device=device), torch.randn(12, 16, device=device)
    blocks = [
        (scores[..., keys].softmax(-1) @ value[keys], scores[..., keys].logsumexp(-1))
        for keys in (slice(0, 1), slice(1, 7), slice(7, 12))
    ]
    out, lse = check_merge(ops, *check_merge(ops, *blocks[0], *blocks[1]), *blocks[2])
    torch.testing.assert_close((out, lse), (scores.softmax(-1) @ value, scores.logsumexp(-1)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_mix_of_dtypes(ops, device, dtype):
    shape = (2, 5, 3, 32)
    for block_dtype, new_dtype in itertools.product(DTYPES, DTYPES):
        sides = *partial_result(shape, dtype, device), *partial_result(shape, block_dtype, device)
        check_merge(ops, *sides, unwritten(shape, new_dtype, device))


@pytest.mark.parametrize("dim", [24, 5])
@pytest.mark.parametrize("turn", range(len(LAYOUTS)))
def test_each_tensor_in_each_layout(ops, device, turn, dim):
    shape = (2, 7, 3, dim)
    tensors = [*partial_result(shape, torch.float32, device), *partial_result(shape, torch.bfloat16, device)]
    tensors += [unwritten(shape, torch.float16, device), unwritten(shape[:3], torch.float32, device)]
    check_merge(ops, *(place(tensor, LAYOUTS[(turn - i // 2 - 3 * (i % 2)) % 7]) for i, tensor in enumerate(tensors)))


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (2, 19, 3, 128), (3, 50, 2, 1), (1, 9, 5, 72), (1, 2, 1, 2056), (1, 3, 1, 2051), (2, 3, 2, 0)],
    ids=str,
)
def test_in_place_at_any_size(ops, device, shape):
    out, lse = partial_result(shape, torch.float32, device)
    out, new_lse = place(out, "row_slice"), unwritten(shape[:3], torch.float32, device, "heads_first")
    check_merge(ops, out, place(lse, "heads_first"), *partial_result(shape, torch.bfloat16, device), out, new_lse)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (1, 0, 2, 8), (1, 3, 0, 8)], ids=str)
def test_no_rows(ops, device, shape):
    check_merge(ops, *partial_result(shape, torch.float32, device), *partial_result(shape, torch.float32, device))


@pytest.mark.parametrize("small", [(1, 1, 1, 1), (1, 1, 3, 16), (2, 5, 1, 16)], ids=str)
def test_strides_of_zero(ops, device, small):
    shape = (2, 5, 3, 16)
    out, lse = partial_result(small, torch.float32, device)
    check_merge(ops, out.expand(shape), lse.expand(shape[:3]), *partial_result(shape, torch.float32, device))


def test_any_gap_then_a_third_block(ops, device):
    values = torch.tensor([0, 1e-3, 20, -88, 104, 200, -200, -10000, -10000.5, 1e30, -3e38, 3e38], device=device)
    shape = (1, len(values), len(values), 8)
    first, second = (torch.randn(shape, device=device) for _ in range(2))
    merged = check_merge(ops, first, values[:, None].expand(shape[:3]), second, values.expand(shape[:3]))
    check_merge(ops, *merged, *partial_result(shape, torch.float32, device))


@pytest.mark.parametrize("dim", [8, 5])
@pytest.mark.parametrize("junk", [math.nan, INF])
def test_an_empty_side_is_ignored_whatever_it_holds(ops, device, junk, dim):
    (out, lse), (block_out, block_lse) = (partial_result((1, 3, 2, dim), torch.float32, device) for _ in range(2))
    out[:, 1:], lse[:, 1:] = junk, -INF
    block_out[:, ::2], block_lse[:, ::2] = junk, -INF
    new_out, new_lse = check_merge(ops, out, lse, block_out, block_lse)
    assert_same(new_out, torch.stack([out[:, 0], block_out[:, 1], torch.zeros_like(out[:, 0])], 1))
    assert_same(new_lse, torch.stack([lse[:, 0], block_lse[:, 1], lse[:, 2]], 1))


@pytest.mark.parametrize("poisoned", range(4))
def test_a_real_nan_is_not_hidden(ops, device, poisoned):
    shape = (1, 2, 1, 8)
    inputs = [*partial_result(shape, torch.float32, device), *partial_result(shape, torch.bfloat16, device)]
    inputs[poisoned][:, 0] = math.nan
    new_out, new_lse = torch.zeros(shape, dtype=torch.float16, device=device), torch.zeros(shape[:3], device=device)
    ops.merge(*inputs, new_out, new_lse)
    assert new_out[:, 0].isnan().all() and new_out[:, 1].isfinite().all()
    assert new_lse.isnan().flatten().tolist() == [poisoned % 2 == 1, False]


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (2, lambda tensor: tensor[:, :1], "one 4-D shape"),
        (4, torch.Tensor.double, "fp32, fp16 or bf16"),
        (3, torch.Tensor.half, "each lse must be"),
        (5, lambda tensor: tensor[:, :1], "each lse must be"),
        (1, lambda tensor: tensor.to("meta"), "all tensors on one"),
    ],
)
def test_what_would_corrupt_memory_is_refused(kernel_ops, device, index, spoil, message):
    tensors = [tensor for _ in range(3) for tensor in partial_result((1, 2, 2, 8), torch.float32, device)]
    tensors[index] = spoil(tensors[index])
    with pytest.raises(ValueError, match=message):
        kernel_ops.merge(*tensors)


def test_the_weights_are_right_at_every_gap(ops, device):
    gaps = torch.cat([torch.linspace(-80, 80, 1500), torch.linspace(-2, 2, 500)]).to(device).view(1, -1, 1)
    ones = torch.ones_like(gaps)[..., None]
    weights, _ = check_merge(ops, ones, gaps, 0 * ones, 0 * gaps)
    # A GPU's exp scales its argument in fp32, so a tiny weight's relative error grows with the gap.
    error = (weights[..., 0] / gaps.double().sigmoid() - 1).abs()
    assert (error <= (4 + gaps.abs()) * FP32_EPS).all()
