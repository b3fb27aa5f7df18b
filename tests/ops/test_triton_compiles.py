"""The Triton kernels, compiled for real GPUs through their real launchers."""

import re

import pytest
import torch

from tests.marks import all_extended_but
from tests.ops.sass import late_loads
from tests.ops.test_copies import gathers, records
from tests.triton_support.compiler import NVIDIA_TARGETS, compile_launches

FP32, BF16 = torch.float32, torch.bfloat16


def triton_ops():
    from cp_kernels.ops.triton_ops import TritonOps

    return TritonOps("meta")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def merge(tokens=100, dim=128, dtypes=(FP32, BF16), new_dtype=FP32, start=0):
    out, new_out = (empty(2, start + tokens, 3, dim, dtype=dtype)[:, start:] for dtype in (dtypes[0], new_dtype))
    blocks = [empty(2, 3, tokens, dim, dtype=dtype).transpose(1, 2) for dtype in dtypes[1:]]
    lse = empty(2, 3, start + tokens, dtype=FP32).transpose(1, 2)[:, start:]
    triton_ops().merge([out, *blocks], [lse] * len(dtypes), new_out, lse)


def accumulate(tokens=100, dim=128, dtypes=(FP32, BF16), result_dtype=FP32):
    shape = (2, tokens, 3, dim)
    triton_ops().accumulate([empty(*shape, dtype=dtype) for dtype in dtypes], empty(*shape, dtype=result_dtype))


def copies(tokens=100):
    ops, tensors = triton_ops(), [empty(2, tokens, 3, 128), empty(2, tokens, 3, 1, dtype=torch.bool)]
    for packing in (records(tensors, [(0, 1, 3)] * 2), gathers(tensors, (0, tokens))):
        ops.pack(tensors, packing, empty(packing.size, dtype=torch.uint8))
        ops.unpack(empty(packing.size, dtype=torch.uint8), packing, tensors)
    ops.dense(tensors[0].transpose(0, 2))


def typical_sums():
    merge()
    merge(dtypes=[BF16] * 2, new_dtype=BF16, dim=72)
    merge(dtypes=[BF16] * 3, new_dtype=BF16)
    merge(dtypes=[BF16] * 8, new_dtype=BF16)
    accumulate()
    accumulate(result_dtype=BF16, dim=64)
    accumulate(dtypes=[BF16] * 8, result_dtype=BF16)
    accumulate(dtypes=[FP32] * 8)


def many_lengths():
    for tokens in (1, 2, 16, 17, 1024, 4099, 2**24):
        merge(tokens, start=tokens % 5)
        merge(tokens, dtypes=[BF16] * 3, new_dtype=BF16, start=tokens % 5)
        accumulate(tokens)
        accumulate(tokens, dtypes=[BF16] * 8, result_dtype=BF16)
        copies(tokens)


def access_widths(launch, instruction):
    return re.findall(rf"\b{instruction}\.E\S*?(?:\.[US]?(\d+))?(?:\.[A-Z]+)* ", launch.assembly)


@pytest.mark.extended
@pytest.mark.parametrize("target", NVIDIA_TARGETS)
def test_sums_move_their_tensors_in_128_bits_with_all_loads_in_flight_and_do_not_spill(target):
    launches = compile_launches(target, typical_sums)
    assert [launch.name for launch in launches] == ["merge_kernel"] * 4 + ["accumulate_kernel"] * 4
    for launch in launches:
        widths = {"128", ""} if launch.name == "merge_kernel" else {"128"}  # an lse is 32 bits, which has no suffix
        assert set(access_widths(launch, "LDG")) == set(access_widths(launch, "STG")) == widths
        assert access_widths(launch, "LDG").count("") <= 2 * access_widths(launch, "LDG").count("128")
        assert late_loads(launch.assembly) == 0
        assert launch.spilled_bytes == 0


@pytest.mark.parametrize("target", all_extended_but(NVIDIA_TARGETS, "sm_90"))
def test_each_copy_is_one_launch_with_128_bit_accesses_and_no_spills(target):
    launches = compile_launches(target, copies)
    assert len(launches) == 5
    for launch in launches:
        assert "128" in access_widths(launch, "LDG") and "128" in access_widths(launch, "STG")
        assert launch.spilled_bytes == 0


def test_a_new_length_compiles_nothing():
    kernels = {(launch.name, launch.hash) for launch in compile_launches("sm_90", many_lengths)}
    assert sorted(name for name, _ in kernels) == ["accumulate_kernel"] * 2 + ["copy_kernel"] + ["merge_kernel"] * 2


@pytest.mark.extended
@pytest.mark.parametrize("dim", [1, 5, 2051])
@pytest.mark.parametrize("dtypes", [(FP32, BF16), [FP32] * 8], ids=["2", "8"])
def test_odd_head_sizes_do_not_spill(dim, dtypes):
    [launch] = compile_launches("sm_90", merge, dim=dim, dtypes=dtypes)
    assert launch.spilled_bytes == 0


@pytest.mark.parametrize("dim", [16, 128])
def test_the_largest_merge_does_not_spill(dim):
    [launch] = compile_launches("sm_90", merge, dim=dim, dtypes=[FP32] * 8)
    assert launch.spilled_bytes == 0


@pytest.mark.parametrize("function", [merge, copies])
def test_amd_compiles_too(function):
    for launch in compile_launches("gfx942", function):
        assert launch.spilled_bytes == 0 and launch.count("load_dwordx4") and launch.count("store_dwordx4")
