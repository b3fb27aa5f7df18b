import itertools
import math

import pytest
import torch

from tests.ops.tensors import (
    COUNTS,
    DTYPES,
    LAYOUTS,
    VECTOR_LAYOUTS,
    assert_nothing_around,
    assert_same,
    in_turn,
    place,
    unwritten,
)

INF = math.inf
FP32_EPS = torch.finfo(torch.float32).eps


def partial_result(shape, dtype, device):
    return torch.randn(shape).to(device, dtype), 3 * torch.randn(shape[:3]).to(device)


def mixed_partials(shape, count, device):
    return [partial_result(shape, in_turn(DTYPES, count + i), device) for i in range(count)]


def check_merge(ops, partials, new_out=None, new_lse=None):
    """Merge (out, lse) pairs, and compare with fp64: allow fp32 arithmetic's error plus one rounding to the nearest."""
    given_outs, given_lses = zip(*partials, strict=True)
    out = given_outs[0]
    new_out = unwritten(out.shape, torch.float32, out.device) if new_out is None else new_out
    new_lse = unwritten(out.shape[:3], torch.float32, out.device) if new_lse is None else new_lse
    lses = torch.stack(given_lses).double()
    outs = torch.stack([each.double() for each in given_outs])
    terms = (outs * lses.softmax(0)[..., None]).masked_fill((lses == -INF)[..., None], 0)
    inputs = [(tensor, tensor.clone()) for tensor in given_outs + given_lses if tensor is not new_out]

    ops.merge(given_outs, given_lses, new_out, new_lse)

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
    for merged in (check_merge(ops, blocks), check_merge(ops, [check_merge(ops, blocks[:2]), blocks[2]])):
        torch.testing.assert_close(merged, (scores.softmax(-1) @ value, scores.logsumexp(-1)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_mix_of_dtypes(ops, device, dtype):
    shape = (2, 5, 3, 32)
    for block_dtype, new_dtype in itertools.product(DTYPES, DTYPES):
        partials = partial_result(shape, dtype, device), partial_result(shape, block_dtype, device)
        check_merge(ops, partials, unwritten(shape, new_dtype, device))


@pytest.mark.parametrize("dim", [24, 5])
@pytest.mark.parametrize("turn", range(len(LAYOUTS)))
def test_each_tensor_in_each_layout(ops, device, turn, dim):
    shape = (2, 7, 3, dim)
    tensors = [*partial_result(shape, torch.float32, device), *partial_result(shape, torch.bfloat16, device)]
    tensors += [unwritten(shape, torch.float16, device), unwritten(shape[:3], torch.float32, device)]
    tensors = [place(tensor, in_turn(LAYOUTS, turn - i // 2 - 3 * (i % 2))) for i, tensor in enumerate(tensors)]
    check_merge(ops, [tensors[:2], tensors[2:4]], *tensors[4:])


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (2, 19, 3, 128), (3, 50, 2, 1), (1, 9, 5, 72), (1, 2, 1, 2056), (1, 3, 1, 2051), (2, 3, 2, 0)],
    ids=str,
)
@pytest.mark.parametrize("count", [2, 3])
def test_in_place_at_any_size(ops, device, shape, count):
    out, lse = partial_result(shape, torch.float32, device)
    out, new_lse = place(out, "row_slice"), unwritten(shape[:3], torch.float32, device, "heads_first")
    blocks = [partial_result(shape, torch.bfloat16, device) for _ in range(count - 1)]
    check_merge(ops, [(out, place(lse, "heads_first")), *blocks], out, new_lse)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (1, 0, 2, 8), (1, 3, 0, 8)], ids=str)
def test_no_rows(ops, device, shape):
    check_merge(ops, mixed_partials(shape, 2, device))


@pytest.mark.parametrize("small", [(1, 1, 1, 1), (1, 1, 3, 16), (2, 5, 1, 16)], ids=str)
def test_strides_of_zero(ops, device, small):
    shape = (2, 5, 3, 16)
    out, lse = partial_result(small, torch.float32, device)
    check_merge(ops, [(out.expand(shape), lse.expand(shape[:3])), partial_result(shape, torch.float32, device)])


def test_any_gap_then_a_third_block(ops, device):
    values = torch.tensor([0, 1e-3, 20, -88, 104, 200, -200, -10000, -10000.5, 1e30, -3e38, 3e38], device=device)
    shape = (1, len(values), len(values), 8)
    first, second = (torch.randn(shape, device=device) for _ in range(2))
    merged = check_merge(ops, [(first, values[:, None].expand(shape[:3])), (second, values.expand(shape[:3]))])
    check_merge(ops, [merged, partial_result(shape, torch.float32, device)])


@pytest.mark.parametrize("dim", [8, 5])
@pytest.mark.parametrize("junk", [math.nan, INF])
def test_an_empty_side_is_ignored_whatever_it_holds(ops, device, junk, dim):
    (out, lse), (block_out, block_lse) = (partial_result((1, 3, 2, dim), torch.float32, device) for _ in range(2))
    out[:, 1:], lse[:, 1:] = junk, -INF
    block_out[:, ::2], block_lse[:, ::2] = junk, -INF
    new_out, new_lse = check_merge(ops, [(out, lse), (block_out, block_lse)])
    assert_same(new_out, torch.stack([out[:, 0], block_out[:, 1], torch.zeros_like(out[:, 0])], 1))
    assert_same(new_lse, torch.stack([lse[:, 0], block_lse[:, 1], lse[:, 2]], 1))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("in_lse", [False, True])
def test_a_real_nan_is_not_hidden(ops, device, in_lse, count):
    shape = (1, count + 1, 2, 8)
    outs, lses = zip(*mixed_partials(shape, count, device), strict=True)
    for i in range(count):
        lses[i][:, :count, 1] = -INF  # in this head, the NaN's term is the only one
        lses[i][:, i, 1] = 0
        (lses if in_lse else outs)[i][:, i] = math.nan
    new_out, new_lse = torch.zeros(shape, dtype=torch.float16, device=device), torch.zeros(shape[:3], device=device)
    ops.merge(outs, lses, new_out, new_lse)
    assert new_out[:, :count].isnan().all() and new_out[:, count].isfinite().all()
    assert (new_lse[:, :count].isnan() == in_lse).all() and new_lse[:, count].isfinite().all()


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
        kernel_ops.merge(tensors[0:4:2], tensors[1:4:2], *tensors[4:])


def test_the_weights_are_right_at_every_gap(ops, device):
    gaps = torch.cat([torch.linspace(-80, 80, 1500), torch.linspace(-2, 2, 500)]).to(device).view(1, -1, 1)
    ones = torch.ones_like(gaps)[..., None]
    weights, _ = check_merge(ops, [(ones, gaps), (0 * ones, 0 * gaps)])
    # A GPU's exp scales its argument in fp32, so a tiny weight's relative error grows with the gap.
    error = (weights[..., 0] / gaps.double().sigmoid() - 1).abs()
    assert (error <= (4 + gaps.abs()) * FP32_EPS).all()


@pytest.mark.parametrize(("dim", "layouts"), [(24, VECTOR_LAYOUTS), (5, LAYOUTS)], ids=["vectors", "elements"])
@pytest.mark.parametrize("count", COUNTS)
def test_any_number_of_mixed_terms_into_a_new_tensor_or_any_of_them(ops, device, count, dim, layouts):
    shape = (2, 3, 3, dim)
    outs, lses = zip(*mixed_partials(shape, count, device), strict=True)
    lses = [place(lse, in_turn(LAYOUTS, i)) for i, lse in enumerate(lses)]
    for target in range(count + 1):
        terms = [place(out, in_turn(layouts, count + i)) for i, out in enumerate(outs)]
        new_out = [*terms, unwritten(shape, in_turn(DTYPES, count), device)][target]
        check_merge(ops, zip(terms, lses, strict=True), new_out)


@pytest.mark.parametrize("dim", [8, 5])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_every_set_of_empty_terms(ops, device, count, dim):
    partials, tokens = mixed_partials((1, 2**count, 1, dim), count, device), torch.arange(2**count, device=device)
    for i, (out, lse) in enumerate(partials):
        empty = tokens & 2**i == 0
        out[:, empty], lse[:, empty] = math.nan, -INF
    new_out, new_lse = check_merge(ops, partials)
    assert (new_out[:, 0] == 0).all() and (new_lse[:, 0] == -INF).all()
    for i, (out, lse) in enumerate(partials):  # a term that is alone in its row is copied
        assert_same((new_out[:, 2**i], new_lse[:, 2**i]), (out[:, 2**i].float(), lse[:, 2**i]))


@pytest.mark.parametrize("count", COUNTS)
def test_terms_of_equal_weight_give_their_mean(ops, device, count):
    out, lse = partial_result((1, 2, 2, 8), torch.float32, device)
    check_merge(ops, [(out + i, lse) for i in range(count)])


@pytest.mark.parametrize("count", [1, 2, 8])
def test_a_term_with_an_infinite_lse_wins(ops, device, count):
    shape = (1, count, 1, 8)
    outs, lses = zip(*mixed_partials(shape, count, device), strict=True)
    for i in range(count):
        lses[i][:, i] = INF
    new_out, new_lse = unwritten(shape, torch.float32, device), unwritten(shape[:3], torch.float32, device)
    ops.merge(outs, lses, new_out, new_lse)
    assert_same(new_out, torch.stack([outs[i][:, i].float() for i in range(count)], 1))
    assert (new_lse == INF).all()


@pytest.mark.parametrize(
    ("outs", "lses", "message"), [(0, 0, "1 to 8 terms"), (9, 9, "1 to 8 terms"), (3, 2, "one lse")]
)
def test_a_wrong_number_of_terms_is_refused(kernel_ops, device, outs, lses, message):
    out, lse = partial_result((1, 2, 2, 8), torch.float32, device)
    with pytest.raises(ValueError, match=message):
        kernel_ops.merge([out] * outs, [lse] * lses, out, torch.empty_like(lse))
