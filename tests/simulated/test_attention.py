"""Whole calls, forward and backward, as ranks of each GPU: exact, on the expected kernels, and warm without a sync."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import cp_kernels
from cp_kernels.peers.communicators import build_mesh
from tests import cases
from tests.attention.test_chosen_blocks import by_head, check, flex
from tests.choices import IN_GROUPS
from tests.marks import extended
from tests.simulator import TIMELINE, run_on_gpus

CUDNN = "aten::_scaled_dot_product_cudnn_attention"
FLASH = "aten::_flash_attention_forward"
EFFICIENT = "aten::_scaled_dot_product_efficient_attention"
TRITON = "triton::attention_forward"
FLASH_3 = "flash_attn_interface::_flash_attn_forward"
FLASH_4 = "flash_attn.cute.interface::_flash_attn_fwd"

# The CUDA ops run natively, and cost far less here than Triton's in its interpreter.
DENSE = cases.Case(length=45, batch=1, heads=2, dtype=torch.bfloat16, device="cuda", ops="cuda")
CAUSAL = DENSE.but(causal=True, layout="balanced")
DOCUMENTS = CAUSAL.but(cu_seqlens=(0, 9, 20, 33, 45))
WINDOW = CAUSAL.but(window=(9, None))
PADDED = DENSE.but(batch=2, key_mask="right_padding")


class Call(NamedTuple):
    case: cases.Case
    kernel: str  # what the name of a forward kernel starts with


def check_call(case, kernel, mesh=None):
    """The first call plans, and may wait for the GPU. The second must not, forward or backward."""
    attention = mock.Mock(wraps=cp_kernels.attention)
    cases.check_case(case, mesh, attention)
    inputs, options = attention.call_args
    with TIMELINE.recording() as launches, TIMELINE.without_host_syncs():
        out, _ = cp_kernels.attention(*inputs, **options)
        torch.autograd.grad(out, inputs, out)
    TIMELINE.check()
    cases.check_results(case, mesh, {"out": options["sharding"].gather(out.detach())})
    launched = {launch.kernel for launch in launches}
    assert any(name.startswith(kernel) for name in launched), f"{case} launched {sorted(launched)}"
    return launched


def _check_calls(ring, ulysses, calls):
    mesh = build_mesh(ring, ulysses)
    return set().union(*(check_call(*call, mesh) for call in calls))


@pytest.mark.parametrize(
    ("model", "ring", "ulysses", "calls"),
    [
        ("A100", 3, 1, [Call(CAUSAL.but(schedule="staged"), FLASH)]),
        ("H100", 2, 2, [Call(CAUSAL, CUDNN), Call(DENSE.but(dtype=torch.float32), EFFICIENT)]),
        ("B200", 1, 2, [Call(PADDED, CUDNN)]),
        *extended(("H100", 3, 1, [Call(DENSE.but(schedule="ring"), CUDNN), Call(CAUSAL.but(kv_heads=1), CUDNN)])),
    ],
)
def test_auto(model, ring, ulysses, calls):
    for launched in run_on_gpus(model, ring * ulysses, _check_calls, ring, ulysses, calls):
        assert ring == 1 or {"nccl::send", "nccl::recv_", "cuda::cp_accumulate"} <= launched
        assert ulysses == 1 or {"nccl::alltoall_base_", "cuda::cp_copy"} <= launched


def test_tritons_launchers():
    calls = [Call(DOCUMENTS.but(heads=1, ops=None), TRITON), Call(DENSE.but(heads=1, ops=None), CUDNN)]
    for launched in run_on_gpus("H100", 2, _check_calls, 2, 1, calls):
        assert {"triton::attention_key_gradients", "triton::merge_kernel", "triton::accumulate_kernel"} <= launched


def _check_chosen_blocks():
    mesh, case = build_mesh(1, 2), DENSE.but(length=32)
    for make in (partial(by_head, size=(16, 16)), partial(flex, size=16)):
        attention = mock.Mock(wraps=cp_kernels.attention)
        mask, pairs = make(case)
        check(case, mask, pairs.cpu(), mesh, attention)
        inputs, options = attention.call_args
        with TIMELINE.recording() as launches, TIMELINE.without_host_syncs():
            if isinstance(mask, cp_kernels.Mask):  # as a video model chooses them, anew at each step
                options["mask"] = cp_kernels.Mask.blocks(torch.rand(1, 2, 2, 2, device="cuda") < 0.5, 16)
            out, _ = cp_kernels.attention(*inputs, **options)
            torch.autograd.grad(out, inputs, out)
        assert {TRITON, "triton::list_chosen"} <= {launch.kernel for launch in launches}


@pytest.mark.extended
def test_chosen_blocks_need_no_host_sync():
    run_on_gpus("H100", 2, _check_chosen_blocks)


def _check_overlap():
    with IN_GROUPS.forced():
        for ring in (4, 2):
            check_call(CAUSAL.but(batch=2, heads=4, length=24), CUDNN, build_mesh(ring, 4 // ring))


@pytest.mark.extended
def test_buffers_that_several_transfers_share():
    run_on_gpus("H100", 4, _check_overlap)


def _check_streams_and_graphs():
    """The tables of a kernel are uploaded for each stream, and for each graph."""
    case = DOCUMENTS.but(heads=1, block="triton", training=False, return_lse=False)
    (query, key, value, _), options = cases.whole_inputs(case)

    def attend(**more):
        return cp_kernels.attention(query, key, value, block="triton", **options, **more)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    outs = [attend()]
    with TIMELINE.without_host_syncs(), torch.cuda.stream(side):
        outs.append(attend(key_mask=torch.ones(1, case.length, dtype=torch.bool)))
    torch.cuda.current_stream().wait_stream(side)
    with TIMELINE.capture():
        outs.append(attend())
        with pytest.raises(ValueError, match="a CUDA graph cannot capture a key_mask on the CPU"):
            attend(key_mask=torch.ones(1, case.length, dtype=torch.bool))
    for out in outs:
        cases.check_results(case, None, {"out": out})


def test_a_side_stream_and_a_capture():
    run_on_gpus("H100", 1, _check_streams_and_graphs)
