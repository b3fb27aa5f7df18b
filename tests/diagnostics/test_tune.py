"""The tuner's decisions. Its calls are real, and a stand-in for the timer says what each took."""

import io
import subprocess
import sys
from unittest import mock

import pytest
import torch
from rich.console import Console

from cp_kernels.blocks import chunked, order, proof
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.blocks.triton.kernel import VARIANTS
from cp_kernels.diagnostics import display, progress, timing, tune
from cp_kernels.diagnostics.timing import Outcome, Trial
from cp_kernels.profile import file
from cp_kernels.runtime import call
from tests.choices import preparing_anew
from tests.diagnostics.profiles import CPU, FLASH, PLAIN, SHAPE
from tests.drift import by_rank, run_cases


def tuned(shape=SHAPE, seconds=1e6):
    """Plain torch is the faster kernel, a ring of 2 the best split, and "staged" the best schedule."""

    def time_calls(run, repeats, device):
        with (
            preparing_anew(),
            mock.patch.object(call, "prepare", side_effect=call.prepare) as prepare,
            mock.patch.object(chunked.KERNEL, "forward", side_effect=chunked.KERNEL.forward) as plain,
        ):
            run()
        if not prepare.called:
            return 2.0 * repeats
        spec = prepare.call_args.args[0]
        return repeats * (
            8.0 - plain.called - 2 * (spec.placement.grid.ring == 2) - (spec.options.schedule == "staged")
        )

    with (
        mock.patch.object(timing, "time_calls", time_calls),
        mock.patch.dict(tune._FILLING, cpu=(64, 1)),
        mock.patch.dict(tune._COPY_BYTES, cpu=1000),
    ):
        (tuning,) = tune.tune(shape, seconds, CPU)
    return tuning


def check_the_ranking():
    profile = (tuning := tuned()).profile
    assert len(set(by_rank(profile.digest))) == 1 and not tuning.warnings
    assert profile.blocks == ((PLAIN, 7), (FLASH, 8))
    assert profile.meshes == (  # all with the best kernel, and a tie goes to the default
        *((2, 2, "staged", 4), (2, 2, "auto", 5), (2, 2, "ring", 5), (4, 1, "staged", 6)),
        *((1, 4, "auto", 7), (4, 1, "auto", 7), (4, 1, "ring", 7)),
    )
    assert profile.rates == (14 * 64 * 64 * 16 / 8, 1000)
    assert profile.links == (("ring", False, (3 << 20) / 2, 2), ("ulysses", False, (3 << 20) / 2, 2))


def check_two_nodes():
    with mock.patch.dict("os.environ", LOCAL_WORLD_SIZE="2"), mock.patch.object(tune.links, "_SECONDS", 0):
        kinds = {link[:2] for link in tune.links.cost_model_links(CPU)}
    assert kinds == {("ring", True), ("ulysses", True), ("ulysses", False)}


@pytest.mark.extended
def test_on_four_ranks():
    run_cases(4, check_the_ranking, check_two_nodes)


def check_a_wrong_kernel():
    right = chunked.KERNEL.backward
    with mock.patch.object(chunked.KERNEL, "backward", lambda *arguments: [1.01 * x for x in right(*arguments)]):
        tuning = tuned()
        assert [block.kernel for block in tuning.profile.blocks] == [FLASH]
        assert (PLAIN, "wrong") in [(standing.name, standing.status) for standing in tuning.blocks.standings]
        away = mock.patch.object(cpu_flash.KERNEL, "why_not", return_value="it is away")
        with away, pytest.raises(RuntimeError, match=r"no kernel takes this shape.*it is away.*the error in dq"):
            tuned()


def check_a_sequence_that_is_too_long():
    tuning = tuned(SHAPE._replace(tokens=1 << 20, batch=1, heads=1, kv_heads=1, causal=True, documents=4096), 1)
    assert tuning.profile.shape[0::8] == (1024, 4) and "timed at 1,024 tokens" in tuning.warnings[0]


def test_on_one_rank():
    run_cases(1, check_a_wrong_kernel, check_a_sequence_that_is_too_long)


def check_the_triton_variants():
    started, start_forward = set(), type(VARIANTS[0]).start_forward

    def noting(kernel, *arguments):
        started.add(kernel.name)
        return start_forward(kernel, *arguments)

    with (
        mock.patch.object(order, "ROWS", [order.ROWS[0]._replace(kernels=(cpu_flash.KERNEL, VARIANTS[0]))]),
        mock.patch.object(proof, "fault_of", lambda kernel, _: "it raised" if kernel is VARIANTS[-1] else None),
        mock.patch.object(type(VARIANTS[0]), "start_forward", noting),
    ):
        ranked = [block.kernel for block in tuned(SHAPE._replace(batch=1, heads=1, kv_heads=1)).profile.blocks]
    names = [variant.name for variant in VARIANTS[:-1]]  # no other kernel was timed in place of the last
    assert ranked == [FLASH, *names] and started == set(names)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
def test_each_triton_variant_is_really_run():
    run_cases(1, check_the_triton_variants)


def test_noise_does_not_unseat_a_default():
    def order(**samples):
        return "".join(standing.name for standing in tune.rank({k: Outcome(samples=v) for k, v in samples.items()}))

    assert order(a=[10, 10, 10, 10], b=[9.9, 9.9, 9.9, 9.9]) == "ab"
    assert order(a=[10, 10, 10, 10], b=[7, 11, 7, 11]) == "ab"
    assert order(a=[10, 20, 10, 20], b=[], c=[9, 18, 9, 21], d=[50]) == "cadb"


def test_a_hopeless_contender_runs_once():
    with mock.patch.object(timing, "time_calls", lambda run, repeats, device: run()):
        contenders = {name: lambda took=took: Trial(lambda: took) for name, took in (("a", 1), ("b", 3), ("c", 50))}
        outcomes = timing.race("case", contenders, CPU, 0)
    assert {name: outcome.samples for name, outcome in outcomes.items()} == {"a": [1] * 3, "b": [3] * 3, "c": [50]}


def test_a_terminal_gets_a_bar():
    out = Console(
        file=io.StringIO(), force_terminal=True, force_interactive=True, width=120, _environ={"TERM": "xterm"}
    )
    with display.progress_bar(out):
        progress.tell("block kernels: timing", 1, 2)
    assert "69%" in out.file.getvalue() and "━" in out.file.getvalue()


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    shape = ("--tokens", "4096", "--heads", "8", "--kv-heads", "2", "--causal", "--seconds", "20")
    command = [sys.executable, "-m", "cp_kernels.cli", "tune", *shape, "--output", tmp_path / "profile.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ranked = {block.kernel for block in file.load(tmp_path / "profile.json").blocks}
    assert torch.cuda.get_device_capability() < (8, 0) or {variant.name for variant in VARIANTS} < ranked
