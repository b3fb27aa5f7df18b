"""The harness: nothing wrong is timed, and one contender's trouble is its own."""

import math
from unittest import mock

import pytest
import torch

from bench.problem import MASKS, STEP, Inexact, Problem, Shape
from bench.race import Outcome, Trial, Unavailable, WrongPeer, race
from bench.results import FAILED, TIME, UNAVAILABLE, WRONG
from bench.settings import Settings
from cp_kernels.diagnostics.reference import reference_attention, visible_pairs
from cp_kernels.diagnostics.timing import time_calls

CPU = torch.device("cpu")


def raising(error):
    def call():
        raise error

    return call


def test_contenders_are_checked_first_and_then_take_turns(monkeypatch):
    monkeypatch.setattr("cp_kernels.diagnostics.timing._SHORTEST_SAMPLE", 1e-12)
    calls = []

    def contender(name):
        return lambda: Trial(lambda: calls.append(name), lambda: calls.append(name.upper()) or 0.0)

    outcomes = race("case", {name: contender(name) for name in "abc"}, Settings(CPU, rounds=3, skip=("c",)))
    assert "".join(calls) == "AB" + "ab" + "ab" + "ba" + "ab"  # the first pair only sizes the samples
    assert {name: len(outcome.samples) for name, outcome in outcomes.items()} == {"a": 3, "b": 3}


def test_trouble_becomes_a_row_without_a_time():
    contenders = {
        "absent": raising(Unavailable("not installed")),
        "cannot start": raising(KeyError("start")),
        "inexact": lambda: Trial(list, raising(Inexact("out is off"))),
        "inexact peer": lambda: Trial(list, raising(WrongPeer("dk is off"))),
        "dies later": lambda: Trial(raising(RuntimeError("later")), float),
        "sound": lambda: Trial(list, float),
    }
    rows = [
        outcome.row("case", name, {}) for name, outcome in race("case", contenders, Settings(CPU, rounds=2)).items()
    ]
    assert [row.status for row in rows] == [UNAVAILABLE, FAILED, FAILED, WRONG, FAILED, ""]
    assert [TIME in row.values for row in rows] == [False] * 5 + [True]
    assert "RuntimeError: later" in rows[4].reason


@pytest.mark.parametrize("mask", MASKS)
def test_the_check_passes_the_reference_and_catches_each_wrong_result(mask):
    length = 700 if mask == "video" else 40
    problem = Problem(Shape(length, length, 4, 2, mask), torch.float32, CPU)
    options = problem.shape.options
    visible = options["mask"].dense(length, length) if "mask" in options else visible_pairs(length, length, **options)
    assert problem.pairs == visible.sum()
    results = problem.trial(lambda *inputs: reference_attention(*inputs, visible=visible)[0], STEP).run()
    assert problem.check(results) < 1e-5
    for index, name in enumerate(("out", "dq", "dk", "dv")):
        for fault in (0, torch.nan):
            spoiled = [x.detach().clone() for x in results]
            spoiled[index][0, 20, -1] = fault
            with pytest.raises(Inexact, match=name):
                problem.check(spoiled)


@pytest.mark.parametrize("device", [CPU, torch.device("cuda")])
@pytest.mark.parametrize("parts", [2, 3, 8, 64])
@pytest.mark.parametrize("mask", ["full", "causal"])
def test_a_share_has_its_part_of_the_arithmetic(mask, parts, device):
    def work(shape):
        return shape.heads * (shape.queries * shape.keys if mask == "full" else shape.keys * (shape.keys + 1) // 2)

    whole = Shape(8192 * parts, 8192 * parts, 32, 8, mask)
    assert work(whole.share(parts, device)) * parts == pytest.approx(work(whole), rel=2e-4)


def test_a_ratio_compares_the_samples_of_one_round():
    ours, theirs = Outcome(samples=[1, 1, 3]), Outcome(samples=[2, 6, 6])  # the machine slows down in the second round
    assert ours.time_over(theirs) == 0.5
    assert math.isnan(ours.time_over(Outcome()))


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_gpu_is_busy_when_its_timer_starts(repeats):
    log = []
    event = mock.Mock(record=lambda: log.append("event"), elapsed_time=lambda stop: 1.0)
    with mock.patch.multiple(torch.cuda, Event=lambda **_: event, synchronize=lambda device: log.append("idle")):
        time_calls(lambda: log.append("run"), repeats, torch.device("cuda"))
    assert log == ["idle", "run", "event", *["run"] * repeats, "event"]
