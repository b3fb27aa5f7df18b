"""The parts of `cp-kernels check` that are for GPUs, on stand-ins and over gloo. Each must be able to fail."""

import itertools
import json
import os
import runpy
import signal
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from cp_kernels import cli
from cp_kernels.blocks import cudnn_faults
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.diagnostics import check, launch, links, problem, progress, shared_gpu, timing
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import GroupTransport, Transfer
from cp_kernels.profile.records import Shape
from tests.blocks.stand_ins import standing_in
from tests.drift import run_cases

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@contextmanager
def shorter():
    """The long cases are still sampled, and the keys still 64 past a multiple of 128. bf16 is as on a GPU."""
    with (
        mock.patch.multiple(check, _LONG_TOKENS=43, _FAULTY_KEYS=64, _MASKED_TOKENS=67),
        mock.patch.dict(problem._MOST_PAIRS, cpu=1 << 13),
        mock.patch.object(problem, "half_dtype", return_value="bfloat16"),
    ):
        yield


def thorough_check(block):
    """The results, and the names that were announced."""
    updates = []
    with (
        mock.patch.object(check.registry, "NAMES", (block,)),
        mock.patch.object(check.ops, "NAMES", ()),
        shorter(),
        progress.listening(updates.append),
    ):
        return list(check.run_checks(CPU, thorough=True)), [update.doing for update in updates]


def check_the_cases_for_gpus():
    results, names = thorough_check("native")
    assert [result.status for result in results] == ["passed"] * 4, results
    on_the_ring = {name.split(": ")[1] for name in names if "ring 4 x" in name}
    for case in ("documents", "a window", "43 tokens a rank"):
        assert {f"{case}, schedule=ring", f"{case}, schedule=staged"} < on_the_ring


def check_the_shared_gpu_and_the_users_mesh():
    with shorter():
        results = list(check.check_shared_gpu(CPU))
    assert [result.kernel for result in results] == ["auto"] * 3 + ["DeviceMesh", "reduce-scatter"]
    assert {result.status for result in results} == {"passed"}
    with mock.patch.object(GroupTransport, "reduce_scatter", lambda self, parts: parts[self.rank] * self.size):
        assert list(check.check_own_mesh(CPU))[-1].status == "failed"


def check_a_damaged_message():
    right = GroupTransport.exchange

    def exchange(self, sends, receives):
        right(self, sends, receives).wait()
        receives[0][1][-1] += (self.rank, receives[0][0]) == (3, 1)
        return Transfer((), (), ())

    with (
        mock.patch.object(GroupTransport, "exchange", exchange),
        pytest.raises(RuntimeError, match=r"rank 3 .* rank 1"),
    ):
        list(links.pair_rates(CPU))


def check_a_slow_link():
    def seconds(run, repeats, device):
        run()
        slow = {dist.get_rank(), run.args[0].args[1][0][0]} == {1, 2}
        return repeats * (8.0 if slow else 2.0)

    with mock.patch.object(timing, "time_calls", seconds):
        rates = dict(links.pair_rates(CPU))
    assert rates.pop((1, 2)) == (4 << 20) / 8 and list(rates.values()) == [(4 << 20) / 2] * 5


def check_the_warning():
    assert check.gloo_warning(CPU) is None
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="4"), mock.patch.object(dist, "is_nccl_available"):
        assert "fell back to gloo, since 4 ranks share" in check.gloo_warning(GPU)
        with mock.patch.object(dist, "get_backend", return_value="nccl"):
            assert check.gloo_warning(GPU) is None


@pytest.mark.extended
def test_on_four_ranks():
    run_cases(
        4,
        check_the_cases_for_gpus,
        check_the_shared_gpu_and_the_users_mesh,
        check_a_damaged_message,
        check_a_slow_link,
        check_the_warning,
    )


def check_cudnn_with_and_without_its_guard():
    with standing_in("cudnn"):
        assert [result.status for result in thorough_check("cudnn")[0]] == ["passed"]
        with mock.patch.object(cudnn_faults, "safe_parts", return_value=()):
            (result,), names = thorough_check("cudnn")
    assert "the error in dq is nan" in result.detail and "logits near -120" in result.detail
    assert names[-1] == "block=cudnn, one device: logits near -120"


def test_the_low_logits_find_cudnns_fault():
    run_cases(1, check_cudnn_with_and_without_its_guard)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sampled_reference_notices_lost_keys_and_a_nan_between_its_rows(dtype):
    shape, right = Shape(1500, 1, 2, 1, 32, dtype, causal=True), cpu_flash.KERNEL.run_backward

    def wrong(gradient, rows, value):
        def spoiled(*arguments):
            gradients = right(*arguments)
            gradients[gradient][:, rows] = value
            return gradients

        with mock.patch.object(cpu_flash.KERNEL, "run_backward", spoiled):
            return [name for name, ratio in problem.errors(shape, Grid(), CPU).items() if not ratio <= 1]

    assert wrong(0, slice(0), 0) == []
    assert wrong(0, 1, torch.nan) == ["dq"]
    assert (wrong(1, slice(1280, 1408), 0), wrong(2, slice(1280, 1408), 0)) == (["dk"], ["dv"])


@pytest.mark.parametrize("world", [2, 3, 6, 16, 24, 512])
def test_every_rank_has_links_and_a_small_world_has_all(world):
    pairs = {frozenset((rank, rank ^ each)) for each in links.pairings(world) for rank in range(world)}
    pairs = {pair for pair in pairs if max(pair) < world}
    assert set().union(*pairs) == set(range(world)) and len(links.pairings(world)) < 16
    assert world > 16 or pairs == set(map(frozenset, itertools.combinations(range(world), 2)))


@pytest.mark.parametrize("hidden", [0, 0.25, 1])
def test_the_hidden_share_of_a_transfer(hidden):
    """On a clock of its own: a transfer takes 8 s, of which a part passes in the background, and attention takes 3."""
    clock = mock.Mock(now=0.0)

    def post():
        arrival = clock.now + 8 * hidden
        return mock.Mock(wait=lambda: setattr(clock, "now", max(clock.now, arrival) + 8 * (1 - hidden)))

    with mock.patch.object(timing, "time", mock.Mock(perf_counter=lambda: clock.now)):
        found = links.overlap(post, lambda: setattr(clock, "now", clock.now + 3), CPU)
    assert (found.transfer, found.compute, found.hidden) == (8, 9, hidden)


def hanging(device):
    progress.tell("the first check")
    yield {name: os.environ.get(name) for name in ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_COMM_ID")}
    progress.tell("the second check")
    time.sleep(600)


def crashing(device):
    progress.tell("a check")
    yield
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_hang_names_itself(monkeypatch):
    monkeypatch.setenv("NCCL_COMM_ID", "127.0.0.1:1")
    ranks = launch.on_local_ranks(hanging, 1, timedelta(minutes=2), share_gpu=True)
    assert next(ranks) == {"NCCL_HOSTID": "cp-kernels-0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_COMM_ID": None}
    monkeypatch.setattr(launch, "_PATIENCE", 0.02)
    with pytest.raises(launch.RanksFailed, match="the second check: it hung"):
        next(ranks)


def test_a_crash_names_itself():
    with pytest.raises(launch.RanksFailed, match="a check: rank 0 died with signal 9"):
        list(launch.on_local_ranks(crashing, 1, timedelta(minutes=2)))


@pytest.mark.parametrize(
    ("obstacle", "fails_in", "status", "detail"),
    [
        (None, None, "passed", "on NCCL"),
        ("this build of torch has no NCCL", None, "unavailable", "this build of torch has no NCCL"),
        (None, launch.JOINING, "unavailable", "NCCL did not start: it hung"),
        (None, "block=auto", "failed", "it hung"),
    ],
)
def test_one_gpu_also_runs_nccl_or_says_why_not(obstacle, fails_in, status, detail, capsys):
    def on_local_ranks(job, world, timeout, share_gpu=False):
        assert (job, world) == (check.check_shared_gpu if share_gpu else check.check_everything, 4)
        if share_gpu and fails_in:
            raise launch.RanksFailed(fails_in, "it hung")
        yield check.Result("block", "auto", "", "passed", "on NCCL") if share_gpu else check.Notice("on gloo")

    with (
        mock.patch.object(torch.cuda, "device_count", return_value=1),
        mock.patch.object(cli, "environment", return_value={"gpus": "1 x a stand-in"}),
        mock.patch.object(shared_gpu, "why_not", return_value=obstacle),
        mock.patch.object(launch, "on_local_ranks", on_local_ranks),
    ):
        assert cli.main(["check", "--json"]) == (status == "failed")
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert [(result["status"], result["detail"]) for result in report["results"]] == [(status, detail)]
    assert report["warnings"] == ["on gloo"] and printed.err.startswith("gpus")


def test_a_gpu_for_each_rank_or_else_gloo():
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 2, set_device=mock.DEFAULT),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
    ):
        assert launch.device_and_backend(1, 2) == (torch.device("cuda", 1), "nccl")
        assert launch.device_and_backend(2, 4) == (GPU, "gloo")
        assert launch.device_and_backend(2, 4, share_gpu=True) == (GPU, "nccl")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_the_demo_says_why_it_cannot_share_a_gpu(monkeypatch, capsys):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(sys, "argv", ["demo.py", "--share-gpu"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    assert "--share-gpu cannot run NCCL here: torch sees no GPU" in capsys.readouterr().err
