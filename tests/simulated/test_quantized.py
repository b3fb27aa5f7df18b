"""The quantized kernels, on mocks of their libraries: close to exact across a ring, and never taken by `auto`."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import cp_kernels
from cp_kernels.diagnostics.block_error import measure_block
from cp_kernels.diagnostics.reference import reference_attention, reference_results
from cp_kernels.peers.communicators import build_mesh
from tests import cases
from tests.marks import extended
from tests.simulator import TIMELINE, run_on_gpus

CASE = cases.Case(length=44, heads=4, kv_heads=2, head_dim=24, value_dim=8, causal=True, layout="balanced")
CASE = CASE.but(dtype=torch.float16, device="cuda", ops="cuda")


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    """SageAttention 2.2's signature and conditions, with one int8 factor for q and one for k."""
    assert tensor_layout == "NHD" and return_lse and q.shape[3] == v.shape[3] <= 128
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 and (not is_causal or q.shape[1] == k.shape[1])
    q8, k8 = ((x / (step := x.abs().max() / 127)).round() * step for x in (q.cpu().float(), k.cpu().float()))
    out, lse = reference_attention(q8, k8, v.cpu().float(), causal=is_causal, scale=sm_scale)
    return out.to(q.device, q.dtype), lse.mT.contiguous().to(q.device)


def _errors(block, mesh):
    tensors, options = cases.whole_inputs(CASE.but(device="cpu"))
    right = reference_results(*tensors, torch.float64, **options)
    results = cases.run_case(CASE.but(block=block), mesh)
    return [((x.cpu() - right[name]).norm() / right[name].norm()).item() for name, x in results.items()]


def _on_a_ring():
    sys.modules["sageattention"], mesh = SimpleNamespace(sageattn=sageattn), build_mesh(2, 1)
    assert max(_errors("auto", mesh)) < 2e-3
    assert 2e-3 < max(_errors("sage", mesh)) < 0.03
    assert 0.02 < max(_errors("flash-fp8", mesh)) < 0.1

    x = torch.randn(1, 16, 2, 16, dtype=torch.bfloat16, device="cuda")
    cp_kernels.attention(x, x, x, block="flash-fp8")
    with TIMELINE.without_host_syncs():
        out = cp_kernels.attention(x, x, 0 * x, block="flash-fp8")
    assert not out.any()


@pytest.mark.parametrize("release", ["flash-attn 3 in 2.8.4", *extended("flash-attn 3 in 2.8.3")])
def test_they_are_near_the_exact_result(release):
    run_on_gpus("H100", 2, _on_a_ring, packages=[release])


def _refusals(has_kernels):
    def refused(block, message, head_dim=16):
        x = torch.randn(1, 16, 2, head_dim, dtype=torch.bfloat16, device="cuda")
        with pytest.raises(ValueError, match=message):
            cp_kernels.attention(x, x, x, block=block)

    refused("sage", "heads of at most 128", 192)
    refused("flash-fp8", "install flash-attn 3" if has_kernels else "compute capability 10")
    with mock.patch.dict(sys.modules, sageattention=None):
        refused("sage", "install SageAttention 2" if has_kernels else "compute capability 10.0")
    with mock.patch.dict(sys.modules, sageattention=SimpleNamespace(sageattn=lambda q, k, v, **kwargs: q)):
        refused("sage", "returns no lse" if has_kernels else "compute capability")
    assert [result.status for result in measure_block("flash-fp8", torch.device("cuda", 0))] == ["failed"]


@pytest.mark.extended
@pytest.mark.parametrize("model", ["H100", "B200"])
def test_refusals(model):
    run_on_gpus(model, 1, _refusals, model == "H100")
