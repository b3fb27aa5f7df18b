"""`cp-kernels check`."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from cp_kernels import cli
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.diagnostics.check import run_checks
from tests.ranks import run_ranks

AS_A_USER = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-report` runs the check on a GPU")


def run(*command):
    return subprocess.run([sys.executable, *command], env=AS_A_USER, capture_output=True, text=True, check=True).stdout


def test_json_report():
    report = json.loads(run("-m", "cp_kernels.cli", "check", "--json"))
    assert report["environment"]["torch"] == torch.__version__
    passed = {(row["kernel"], row["mesh"]) for row in report["results"] if row["status"] == "passed"}
    meshes = ("one device", "ring 4 x ulysses 1, gloo", "ring 1 x ulysses 4, gloo", "ring 2 x ulysses 2, gloo")
    assert passed == {(kernel, mesh) for kernel in ("native (CPU flash)", "cpp", "torch") for mesh in meshes}
    reasons = {row["kernel"]: row["detail"] for row in report["results"] if row["status"] == "unavailable"}
    assert set(reasons) == {"cudnn", "flash", "triton", "cuda"}
    assert 'use block="native"' in reasons["cudnn"]


def test_table_under_torchrun():
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    table = run(*torchrun, "--local-addr=127.0.0.1", "-m", "cp_kernels.cli", "check")
    assert table.count("9 passed, 0 failed") == 1
    assert "ring 2 x ulysses 1" in table


def check_with_a_wrong_backward_on_rank_1():
    right = cpu_flash.KERNEL.run_backward
    factor = 1.02 if dist.get_rank() == 1 else 1.0
    with (
        mock.patch.object(cpu_flash.KERNEL, "run_backward", lambda *args: [x * factor for x in right(*args)]),
        mock.patch.multiple(
            "cp_kernels.diagnostics.check",
            ops=mock.Mock(NAMES=()),
            registry=mock.Mock(NAMES=("native",), FAMILIES={"native": [cpu_flash.KERNEL]}),
        ),
    ):
        return list(run_checks(torch.device("cpu")))


def test_a_wrong_gradient_on_one_rank_fails_the_check(capsys):
    results, on_the_other_rank = run_ranks(2, check_with_a_wrong_backward_on_rank_1)
    assert results == on_the_other_rank
    assert [(result.status, result.detail[:23]) for result in results] == [("failed", "rank 1: the error in dq")]
    with mock.patch.object(cli, "_check_on_local_ranks", return_value=results):
        assert cli.main(["check"]) == 1
    assert "0 passed, 1 failed" in capsys.readouterr().out
