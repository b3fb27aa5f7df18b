"""The helpers must be able to show the faults that they are there to find."""

import pytest
import torch
import triton
import triton.language as tl

from cp_kernels.triton_kernels.runtime import INTERPRETED, launching_on, rounded
from tests.triton_support.compiler import compile_launches

interpreted = pytest.mark.skipif(not INTERPRETED.value, reason="needs TRITON_INTERPRET=1")


@triton.jit
def _square(matrix, result, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(matrix + offsets)
    tl.store(result + offsets, tl.dot(values, values).to(tl.bfloat16))


@triton.jit
def _round(source, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, rounded(tl.load(source + offsets), tl.bfloat16))


def square(size, **options):
    matrix = torch.randn(size, size).bfloat16()
    result = torch.empty_like(matrix)
    _square[(1,)](matrix, result, size, **options)


@interpreted
def test_rounded_is_right_in_the_interpreter():
    source = torch.randint(-(2**31), 2**31, (4096,), dtype=torch.int32).view(torch.float32)
    source[:6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.inf, torch.nan, 1e-40])
    target = torch.empty_like(source, dtype=torch.bfloat16)
    with launching_on(source.device):
        _round[(1,)](source, target, 4096)
    torch.testing.assert_close(target, source.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("target", "instruction"), [("sm_80", "HMMA"), ("gfx942", "v_mfma")])
def test_a_launch_reports_its_code(target, instruction):
    [launch] = compile_launches(target, square, 32)
    assert (launch.name, launch.grid, launch.spilled_bytes) == ("_square", (1, 1, 1), 0)
    assert launch.registers and launch.count(instruction)


def test_spills_show():
    [launch] = compile_launches("sm_80", square, 64, num_warps=1, maxnreg=32)
    assert launch.spilled_bytes
