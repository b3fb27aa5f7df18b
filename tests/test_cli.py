"""`cp-kernels check` and `cp-kernels tune` as users run them, and what the command-line programs refuse."""

import json
import os
import resource
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench import __main__ as benchmark
from cp_kernels import cli
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.diagnostics.check import run_checks
from cp_kernels.profile import file
from tests.ranks import run_ranks

RELEASES = Path(__file__).parent / "install"

AS_A_USER = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
TORCHRUN += ("--local-addr=127.0.0.1",)
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-report` runs the check on a GPU")


def run(*command):
    return subprocess.run([sys.executable, *command], env=AS_A_USER, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_json_report():
    report = json.loads(run("-m", "cp_kernels.cli", "check", "--json"))
    assert report["environment"]["torch"] == torch.__version__
    passed = {(row["kernel"], row["mesh"]) for row in report["results"] if row["status"] == "passed"}
    meshes = ("one device", "ring 4 x ulysses 1, gloo", "ring 1 x ulysses 4, gloo", "ring 2 x ulysses 2, gloo")
    assert passed == {(kernel, mesh) for kernel in ("native (CPU flash)", "cpp", "torch") for mesh in meshes}
    reasons = {row["kernel"]: row["detail"] for row in report["results"] if row["status"] == "unavailable"}
    assert set(reasons) == {"cudnn", "cudnn (variable-length)", "flash", "triton", "cuda"}
    assert 'use block="native"' in reasons["cudnn"]
    assert sorted(link["ranks"] for link in report["links"]) == [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]]
    assert all(link["rate"] > 0 for link in report["links"]) and report["overlap"]["transfer"] > 0
    assert report["warnings"] == []


@pytest.mark.extended
def test_table_under_torchrun():
    table = run(*TORCHRUN, "-m", "cp_kernels.cli", "check")
    assert table.count("9 passed, 0 failed") == 1
    parts = ("torch ", "... joining", "ranks 0 and 1: ", "... ops=cpp, ring 2 x ulysses 1", "passed", "attention hid")
    assert [table.index(part) for part in parts] == sorted(table.index(part) for part in parts)


@pytest.mark.extended
@pytest.mark.parametrize("launcher", [(), pytest.param(TORCHRUN, marks=pytest.mark.slow)], ids=["alone", "torchrun"])
def test_tune(launcher, tmp_path):
    output, shape = tmp_path / "a profile.json", ("--tokens", "96", "--heads", "4", "--kv-heads", "2", "--causal")
    command = [sys.executable, *launcher, "-m", "cp_kernels.cli", "tune", *shape, "--ranks", "2", "--output", output]
    stale = AS_A_USER | {"CP_KERNELS_PROFILE": str(tmp_path / "missing.json")}  # it must not stop a new tuning
    done = subprocess.run(command, env=stale, capture_output=True, text=True, check=True)
    profile = file.load(output)
    assert profile.shape[:7] == (96, 1, 4, 2, 128, "float32", True) and profile.machine[1:] == ("gloo", 2, 2)
    assert {block.kernel for block in profile.blocks} == {"native (CPU flash)", "native (plain torch)"}
    assert {mesh[:3] for mesh in profile.meshes} == {(1, 2, "auto"), (2, 1, "auto"), (2, 1, "ring"), (2, 1, "staged")}
    assert {link[:2] for link in profile.links} == {("ring", False), ("ulysses", False)}
    best = profile.meshes[0]
    assert done.stdout.count(f"cp_kernels.parallelize(model, ring={best.ring}, ulysses={best.ulysses}") == 1
    assert f"export CP_KERNELS_PROFILE='{output}'" in done.stdout and "% meshes: timing" in done.stderr


def check_with_a_wrong_backward_on_rank_1():
    right = cpu_flash.KERNEL.run_backward
    factor = 1.02 if dist.get_rank() == 1 else 1.0
    with (
        mock.patch.object(cpu_flash.KERNEL, "run_backward", lambda *args: [x * factor for x in right(*args)]),
        mock.patch.multiple(
            "cp_kernels.diagnostics.check",
            ops=mock.Mock(NAMES=()),
        ),
        mock.patch("cp_kernels.blocks.registry.NAMES", ("native",)),
    ):
        return list(run_checks(torch.device("cpu")))


def test_a_wrong_gradient_on_one_rank_fails_the_check(capsys):
    results, on_the_other_rank = run_ranks(2, check_with_a_wrong_backward_on_rank_1)
    assert results == on_the_other_rank
    assert [(result.status, result.detail[:23]) for result in results] == [("failed", "rank 1: the error in dq")]
    with mock.patch.object(cli.launch, "on_local_ranks", return_value=results):
        assert cli.main(["check"]) == 1
    assert "0 passed, 1 failed" in capsys.readouterr().out


def assert_refused(capsys, main, message):
    with pytest.raises(SystemExit) as caught:
        main()
    printed = capsys.readouterr()
    assert caught.value.code == 2 and not printed.out
    assert printed.err.count("\n") == 1 and message in printed.err


def test_check_under_a_launcher_that_sets_too_little(monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert_refused(capsys, lambda: cli.main(["check"]), "but not LOCAL_WORLD_SIZE")


def test_tune_refuses_before_any_work(tmp_path, capsys):
    for arguments, message in (
        (["--kv-heads", "3"], "it must divide --heads"),
        (["--window", "64"], "pass --causal"),
        (["--documents", "65"], "more than the 64 tokens"),
        (["--tokens", 2**31], "fewer than 2^31"),
        (["--output", tmp_path], "--output cannot write"),
        (["--output", tmp_path / "missing" / "profile.json"], "--output cannot write"),
    ):
        command = ["tune", "--tokens", "64", "--heads", "4", *map(str, arguments)]
        assert_refused(capsys, partial(cli.main, command), message)
    assert not list(tmp_path.iterdir())


def test_check_refuses_a_broken_profile(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CP_KERNELS_PROFILE", str(tmp_path / "missing.json"))
    assert_refused(capsys, lambda: cli.main(["check"]), "missing.json, which is not a usable profile")


def test_the_benchmark_refuses_before_any_work(tmp_path, capsys):
    (text := tmp_path / "text").write_text("[]")
    for arguments, message in (
        (["--load", tmp_path / "missing"], "--load cannot read"),
        (["--load", text], "neither saved by --json"),
        (["--json", tmp_path / "missing" / "out.json"], "--json cannot write"),
        (["--json", tmp_path], "--json cannot write"),
        (["--device", "cuda", "--json", tmp_path / "out.json"], "finds no GPUs"),
    ):
        assert_refused(capsys, partial(benchmark.main, list(map(str, arguments))), message)
    assert list(tmp_path.iterdir()) == [text]


def test_a_full_disk_leaves_the_earlier_file(tmp_path, capsys):
    (output := tmp_path / "profile.json").write_text("earlier")
    (link := tmp_path / "link.json").symlink_to(output)
    tuning = mock.MagicMock(profile=file.load(RELEASES / "release-0.2.0" / "profile.json"))
    tune = ["tune", "--tokens", "64", "--heads", "4", "--output", str(link)]
    copy = ["--load", str(RELEASES / "release-0.1.0" / "bench.json"), "--json", str(link)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(cli.launch, "on_ranks", return_value=[tuning]), mock.patch.object(cli, "display"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            assert cli.main(tune) == 1 and "cp-kernels profile" in capsys.readouterr().err
            with pytest.raises(SystemExit, match="2"):
                benchmark.main(copy)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert output.read_text() == "earlier" and set(tmp_path.iterdir()) == {output, link}
        cli.main(tune)
    assert link.is_symlink() and file.load(output).shape == tuning.profile.shape


def test_the_examples_refuse_before_any_work(tmp_path, monkeypatch, capsys):
    pytest.importorskip("diffusers")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    (taken := tmp_path / "taken.png").touch()
    for command, output, message in (
        ("diffusers_offload.py", taken, "exists"),
        ("diffusers_offload.py", tmp_path / "missing" / "out.png", "writable folder"),
        ("diffusers_offload.py", tmp_path / "out", ".png"),
        ("diffusers_offload.py", tmp_path / "out.png", "torchrun"),
        ("finetune_causal_lm.py text.txt", taken, "needs a folder"),
        ("diffusers_lora.py", taken, "needs a folder"),
        ("diffusers_lora.py", tmp_path / "new" / "lora", "torchrun"),
    ):
        script, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--output", str(output)])
        main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / script))["main"]
        capsys.readouterr()
        assert_refused(capsys, main, message)
