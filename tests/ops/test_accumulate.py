import itertools
from functools import reduce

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
    random_values,
    unwritten,
)


def check_accumulate(ops, terms, result):
    """Each addition is fp64's rounded to fp32, which is exactly fp32's, so no error is allowed."""
    expected = reduce(lambda acc, term: (acc.double() + term.double()).float(), terms).to(result.dtype, copy=True)
    inputs = [(term, term.clone()) for term in terms if term is not result]
    ops.accumulate(terms, result)
    assert_same(result, expected)
    assert_nothing_around(result)
    for term, before in inputs:
        assert_same(term, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_mix_of_dtypes(ops, device, dtype):
    shape = (2, 5, 3, 32)
    for block_dtype, result_dtype in itertools.product(DTYPES, DTYPES):
        terms = random_values(shape, dtype, device), random_values(shape, block_dtype, device)
        check_accumulate(ops, terms, unwritten(shape, result_dtype, device))


@pytest.mark.parametrize("dim", [24, 5])
@pytest.mark.parametrize("turn", range(len(LAYOUTS)))
def test_each_tensor_in_each_layout(ops, device, turn, dim):
    shape = (2, 7, 3, dim)
    total = place(random_values(shape, torch.float32, device), LAYOUTS[turn])
    block = place(random_values(shape, torch.bfloat16, device), LAYOUTS[turn - 1])
    check_accumulate(ops, (total, block), unwritten(shape, torch.float16, device, LAYOUTS[turn - 2]))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 19, 3, 128), (1, 2, 1, 2056), (1, 0, 2, 8), (1, 2, 2, 0)], ids=str)
def test_in_place_with_a_broadcast_block(ops, device, shape):
    total = place(random_values(shape, torch.float32, device), "row_slice")
    check_accumulate(ops, (total, random_values(shape[2:], torch.bfloat16, device).expand(shape)), total)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(ops, device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype).view(1, -1, 1, 128)
    zeros = values.new_zeros(()).expand(values.shape).contiguous()
    check_accumulate(ops, (values, zeros), unwritten(values.shape, torch.float32, device))

    limits = torch.finfo(dtype)
    half_step = limits.eps / 2 * torch.exp2(values.double().abs().clamp(min=limits.tiny).log2().floor())
    ties = (values.double() + half_step).float()
    ties[:, 1::4] = ties[:, 1::4].nextafter(zeros[:, 1::4].float())
    ties[:, 3::4] = ties[:, 3::4].nextafter(2 * ties[:, 3::4])
    ties[0, 0, 0, :5] = torch.tensor([65519.996, 65520, 1e10, -3.4e38, 2**-25 + 2**-40])
    check_accumulate(ops, (ties, zeros), unwritten(values.shape, dtype, device))


@pytest.mark.parametrize(("dim", "layouts"), [(24, VECTOR_LAYOUTS), (5, LAYOUTS)], ids=["vectors", "elements"])
@pytest.mark.parametrize("count", COUNTS)
def test_any_number_of_mixed_terms_into_a_new_tensor_or_any_of_them(ops, device, count, dim, layouts):
    shape = (2, 3, 3, dim)
    values = [random_values(shape, in_turn(DTYPES, count + i), device) for i in range(count)]
    for target in range(count + 1):
        terms = [place(each, in_turn(layouts, count + i)) for i, each in enumerate(values)]
        check_accumulate(ops, terms, [*terms, unwritten(shape, in_turn(DTYPES, count), device)][target])


@pytest.mark.parametrize("shape", [(2, 19, 3, 128), (1, 2, 1, 2056), (1, 17, 1, 515), (1, 2, 2, 0)], ids=str)
@pytest.mark.parametrize("count", [1, 8])
def test_many_terms_or_one_at_any_size_with_a_broadcast_term(ops, device, count, shape):
    terms = [random_values(shape, torch.bfloat16, device) for _ in range(count - 1)]
    terms.insert(count // 2, random_values(shape[2:], torch.float16, device).expand(shape))
    check_accumulate(ops, terms, unwritten(shape, torch.bfloat16, device))


@pytest.mark.parametrize("dim", [8, 5])
def test_terms_are_added_in_order_and_rounded_once(ops, device, dim):
    shape = (1, 1, 1, dim)
    for values, expected in (([2**30, 1, -(2**30), 2], 2), ([256, 1, 1, 1, 1], 260), ([-0.0], -0.0)):
        result = unwritten(shape, torch.bfloat16, device)
        ops.accumulate([torch.full_like(result, value) for value in values], result)
        assert_same(result.view(torch.int16), torch.full_like(result, expected).view(torch.int16))


@pytest.mark.parametrize("count", [0, COUNTS.stop])
def test_no_terms_and_too_many_are_refused(kernel_ops, device, count):
    term = torch.zeros(1, 1, 1, 8, device=device)
    with pytest.raises(ValueError, match=f"1 to 8 terms, but got {count}"):
        kernel_ops.accumulate([term] * count, term)
