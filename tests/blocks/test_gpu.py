"""The contract suite on the real GPU kernels. The ranks of a mesh share one GPU, over gloo."""

import pytest
import torch

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.blocks import registry
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.flash import libraries
from tests import cases
from tests.blocks import suite
from tests.cases import Case, whole_inputs
from tests.ranks import make_mesh, run_ranks

pytestmark = pytest.mark.gpu


def check_all(ring, ulysses, some_cases):
    mesh, failures = make_mesh(ring, ulysses), []
    call = KernelRequest(torch.device("cuda", 0), torch.bfloat16, 64, 64)
    has_package = any(library.why_not(call, 64) is None for library in libraries.BEST_FIRST[:-1])
    for case in some_cases:
        case = case.but(device="cuda")
        has_softcap = case.block != "cudnn" and (case.block != "flash" or has_package)
        too_wide = KernelRequest(call.device, case.dtype, case.head_dim, case.value_dim or case.head_dim)
        if case.block == "cudnn" and case.head_dim > 128 and registry.FAMILIES["cudnn"][0].why_not(too_wide):
            continue  # it depends on the GPU and on cuDNN's release
        try:
            suite.check_or_refused(case, mesh, has_softcap)
        except AssertionError as failure:  # every rank has the same verdict, so they stay in step
            failures.append(str(failure))
    assert not failures, "\n".join(failures)


def in_16_bits(some_cases, block):
    return [case.but(block=block, dtype=(torch.float16, torch.bfloat16)[i % 2]) for i, case in enumerate(some_cases)]


# cuDNN and Triton compile a kernel for each kind of call, so the suite comes in parts that can run side by side.
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("block", ["cudnn", "flash", "native", "triton"])
def test_block_on_one_device(block, part):
    run_ranks(1, check_all, 1, 1, in_16_bits([*suite.CONTRACT, *suite.LARGE], block)[part::4])


@pytest.mark.parametrize("block", ["cudnn", "flash", "native", "triton"])
def test_block_on_a_mesh(block):
    some_cases = [*suite.LARGE[:4], Case(length=3), cases.HEADS[2], cases.EVERYTHING.but(softcap=None)]
    run_ranks(4, check_all, 2, 2, in_16_bits(some_cases, block))


@pytest.mark.parametrize("block", ["cudnn", "flash", "native", "triton"])
def test_block_in_stages(block):
    run_ranks(4, check_all, 4, 1, in_16_bits([case.but(schedule="staged") for case in suite.LARGE[:4]], block))


@pytest.mark.parametrize("ops", ["triton", "cuda", "torch"])
def test_fp32_on_a_ring(ops):
    run_ranks(3, check_all, 3, 1, [case.but(block="native", ops=ops) for case in (*suite.LARGE[:3], cases.EVERYTHING)])


def check_low_logits(ring, some_cases):
    with suite.low_logits():
        check_all(ring, 1, some_cases)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("block", ["auto", "cudnn"])
def test_logits_near_minus_120(block, dtype):
    some_cases = [*suite.HALF_TILES, Case(length=1, kv_length=128, head_dim=64), Case(length=261, head_dim=64)]
    run_ranks(1, check_low_logits, 1, [case.but(block=block, dtype=dtype) for case in some_cases])


def test_logits_near_minus_120_on_a_ring():
    some_cases = [case.but(length=2 * case.length, block="cudnn", dtype=torch.bfloat16) for case in suite.HALF_TILES]
    run_ranks(2, check_low_logits, 2, some_cases[:4])


def check_known_padding(block):
    """With the mask on the CPU, in which the rows' padding ends in different chunks."""

    def attend(*tensors, key_mask, **options):
        return cp_kernels.attention(*tensors, key_mask=key_mask.cpu(), **options)

    for kind, causal in (("right_padding", True), ("left_padding", True), ("right_padding", False)):
        case = Case(length=2048, batch=3, heads=2, head_dim=64, dtype=torch.bfloat16, causal=causal, key_mask=kind)
        cases.check_case(case.but(device="cuda", block=block, layout="balanced"), make_mesh(2, 1), attend)


@pytest.mark.parametrize("block", ["auto", "cudnn", "flash", "native"])
def test_known_padding(block):
    run_ranks(2, check_known_padding, block)


@pytest.mark.parametrize("block", ["flash", "native"])
def test_variable_length_calls(block):
    documents = Case(length=1500, head_dim=64, kv_heads=2, causal=True, cu_seqlens=(0, 1, 130, 700, 701, 960, 1500))
    some_cases = [
        *(documents.but(layout=layout) for layout in ("balanced", "shuffled")),
        documents.but(window=(200, 0)),
        documents.but(causal=False, key_mask="bool"),
        Case(length=700, kv_length=400, head_dim=64, window=(300, 500)),
    ]
    run_ranks(2, check_all, 2, 1, in_16_bits(some_cases, block))


def check_no_host_sync(block, length):
    case = Case(length=length, head_dim=64, dtype=torch.bfloat16, device="cuda", key_mask="bool")
    (*leaves, dout), options = whole_inputs(case)
    leaves = [x.requires_grad_() for x in leaves]
    for masks in ({}, {"causal": True}, {"causal": True, "window": (100, 0), "cu_seqlens": [0, 200, length]}):
        for mode in ("default", "error"):  # the first call may load and compile
            torch.cuda.set_sync_debug_mode(mode)
            sharding = Sharding.balanced(length, None)
            out = cp_kernels.attention(*leaves, sharding=sharding, key_mask=options["key_mask"], block=block, **masks)
            sharding.split(out).backward(dout)
    with pytest.raises(RuntimeError, match="synchroniz"):
        out.sum().item()


@pytest.mark.parametrize("block", ["cudnn", "flash", "native", "triton"])
def test_no_host_sync(block):
    run_ranks(1, check_no_host_sync, block, 512)


def test_no_host_sync_in_a_padded_block():
    run_ranks(1, check_no_host_sync, "cudnn", 704)
