"""`auto` on simulated GPUs: the kernels of flash-attn first, the proof of a kernel, and what `explain` says of both."""

import logging
import os
import sys
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

import cp_kernels
from cp_kernels.blocks import cudnn, cudnn_varlen
from cp_kernels.blocks.contract import KernelRequest, Keys, Merged, Scoring
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.diagnostics import problem
from cp_kernels.diagnostics.explain import explain
from cp_kernels.ops import select_ops
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.plan.block import tight
from cp_kernels.plan.gpus import gpu_named
from cp_kernels.profile.records import Shape
from tests import cases
from tests.marks import extended
from tests.nccl_rules import Batch
from tests.simulated.test_attention import (
    CAUSAL,
    CUDNN,
    DENSE,
    DOCUMENTS,
    FLASH,
    FLASH_3,
    FLASH_4,
    WINDOW,
    check_call,
)
from tests.simulator import TIMELINE, run_on_gpus
from tests.traffic import recording


def _log(level):
    """The records from now on."""
    logger, handler = logging.getLogger("cp_kernels"), BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    logger.setLevel(level)
    return handler.buffer


def _check_kernels(calls):
    mesh, warnings = build_mesh(dist.get_world_size(), 1), _log(logging.WARNING)
    for case, kernel in calls:
        check_call(case, kernel, mesh)
    assert not warnings


@pytest.mark.parametrize(
    ("model", "package", "calls"),
    [
        ("B200", "flash-attn 4.0.0b43", [(DOCUMENTS, FLASH_4), (CAUSAL.but(cu_seqlens=(0, 45)), CUDNN)]),
        *extended(("H100", "flash-attn 3 in 2.8.4", [(case, FLASH_3) for case in (DENSE, DOCUMENTS, WINDOW)])),
    ],
)
def test_flash_attn_comes_first_where_it_is_fastest(model, package, calls):
    run_on_gpus(model, 2, _check_kernels, calls, packages=[package])


def _check_cudnns_variable_length_call():
    """With the switch of a torch that has it on."""
    torch.__version__ = TorchVersion("2.16.0")
    sys.modules["torch.nn.attention.varlen"] = SimpleNamespace(_should_use_cudnn=lambda gpu: gpu == 0)
    _check_kernels([(DOCUMENTS, "aten::_cudnn_attention_forward")])
    elsewhere = KernelRequest(torch.device("cuda", 1), torch.bfloat16, 16, 16, documents=True)
    assert "torch does not enable it" in cudnn_varlen.KERNEL.why_not(elsewhere)

    x = torch.randn(1, 20, 1, 8, dtype=torch.bfloat16, device="cuda")
    band, ops = BlockInputs.of(x, Keys(x, x), tight(0, 20, 0, 20, -5, 0), Scoring(0.3)), select_ops("cuda", x.device)
    results = []
    for kernel in (cudnn_varlen.KERNEL, cudnn.KERNEL):  # the first hands it to the dense entry
        out, lse = kernel.forward(band, ops)
        results.append([out, *kernel.backward(band, Merged(out, x, lse), ops)])
    assert all(map(torch.equal, *results))


@pytest.mark.extended
def test_cudnns_variable_length_call_where_torch_enables_it():
    run_on_gpus("B200", 1, _check_cudnns_variable_length_call, cudnn_version=92801)


def _check_a_kernel_from_the_hub():
    os.environ["TORCH_CUDNN_SDPA_AVOID_RECOMPILE"] = "1"
    build = SimpleNamespace(flash_attn_interface=sys.modules["flash_attn_interface"])
    loaded = [SimpleNamespace(metadata=SimpleNamespace(name="flash-attn3"), module=build)]
    sys.modules.update(flash_attn_interface=None, kernels=SimpleNamespace(get_loaded_kernels=lambda: loaded))
    _check_kernels([(CAUSAL.but(head_dim=192, value_dim=128), FLASH_3), (DENSE.but(batch=2, block="cudnn"), CUDNN)])


@pytest.mark.extended
def test_a_kernel_from_the_hub_and_cudnn_avoiding_recompilation():
    run_on_gpus("H100", 1, _check_a_kernel_from_the_hub, packages=["flash-attn 3 in 2.8.4"])


def _check_a_wrong_kernel_on_one_rank():
    warnings, is_wrong, right = _log(logging.WARNING), dist.get_rank() == 1, cudnn.KERNEL.run_backward
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with mock.patch.object(cudnn.KERNEL, "run_backward", lambda *inputs: [x + is_wrong for x in right(*inputs)]):
        check_call(CAUSAL, FLASH if is_wrong else CUDNN, build_mesh(2, 1))
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert len(warnings) == is_wrong
    assert not is_wrong or "NVIDIA B200, CUDA 13.0, cuDNN 92000" in warnings[0].getMessage()


def test_a_wrong_kernel_on_one_rank():
    run_on_gpus("B200", 2, _check_a_wrong_kernel_on_one_rank)


def _check_a_capture_before_any_call():
    warnings, ((query, key, value, _), _) = _log(logging.WARNING), cases.whole_inputs(DENSE)

    def launches_of_a_call():
        with TIMELINE.recording() as launches:
            cp_kernels.attention(query, key, value, ops="cuda")
        return sum(launch.kernel == CUDNN for launch in launches)

    with TIMELINE.capture():
        assert [launches_of_a_call() for _ in range(2)] == [1, 1]
    assert [launches_of_a_call() for _ in range(2)] == [3, 1]  # the proof's two steps come after all
    assert ["before the capture" in record.getMessage() for record in warnings] == [True]


def test_no_proof_runs_during_a_capture():
    run_on_gpus("H100", 1, _check_a_capture_before_any_call)


def _choices_and_bytes(shape, ring, ulysses):
    call = problem.caller(shape, Grid.of(build_mesh(ring, ulysses)), torch.device("cuda", dist.get_rank()))
    call(ops="cuda")
    records = _log(logging.DEBUG)
    with recording() as traffic:
        call(ops="cuda")
    in_ring = sum(size for each in traffic if isinstance(each, Batch) for _, size in each.sends)
    exchanges = [each for each in traffic if getattr(each, "kind", "") == "all_to_all"]
    in_ulysses = sum(sum(each.sent) - each.sent[each.members.index(dist.get_rank())] for each in exchanges)
    return records[0].block, records[0].schedule, list(records[0].passed_over), in_ring, in_ulysses


@pytest.mark.parametrize(
    ("model", "ranks", "shape"),
    [
        ("A100", 2, Shape(50, 1, 2, 1, 16, "float16", training=False)),
        *extended(("H100", 4, Shape(64, 2, 4, 2, 16, "bfloat16", causal=True))),
    ],
)
def test_explain_says_what_real_ranks_do(model, ranks, shape):
    found = explain(shape, shape.head_dim, gpu_named(model), ranks, ranks)
    assert found.ring > 1
    by_rank = run_on_gpus(model, ranks, _choices_and_bytes, shape, found.ring, found.ulysses)
    blocks, schedules, passed_over, in_ring, in_ulysses = zip(*by_rank, strict=True)
    assert set(blocks) == {found.choice.kernel.name} and passed_over[0] == list(found.choice.passed_over)
    assert found.passes["forward"].staging.describe() in schedules[0]
    assert found.ulysses == 1 or f"Ulysses ({found.ulysses_groups} group" in schedules[0]
    assert max(in_ring) == sum(each.ring_bytes for each in found.passes.values())
    assert max(in_ulysses) == sum(each.ulysses_bytes for each in found.passes.values())
