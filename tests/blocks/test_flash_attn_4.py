"""The real flash-attn 4, compiled for Hopper and Blackwell from the calls that our adapter makes.

With no GPU it only compiles, on fake tensors. The stand-in then computes the values, which must have the same shapes.
"""

import inspect
import os
import site
import sys
import warnings
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from cp_kernels.blocks.flash.libraries import BEST_FIRST
from tests.blocks import stand_ins
from tests.blocks.flash_signatures import RELEASES
from tests.cases import Case, check_case
from tests.marks import extended, slow
from tests.ranks import run_ranks

FOLDER = Path(sys.prefix, "flash-attn-4")  # where the Makefile installs it
RELEASE = "flash-attn 4.0.0b43"
MODULE, SIGNATURES = RELEASES[RELEASE]

DENSE = Case(length=300, batch=1, heads=2, head_dim=64, dtype=torch.bfloat16, block="flash")
CAUSAL = DENSE.but(causal=True)
DOCUMENTS = CAUSAL.but(cu_seqlens=(0, 40, 300))
MLA = CAUSAL.but(head_dim=192, value_dim=128)
# Each case, with the head sizes that reach the library on Hopper and on Blackwell.
KINDS = {
    "dense with sinks": (DENSE.but(sinks=True), (64, 64), (64, 64)),
    "causal, heads of 192 and 128": (MLA, (192, 128), (192, 128)),
    "window, heads of 256": (CAUSAL.but(window=(100, 0), head_dim=256), (256, 256), (256, 256)),
    "documents with a softcap and grouped heads": (DOCUMENTS.but(softcap=2.0, kv_heads=1), (64, 64), (64, 64)),
}
FURTHER_KINDS = {
    "grouped heads of 192 and 128": (MLA.but(kv_heads=1), (192, 192), (192, 128)),
    "heads of 160": (DENSE.but(head_dim=160), (160, 160), (256, 256)),
    "compacted keys in fp16": (DENSE.but(key_mask="bool", dtype=torch.float16, head_dim=72), (72, 72), (72, 72)),
    "a mask channel": (CAUSAL.but(key_mask="bool", head_dim=128), (192, 128), (192, 128)),
    "a mask channel and grouped heads": (CAUSAL.but(key_mask="bool", head_dim=128, kv_heads=1), (136, 136), (192, 128)),
    "windowed documents": (DOCUMENTS.but(causal=False, window=(30, 50), strides="fused"), (64, 64), (64, 64)),
    "documents, heads of 256": (DOCUMENTS.but(head_dim=256, kv_heads=1, softcap=2.0), (256, 256), (256, 256)),
    "seven heads a group": (DOCUMENTS.but(heads=7, kv_heads=1, head_dim=128), (128, 128), (128, 128)),
}


def import_for(major):
    """The real interface, and the list that gets the class name of each kernel that it compiles."""
    assert FOLDER.is_dir(), f"{FOLDER} is missing; `make test-extended` installs it"
    site.addsitedir(FOLDER)
    os.environ.update(FLASH_ATTENTION_ARCH=f"sm_{major}0", CUTE_DSL_ARCH=f"sm_{major}0a", FLASH_ATTENTION_NUM_SMS="132")
    warnings.simplefilter("ignore")  # of its own dependencies
    cute, compiled = import_module("cutlass.cute"), []
    interface, real_compile = import_module(MODULE), cute.compile

    def recording(kernel, *args, **kwargs):
        result = real_compile(kernel, *args, **kwargs)
        compiled.append(type(kernel).__name__)
        return result

    cute.compile = recording
    hardware = import_module("cutlass.utils").HardwareInfo  # which would ask the driver
    hardware.__init__, hardware.get_device_multiprocessor_count = lambda *_: None, lambda _: 132
    torch.cuda.current_device = lambda: 0
    return interface, compiled


def compiling_first(real, stand_in, head_dims):
    def fake(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    def call(**arguments):
        head_dims.add((arguments["q"].shape[-1], arguments["v"].shape[-1]))
        with FakeTensorMode():
            described = real(**tree_map_only(torch.Tensor, fake, arguments))
        results = stand_in(**arguments)
        for result, description in zip(results, described, strict=False):
            assert result is None or (result.shape, result.dtype) == (description.shape, description.dtype)
        return results

    call.__signature__ = inspect.signature(real)
    return call


def check_kinds(major, kinds, deterministic=False):
    (interface, compiled), head_dims = import_for(major), set()
    torch.use_deterministic_algorithms(deterministic)
    for name, listed in SIGNATURES.items():
        assert list(inspect.signature(getattr(interface, name)).parameters) == listed.replace("|", "").split()
    with stand_ins.standing_in(RELEASE, capability=(major, 0)):
        module = BEST_FIRST[0].module
        both = {
            name: compiling_first(getattr(interface, name), getattr(module, name), head_dims) for name in SIGNATURES
        }
        with mock.patch.multiple(module, **both):
            for name, (case, *expected) in kinds.items():
                check_case(case)
                assert head_dims == {expected[major - 9]}, (name, head_dims)
                assert {f"FlashAttention{way}Sm{major}0" for way in ("Forward", "Backward")} <= set(compiled), (
                    name,
                    compiled,
                )
                head_dims.clear()
                compiled.clear()
                for function in SIGNATURES:  # or two kinds might share a kernel
                    getattr(interface, function).compile_cache.clear()


@pytest.mark.parametrize("major", [*extended(9), *slow(10)], ids=["Hopper", "Blackwell"])
def test_each_kind_of_call_compiles(major):
    run_ranks(1, check_kinds, major, KINDS, timeout=580)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("major", [9, 10], ids=["Hopper", "Blackwell"])
def test_further_kinds_compile(major, deterministic):
    run_ranks(1, check_kinds, major, KINDS if deterministic else FURTHER_KINDS, deterministic, timeout=580)
