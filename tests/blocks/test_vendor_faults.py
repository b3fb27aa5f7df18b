"""The guards against the vendors' known faults. The stand-ins have those faults, and fail without the guards."""

import os
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cp_kernels
from cp_kernels.blocks import cudnn, cudnn_faults, registry
from cp_kernels.blocks.aten import efficient
from cp_kernels.blocks.contract import KernelRequest, Keys, Scoring
from cp_kernels.blocks.cudnn_faults import Fault, safe_parts
from cp_kernels.blocks.flash import libraries
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.ops import select_ops
from cp_kernels.plan.block import tight
from cp_kernels.runtime import programs
from tests import cases
from tests.blocks import suite
from tests.blocks.flash_signatures import RELEASES
from tests.blocks.stand_ins import on_machine, standing_in
from tests.cases import Case, check_case
from tests.ranks import make_mesh, run_ranks

CPU = torch.device("cpu")
CUDNN = Case(block="cudnn", dtype=torch.bfloat16, heads=2, kv_heads=1)
HALF_TILES = [
    CUDNN.but(length=64),
    CUDNN.but(length=37, kv_length=704, strides="fused", value_dim=8, dtype=torch.float16),
    CUDNN.but(length=128, kv_length=2112, batch=1),
    CUDNN.but(length=37, kv_length=2112, key_mask="additive_per_head", dtype=torch.float16),
    CUDNN.but(length=192, causal=True, key_mask="left_padding", strides="heads_first"),
    CUDNN.but(length=37, kv_length=192, bias=(True, True), head_dim=12),
    CUDNN.but(length=64, window=(9, 4)),
]
PARTIAL_TILES = [
    CUDNN.but(length=131, causal=True),
    CUDNN.but(length=37, kv_length=128),
    CUDNN.but(length=2, kv_length=2049),
]


def unguarded():
    return mock.patch.object(cudnn_faults, "safe_parts", return_value=())


@contextmanager
def giving_nan(name):
    with pytest.raises(AssertionError, match=f"errors over their limits.*'{name}': nan"):
        yield


def check_guarded(version, some_cases):
    with standing_in("cudnn", cudnn_version=version):
        for case in some_cases:
            check_case(case)  # the limits are tighter with ordinary logits
            with suite.low_logits():
                check_case(case)
                with unguarded(), giving_nan("dq"):
                    check_case(case)


def test_half_a_tile_of_keys():
    run_ranks(1, check_guarded, 92000, HALF_TILES)


def test_partial_tiles_on_old_cudnn():
    run_ranks(1, check_guarded, 91002, [*HALF_TILES, *PARTIAL_TILES])


def check_avoiding_recompilation():
    os.environ["TORCH_CUDNN_SDPA_AVOID_RECOMPILE"] = "1"
    with standing_in("cudnn"):
        for case in (
            CUDNN,
            CUDNN.but(causal=True),
            CUDNN.but(strides="fused"),
            CUDNN.but(key_mask="bool"),
            HALF_TILES[0],
        ):
            check_case(case)
        unguarded = mock.patch.object(cudnn_faults, "reads_lse_by_token", return_value=False)
        with unguarded, pytest.raises(AssertionError, match="errors over their limits"):
            check_case(CUDNN)


def test_torchs_switch_to_avoid_recompiling():
    run_ranks(1, check_avoiding_recompilation)


def check_offsets_that_overflow():
    """With the limit brought down, from 2^31 elements to 24 rows of these heads."""
    base, limit = Case(block="native", heads=2, kv_heads=1, length=61), 24 * 32
    some_cases = [
        base.but(dtype=torch.bfloat16),
        base.but(causal=True, key_mask="left_padding", strides="fused"),
        base.but(length=20, kv_length=49, sinks=True),
        base.but(window=(30, 5)),
        base.but(length=40, heads=1, head_dim=8, bias=(True, False)),  # only the bias is too large
    ]
    with standing_in("efficient"), mock.patch("tests.blocks.stand_ins.LARGEST_OFFSET", limit):
        for case in some_cases:
            with mock.patch.object(efficient, "_MOST_ELEMENTS", limit):
                check_case(case)
            with pytest.raises(AssertionError, match="an offset overflows"):
                check_case(case)


def test_the_efficient_kernel_gets_a_large_block_in_parts():
    run_ranks(1, check_offsets_that_overflow)


@pytest.mark.extended
@pytest.mark.parametrize(("tokens", "calls"), [(2**19 - 1, 1), (2**19 + 300, 3)])
def test_a_block_is_cut_from_2_to_the_31_elements(tokens, calls):
    x = torch.empty(1, tokens, 32, 128, dtype=torch.bfloat16, device="meta")
    inputs = BlockInputs.of(x, Keys(x, x), tight(0, tokens, 0, tokens, -tokens, 0), Scoring(0.1))
    with mock.patch.object(efficient.KERNEL, "run_forward", wraps=efficient.KERNEL.run_forward) as run:
        out, _ = efficient.KERNEL.forward(inputs, select_ops("torch", CPU))
    assert out.shape == x.shape and run.call_count == calls
    assert all(tensor.numel() < 2**31 for call in run.call_args_list for tensor in call.args[0][:3])


def check_ranks_that_differ():
    """Rank 0 has 64 keys and rank 1 has 63, and their libraries differ too."""
    mesh, rank = make_mesh(2, 1), torch.distributed.get_rank()
    for versions, case in product([(92000, 92000), (91002, 92600)], [CUDNN, CUDNN.but(causal=True, key_mask="bool")]):
        with standing_in("cudnn", cudnn_version=versions[rank]), suite.low_logits():
            for schedule in ("ring", "staged"):
                check_case(case.but(length=127, schedule=schedule), mesh)
            with unguarded(), giving_nan("dq"):
                check_case(case.but(length=128, schedule="ring"), mesh)


def test_no_rank_refuses_alone():
    run_ranks(2, check_ranks_that_differ)


def check_one_query():
    case = CUDNN.but(length=1, kv_length=128)
    with standing_in("cudnn", cudnn_version=92600), suite.low_logits():
        check_case(case)
        with mock.patch.object(cudnn.KERNEL, "is_too_thin", return_value=False), giving_nan("dk"):
            check_case(case)


def test_one_query():
    run_ranks(1, check_one_query)


@pytest.mark.parametrize(
    ("torch_version", "version", "capability", "fault"),
    [
        ("2.10.0", 91002, (8, 0), Fault.PARTIAL_TILE),
        ("2.10.0", 91500, (10, 0), Fault.PARTIAL_TILE),
        ("2.9.1", 92600, (9, 0), Fault.PARTIAL_TILE),
        ("2.13.0", None, (9, 0), Fault.PARTIAL_TILE),
        ("2.10.0+cu130", 91501, (9, 0), Fault.HALF_KEY_TILE),
        ("2.13.0", 92501, (9, 0), Fault.HALF_KEY_TILE),
        ("2.13.0", 92000, (10, 0), None),
        ("2.13.0", 92600, (9, 0), None),
    ],
)
def test_which_machine_has_which_fault(torch_version, version, capability, fault):
    with on_machine(version, capability, torch_version=torch_version):
        assert cudnn_faults.fault_on(CPU) is fault


def test_a_version_that_cannot_be_read_counts_as_old():
    with on_machine(), mock.patch("torch.backends.cudnn.version", side_effect=RuntimeError("incompatibility")):
        assert cudnn_faults.fault_on(CPU) is Fault.PARTIAL_TILE


@pytest.mark.parametrize("fault", Fault)
def test_guards_touch_only_unsafe_shapes_and_add_at_most_a_tile(fault):
    def is_safe(queries, keys, only_causal):
        if fault is Fault.PARTIAL_TILE:
            return queries % 128 == keys % 128 == 0
        return only_causal or keys % 128 != 64

    for keys, queries, biased in product(range(2, 2400), (100, 256, None), (False, True)):
        causal, queries = queries is None, queries or keys
        parts = safe_parts(fault, queries, keys, causal, biased)
        assert bool(parts) != is_safe(queries, keys, causal and not biased)
        assert not safe_parts(None, queries, keys, causal, biased)
        if parts:
            assert all(is_safe(part.padded_queries, part.padded_keys, False) for part in parts)
            assert [0, *(part.k_stop for part in parts)] == [*(part.k_start for part in parts), keys]
            assert sum(part.padded_keys for part in parts) < keys + 128 and parts[0].padded_queries < queries + 128
            if not (causal or biased) and keys > 2048:  # a bias would slow all of the block
                assert parts[0].padded_keys == parts[0].k_stop


def check_deterministic_wide_heads():
    release = next(name for name, (module, _) in RELEASES.items() if module == "flash_attn_interface")
    request = KernelRequest(CPU, torch.bfloat16, 200, 200, deterministic=True)
    torch.use_deterministic_algorithms(True)
    with standing_in(release):
        with (
            mock.patch.object(libraries.FlashAttention3, "why_not", libraries.Package.why_not),
            pytest.raises(AssertionError, match="no deterministic backward"),
        ):
            check_case(Case(block="flash", dtype=torch.bfloat16, head_dim=200))
        programs.forget()
        check_case(Case(block="flash", dtype=torch.bfloat16, head_dim=192))
        for facts, expected in [
            ({}, "torch"),
            ({"head_dim": 192, "value_dim": 192, "causal": True, "key_mask": "bool"}, "torch"),  # the mask widens it
            ({"training": False}, "flash-attn 3"),
            ({"deterministic": False}, "flash-attn 3"),
        ]:
            assert registry.choose("flash", request._replace(**facts)).kernel.name == f"flash ({expected})"


def test_flash_attn_3_is_passed_over_for_deterministic_wide_heads():
    run_ranks(1, check_deterministic_wide_heads)


@pytest.mark.parametrize(
    ("lacks", "abilities"),
    [("", 3), (" config", 2), (" learnable_sink config", 1), (" dlse learnable_sink config", 0)],
    ids=["b40", "b26", "b5", "b4"],
)
def test_early_betas_of_flash_attn_4_are_passed_over(lacks, abilities):
    name, library = "flash-attn 4.0.0b43", libraries.BEST_FIRST[0]
    functions = RELEASES[name][1]
    earlier = mock.patch.dict(functions, _flash_attn_bwd=functions["_flash_attn_bwd"].removesuffix(lacks))
    with earlier, standing_in(name):
        for index, (softcap, size) in enumerate([(False, 64), (True, 64), (False, 256)]):
            reason = library.why_not(KernelRequest(CPU, torch.bfloat16, size, size, softcap=softcap), size)
            assert reason is None if index < abilities else "upgrade it" in reason


def check_rocm():
    flash = {"block": "flash", "dtype": torch.bfloat16}
    with standing_in("torch flash", rocm=True):
        for case in cases.KEY_MASKS:
            if not case.window:
                suite.check_or_refused(case.but(**flash), None, has_softcap=False)
        with mock.patch.object(libraries.TorchFlash, "takes_lengths", True), pytest.raises(RuntimeError, match="size"):
            check_case(Case(key_mask="bool", **flash))
        with pytest.raises(ValueError, match="ignore a window"):
            check_case(Case(window=(3, 2), **flash))
        with (
            mock.patch.object(libraries.TorchFlash, "why_not", return_value=None),
            pytest.raises(AssertionError, match="errors over their limits"),
        ):
            check_case(Case(window=(3, 2), **flash))


def test_torch_flash_on_rocm():
    run_ranks(1, check_rocm)


def check_a_masked_tile_without_scaling():
    """T5 has a scale of 1, and scores in the hundreds."""
    query, key, value = (6 * torch.randn(3, 1, 128, 2, 16)).half()
    key_mask = (torch.arange(128) < 60)[None]
    with standing_in("flash-attn 2.8.3"):
        out = cp_kernels.attention(query, key, value, causal=True, key_mask=key_mask, scale=1.0, block="flash")
    visible = key_mask & torch.ones(128, 128, dtype=torch.bool).tril()
    expected = scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (query, key, value)), visible, scale=1)
    torch.testing.assert_close(out, expected.transpose(1, 2).half(), atol=1e-3, rtol=1e-3)


def test_the_mask_channel_does_not_overflow_a_fused_exponent():
    run_ranks(1, check_a_masked_tile_without_scaling)
