"""The Triton kernels, compiled for real GPUs through their real launchers."""

import re

import pytest
import torch

from tests.ops.test_copies import gathers, records
from tests.triton_support.compiler import NVIDIA_TARGETS, compile_launches


def triton_ops():
    from cp_kernels.ops.triton_ops import TritonOps

    return TritonOps("meta")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def merge(tokens=100, dim=128, out_dtype=torch.float32, new_dtype=torch.float32, start=0):
    out, new_out = (empty(2, start + tokens, 3, dim, dtype=dtype)[:, start:] for dtype in (out_dtype, new_dtype))
    lse = empty(2, 3, start + tokens, dtype=torch.float32).transpose(1, 2)[:, start:]
    triton_ops().merge(out, lse, empty(2, 3, tokens, dim).transpose(1, 2), lse, new_out, lse)


def accumulate(tokens=100, dim=128, result_dtype=torch.float32):
    shape = (2, tokens, 3, dim)
    triton_ops().accumulate(empty(*shape, dtype=torch.float32), empty(*shape), empty(*shape, dtype=result_dtype))


def copies(tokens=100):
    ops, tensors = triton_ops(), [empty(2, tokens, 3, 128), empty(2, tokens, 3, 1, dtype=torch.bool)]
    for packing in (records(tensors, [(0, 1, 3)] * 2), gathers(tensors, (0, tokens))):
        ops.pack(tensors, packing, empty(packing.size, dtype=torch.uint8))
        ops.unpack(empty(packing.size, dtype=torch.uint8), packing, tensors)
    ops.dense(tensors[0].transpose(0, 2))


def typical_sums():
    merge()
    merge(out_dtype=torch.bfloat16, new_dtype=torch.bfloat16, dim=72)
    accumulate()
    accumulate(result_dtype=torch.bfloat16, dim=64)


def many_lengths():
    for tokens in (1, 2, 16, 17, 1024, 4099, 2**24):
        merge(tokens, start=tokens % 5)
        accumulate(tokens)
        copies(tokens)


def access_widths(launch, instruction):
    return re.findall(rf"\b{instruction}\.E\S*?(?:\.[US]?(\d+))?(?:\.[A-Z]+)* ", launch.assembly)


@pytest.mark.parametrize("target", NVIDIA_TARGETS)
def test_sums_move_their_tensors_in_128_bits_and_do_not_spill(target):
    launches = compile_launches(target, typical_sums)
    assert [launch.name for launch in launches] == ["merge_kernel"] * 2 + ["accumulate_kernel"] * 2
    for launch in launches:
        widths = {"128", ""} if launch.name == "merge_kernel" else {"128"}  # an lse is 32 bits, which has no suffix
        assert set(access_widths(launch, "LDG")) == set(access_widths(launch, "STG")) == widths
        assert access_widths(launch, "LDG").count("") <= 2 * access_widths(launch, "LDG").count("128")
        assert launch.spilled_bytes == 0


@pytest.mark.parametrize("target", NVIDIA_TARGETS)
def test_each_copy_is_one_launch_with_128_bit_accesses_and_no_spills(target):
    launches = compile_launches(target, copies)
    assert len(launches) == 5
    for launch in launches:
        assert "128" in access_widths(launch, "LDG") and "128" in access_widths(launch, "STG")
        assert launch.spilled_bytes == 0


def test_a_new_length_compiles_nothing():
    kernels = {(launch.name, launch.hash) for launch in compile_launches("sm_90", many_lengths)}
    assert sorted(name for name, _ in kernels) == ["accumulate_kernel", "copy_kernel", "merge_kernel"]


@pytest.mark.parametrize("dim", [1, 5, 2051])
def test_odd_head_sizes_do_not_spill(dim):
    [launch] = compile_launches("sm_90", merge, dim=dim)
    assert launch.spilled_bytes == 0


@pytest.mark.parametrize("function", [merge, copies])
def test_amd_compiles_too(function):
    for launch in compile_launches("gfx942", function):
        assert launch.spilled_bytes == 0 and launch.count("load_dwordx4") and launch.count("store_dwordx4")
