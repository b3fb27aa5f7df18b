"""What `cp-kernels check` and `tune` do only on GPUs. Their whole runs are sized for real ones."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton

from cp_kernels import ops
from cp_kernels.diagnostics import check, launch, shared_gpu, timing
from cp_kernels.diagnostics.environment import environment
from cp_kernels.ops import native_ops, select
from cp_kernels.peers.degrees import default_degrees
from cp_kernels.profile.records import Machine
from tests.diagnostics.profiles import in_environment, made
from tests.simulator import MODELS, TIMELINE, run_on_gpus

pytestmark = pytest.mark.extended


def _check_a_mesh():
    select._FASTEST_FIRST["cuda"] = ("cuda",)  # which cost far less here than Triton's
    device, backend = launch.device_and_backend(int(os.environ["LOCAL_RANK"]), 2)
    dist.init_process_group(backend)
    assert (device.index, backend, check.gloo_warning(device)) == (dist.get_rank(), "nccl", None)
    with mock.patch.object(check, "run_checks", return_value=()), mock.patch.object(check, "links"):
        results = [result for result in check.check_everything(device) if isinstance(result, check.Result)]
    assert [(result.kind, result.status) for result in results] == [("mesh", check.PASSED)] * 2, results


def test_the_check_of_a_users_mesh():
    run_on_gpus("B200", 2, _check_a_mesh, backend=None, set_device=False)


def _describe_the_machine():
    device, facts = torch.device("cuda", dist.get_rank()), environment()
    assert [facts[name] for name in ("gpus", "cudnn", "nccl")] == ["8 x NVIDIA H100 80GB HBM3", "92000", "2.29.7"]
    with mock.patch("torch.backends.cudnn.version", side_effect=RuntimeError("too\n old")):
        assert environment()["cudnn"] == "too old"
    assert shared_gpu.why_not() is None
    with mock.patch.object(dist, "is_nccl_available", return_value=False):
        assert "has no NCCL" in shared_gpu.why_not()
    assert "fell back to gloo" in check.gloo_warning(device)

    x = torch.ones(4, device=device)
    with TIMELINE.recording() as launches:
        assert timing.time_calls(x.neg_, 2, device) > 0
    assert [each.kernel for each in launches] == ["aten::neg_"] * 3


def test_the_machines_description_and_its_timer():
    run_on_gpus("H100", 2, _describe_the_machine, backend="gloo")


def _follow_a_profile():
    machine = Machine((MODELS["H100"].name,), "nccl", 2, 2)
    assert default_degrees(2, heads=4, kv_heads=4, ranks_per_node=2) == (1, 2)
    with in_environment(made(meshes=[(2, 1, "ring")], machine=machine)):
        assert default_degrees(2, heads=4, kv_heads=4, ranks_per_node=2) == (2, 1)


def test_a_profile_of_these_gpus_chooses_the_mesh():
    run_on_gpus("H100", 2, _follow_a_profile)


def _lose_the_kernels():
    device = torch.device("cuda", 0)
    assert "Triton needs a GPU" in ops.why_not("triton", torch.device("cpu"))
    with mock.patch.object(triton.runtime.driver.active, "get_current_target", side_effect=OSError("no libcuda")):
        assert "Triton cannot start (no libcuda)" in ops.why_not("triton", device)
        assert ops.select_ops("auto", device).name == "cuda"
    with mock.patch.object(native_ops, "open_library", **{"return_value.cp_why_not.return_value": b"old driver"}):
        assert "the CUDA kernels cannot start (old driver)" in ops.why_not("cuda", device)
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert "torch sees no GPU" in ops.why_not("cuda", device)


def test_kernels_that_cannot_start_are_passed_over():
    run_on_gpus("A100", 1, _lose_the_kernels)
