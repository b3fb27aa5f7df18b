"""Which kernel `auto` takes on each GPU, with each set of libraries."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import cp_kernels
from cp_kernels import Mask
from cp_kernels.blocks import order, registry
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.flash import hub
from tests.blocks.stand_ins import on_machine, standing_in
from tests.cases import Case, check_case
from tests.ranks import run_ranks

A100, H100, B200, RTX_5090 = (8, 0), (9, 0), (10, 0), (12, 0)
FLASH_3, FLASH_4, VARLEN = "flash (flash-attn 3)", "flash (flash-attn 4)", "cudnn (variable-length)"
NEW_TORCH = {"torch_version": "2.15.0", "cudnn_version": 92600}
DOCUMENTS = {"documents": True, "causal": True}


def chosen(capability, facts, installed=(), **machine):
    def why_not(library, request, head_dim):
        return None if f"flash ({library.name})" in installed else "not installed"

    call = KernelRequest(torch.device("cuda", 0), torch.bfloat16, 64, 64, assumed_capability=capability)
    with on_machine(**machine), ExitStack() as stack:
        for kernel in registry.FAMILIES["flash"][:-1]:
            stack.enter_context(mock.patch.object(type(kernel.library), "why_not", why_not))
        return registry.choose("auto", call._replace(**facts)).kernel.name


@pytest.mark.parametrize(
    ("gpu", "facts", "expected"),
    [
        (H100, {}, "cudnn"),
        (H100, {"causal": True, "head_dim": 256, "value_dim": 256}, "cudnn"),
        (H100, {"key_mask": "bool"}, "triton"),
        (H100, {"key_mask": "bool", "few_masked_keys": True}, "cudnn"),
        (H100, {"key_mask": "bool", "few_masked_keys": True, "window": True}, "triton"),
        (H100, {"sdpa_flags": (False, True, True)}, "triton"),
        (H100, {"huge_grid": True}, "triton"),
        (H100, {"dtype": torch.float32}, "native (efficient)"),
        *((H100, {fact: True}, "triton") for fact in ("window", "documents", "bias", "softcap")),
        (B200, {"key_mask": "bool"}, "cudnn"),
        (B200, {"head_dim": 192, "value_dim": 128}, "cudnn"),
        (B200, {"head_dim": 256, "value_dim": 256}, "flash (torch)"),
        (A100, {}, "flash (torch)"),
        (A100, {"key_mask": "additive"}, "cudnn"),
        (RTX_5090, {}, "flash (torch)"),
    ],
)
def test_with_torch_alone(gpu, facts, expected):
    assert chosen(gpu, facts) == expected


@pytest.mark.parametrize(
    ("gpu", "facts", "installed", "expected"),
    [
        (H100, {}, [FLASH_3], FLASH_3),
        (H100, {"key_mask": "bool"}, [FLASH_3], FLASH_3),
        (H100, DOCUMENTS, [FLASH_3, FLASH_4], FLASH_4),
        (H100, {"window": True}, [FLASH_3], FLASH_3),
        (H100, DOCUMENTS | {"sparse": True}, [FLASH_4], "triton"),
        (H100, DOCUMENTS | {"dropout": True}, [FLASH_4], "triton"),
        (H100, DOCUMENTS, ["flash (flash-attn 2)"], "triton"),
        (B200, {}, [FLASH_4], "cudnn"),
        (B200, {"head_dim": 256, "value_dim": 256}, [FLASH_4], FLASH_4),
        (B200, DOCUMENTS, [FLASH_4], FLASH_4),
        (B200, {"window": True}, [FLASH_4], FLASH_4),
        (A100, DOCUMENTS, ["flash (flash-attn 2)"], "triton"),
    ],
)
def test_with_flash_attn(gpu, facts, installed, expected):
    assert chosen(gpu, facts, installed) == expected


def test_an_amd_gpu_is_no_hopper():
    assert chosen((9, 4), DOCUMENTS, [FLASH_3], rocm=True) == "triton"


@pytest.mark.parametrize(
    ("gpu", "facts", "machine", "expected"),
    [
        (H100, {}, NEW_TORCH, VARLEN),
        (B200, {"head_dim": 192, "value_dim": 128}, NEW_TORCH, VARLEN),
        (H100, {"head_dim": 192, "value_dim": 128}, NEW_TORCH, "triton"),
        (H100, {"window": True}, NEW_TORCH, "triton"),
        (H100, {"key_mask": "bool"}, NEW_TORCH, "triton"),
        (H100, {"sdpa_flags": (False, True, True)}, NEW_TORCH, "triton"),
        (H100, {}, NEW_TORCH | {"cudnn_version": 92501}, "triton"),
        (B200, {}, NEW_TORCH | {"torch_version": "2.14.1"}, "triton"),
    ],
)
def test_cudnns_variable_length_call(gpu, facts, machine, expected):
    assert chosen(gpu, DOCUMENTS | facts, **machine) == expected


def test_the_manual_has_the_same_order():
    short = {"flash (flash-attn 4)": "flash-attn 4", "flash (flash-attn 3)": "flash-attn 3"}
    short |= {"flash (flash-attn 2)": "flash-attn 2", "flash (torch)": "torch's flash", "triton": "Triton"}
    short |= {"cudnn": "cuDNN", VARLEN: "cuDNN's variable-length call", "native (efficient)": "memory-efficient"}
    short |= {"native (plain torch)": "plain torch", "native (CPU flash)": "CPU flash"}
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    for row in order.ROWS:
        kernels = ", ".join(short[kernel.name] for kernel in row.kernels)
        assert f"| {row.calls} | {kernels} |" in manual


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"cu_seqlens": [0, 8]}, set()),
        ({"cu_seqlens": [0, 0, 8, 8]}, set()),
        ({"mask": Mask.documents([0, 8]) & Mask.causal()}, set()),
        ({"window": (7, 0)}, set()),
        ({"window": (6, 0)}, {"window"}),
        ({"cu_seqlens": [0, 7, 8]}, {"documents"}),
        ({"mask": Mask.documents([0, 3, 8]) | Mask.rectangles([(0, 8, 0, 1)])}, {"documents"}),
        ({"mask": Mask.blocks([[True, False], [True, True]], 4)}, {"documents", "sparse"}),
    ],
)
def test_a_mask_that_hides_nothing_more_is_plain_causal(options, facts):
    x = torch.randn(1, 8, 1, 8)
    with mock.patch.object(registry, "choose", wraps=registry.choose) as choose:
        out = cp_kernels.attention(x, x, x, causal=True, **options)
    request = choose.call_args.args[1]
    assert {fact for fact in ("window", "documents", "sparse") if getattr(request, fact)} == facts
    assert facts or torch.equal(out, cp_kernels.attention(x, x, x, causal=True))


def test_one_document_must_still_fit():
    x = torch.randn(1, 8, 1, 8)
    with pytest.raises(ValueError, match="cu_seqlens runs from 0 to 7"):
        cp_kernels.attention(x, x, x, cu_seqlens=[0, 7])


def check_head_sizes():
    mla = Case(length=20, heads=2, head_dim=192, value_dim=128, causal=True, dtype=torch.bfloat16, block="flash")
    for name, major, case, expected in [
        ("flash-attn 3 in 2.8.4", 9, mla.but(kv_heads=1), {192, 128}),
        ("flash-attn 3 in 2.8.4", 9, mla.but(head_dim=128, key_mask="bool"), {192, 128}),
        ("flash-attn 4.0.0b43", 9, mla, {192, 128}),
        ("flash-attn 4.0.0b43", 9, mla.but(kv_heads=1), {192}),
        ("flash-attn 4.0.0b43", 10, mla.but(kv_heads=1), {192, 128}),
        ("flash-attn 4.0.0b43", 10, mla.but(head_dim=256, value_dim=256), {256}),
        ("flash-attn 2.8.3", 9, mla, {192}),
    ]:
        with standing_in(name, capability=(major, 0)) as calls:
            check_case(case)
        assert {each[0][3] for call in calls for each in call.shapes if len(each[0]) == 4} == expected, (name, case)


def test_wide_heads_are_padded_only_where_a_library_needs_it():
    run_ranks(1, check_head_sizes)


def check_a_kernel_from_the_hub(folder):
    """A build for the CPU, in the layout of the Hub's, whose interface is a stand-in."""
    import kernels

    variant = folder / "build" / "torch-cpu"
    variant.mkdir(parents=True)
    (variant / "__init__.py").write_text("from . import flash_attn_interface\n")
    (variant / "flash_attn_interface.py").write_text("")
    (variant / "metadata.json").write_text(
        '{"name": "flash-attn3", "id": "_flash_attn3_cpu_0", "version": 1, "license": "none", "python-depends": [], '
        '"backend": {"type": "cpu"}}'
    )
    library, request = registry.FAMILIES["flash"][1].library, KernelRequest(torch.device("cpu"), torch.bfloat16, 16, 16)
    with standing_in("flash-attn 3 in 2.8.4") as calls:
        functions = vars(library.module)
        del library.module
        with mock.patch("cp_kernels.blocks.flash.libraries.import_module", side_effect=ModuleNotFoundError("absent")):
            assert re.search("failed.*absent", library.why_not(request, 16))
            vars(kernels.get_local_kernel(folder).flash_attn_interface).update(functions)
            check_case(Case(block="flash", dtype=torch.bfloat16, causal=True))
            assert registry.choose("flash", request).kernel.name == FLASH_3
    assert {call.backward for call in calls} == {False, True}


def test_flash_attn_from_the_kernels_package(tmp_path):
    if not hasattr(pytest.importorskip("kernels"), "get_loaded_kernels"):
        pytest.skip("this release of kernels keeps no list")
    run_ranks(1, check_a_kernel_from_the_hub, tmp_path)


@pytest.mark.parametrize("modules", [{}, {"kernels": SimpleNamespace()}], ids=["not imported", "the user's own"])
def test_the_kernels_package_is_never_imported(modules):
    with mock.patch.dict(sys.modules):
        sys.modules.pop("kernels", None)
        sys.modules.update(modules)
        assert hub.loaded_module(["flash-attn3"], "flash_attn_interface") is None
        assert sys.modules.get("kernels") is modules.get("kernels")
