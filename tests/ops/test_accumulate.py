import itertools

import pytest
import torch

from tests.ops.tensors import DTYPES, LAYOUTS, assert_nothing_around, assert_same, place, random_values, unwritten


def check_accumulate(ops, total, block, result):
    expected = (total.float() + block.float()).to(result.dtype)
    ops.accumulate(total, block, result)
    assert_same(result, expected)
    assert_nothing_around(result)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_mix_of_dtypes(ops, device, dtype):
    shape = (2, 5, 3, 32)
    for block_dtype, result_dtype in itertools.product(DTYPES, DTYPES):
        terms = random_values(shape, dtype, device), random_values(shape, block_dtype, device)
        check_accumulate(ops, *terms, unwritten(shape, result_dtype, device))


@pytest.mark.parametrize("dim", [24, 5])
@pytest.mark.parametrize("turn", range(len(LAYOUTS)))
def test_each_tensor_in_each_layout(ops, device, turn, dim):
    shape = (2, 7, 3, dim)
    total = place(random_values(shape, torch.float32, device), LAYOUTS[turn])
    block = place(random_values(shape, torch.bfloat16, device), LAYOUTS[turn - 1])
    check_accumulate(ops, total, block, unwritten(shape, torch.float16, device, LAYOUTS[turn - 2]))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 19, 3, 128), (1, 2, 1, 2056), (1, 0, 2, 8), (1, 2, 2, 0)], ids=str)
def test_in_place_with_a_broadcast_block(ops, device, shape):
    total = place(random_values(shape, torch.float32, device), "row_slice")
    check_accumulate(ops, total, random_values(shape[2:], torch.bfloat16, device).expand(shape), total)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(ops, device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype).view(1, -1, 1, 128)
    zeros = values.new_zeros(()).expand(values.shape).contiguous()
    check_accumulate(ops, values, zeros, unwritten(values.shape, torch.float32, device))

    limits = torch.finfo(dtype)
    half_step = limits.eps / 2 * torch.exp2(values.double().abs().clamp(min=limits.tiny).log2().floor())
    ties = (values.double() + half_step).float()
    ties[:, 1::4] = ties[:, 1::4].nextafter(zeros[:, 1::4].float())
    ties[:, 3::4] = ties[:, 3::4].nextafter(2 * ties[:, 3::4])
    ties[0, 0, 0, :5] = torch.tensor([65519.996, 65520, 1e10, -3.4e38, 2**-25 + 2**-40])
    check_accumulate(ops, ties, zeros, unwritten(values.shape, dtype, device))
