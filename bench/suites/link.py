"""Where a ring's step goes on a slow link, beyond the arithmetic: a trace of its kernels and its waits."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import cp_kernels
from bench import peers, ranks, sleeping, step
from bench.meter import Meter
from bench.problem import FORWARD, PRODUCTS, STEP, Problem, runner
from bench.results import Row, Table
from bench.settings import Settings
from bench.suites.attention import MODELS, shape_of
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.parallel.transport import Transfer

SHARE = "% of the floor"
_KERNELS = [(cpu_flash.KERNEL, "run_forward"), (cpu_flash.KERNEL, "run_backward")]


def run(settings: Settings) -> Iterator[Table]:
    settings, link = replace(settings, device=torch.device("cpu")), settings.link or MODELS["slow-link"].link
    assert link is not None
    yield from ranks.on_own_ranks(partial(_tables, link, settings), [2], link)


def _tables(link: float, settings: Settings) -> Iterator[Table]:
    shape, rounds = shape_of(MODELS["slow-link"], 2, settings), settings.rounds or 15
    problem, mesh = Problem(shape, settings.attention_dtype, settings.device), peers.make_mesh(2, 1, settings.device)
    trials = step.floor(problem, 1), peers.ours(problem, STEP, mesh)
    for trial in trials:
        trial.check()
    floors, steps = zip(*([_trace(trial.run) for trial in trials] for _ in range(rounds)), strict=True)
    floor = statistics.median(each["thread"] for each in floors)
    costs = {
        "block kernels, beyond the floor": lambda t: t["kernel thread"] - floor,
        "merges, sums and Python": lambda t: t["thread"] - t["kernel thread"],
        "gloo's threads, with the TCP stack": lambda t: t["process"] - t["thread"],
    }
    rows = [_row("processor time", "the floor", floor, floor)]
    rows += [_row("processor time", name, statistics.median(map(cost, steps)), floor) for name, cost in costs.items()]

    with Meter() as meter:
        trials[1].run()
    busy = 2 * meter.sent_bytes * 8 / (link * 1e9)  # both ranks share it
    rows.append(_row("calculated", "the link is busy, mostly beside the kernels", busy, floor))

    sharding = cp_kernels.Sharding.contiguous(shape.keys, mesh)
    attend = partial(cp_kernels.attention, sharding=sharding, block="native")
    tensors = [sharding.split(x) for x in (problem.query, problem.key, problem.value, problem.dout)]
    pairs = shape.queries // 2 * shape.keys * shape.heads * PRODUCTS[STEP] / PRODUCTS[FORWARD]
    for name, seconds in (("the floor's time", floor), ("1.25 times the link's", 1.25 * busy), ("the link's", busy)):
        with sleeping.SleepingKernel(seconds / pairs).as_native():
            _, *traces = (_trace(runner(attend, STEP, *tensors)) for _ in range(rounds + 1))
        waits = statistics.median(each["wait clock"] for each in traces)
        rows.append(_row("waits for the link", f"kernels that sleep for {name}", waits, seconds))
    notes = [
        "Medians, on the first rank. A rank with one core pays all of the processor times, and the waits.",
        "A kernel that sleeps takes no core, as a device's does, so other load moves it little. Its time is its floor.",
    ]
    title = f"A ring's training step on 2 CPU ranks, {shape.keys // 2:,} tokens each, behind {link:g} Gbit/s"
    yield Table("link", title, rows, notes, plotted=SHARE)


def _row(case: str, part: str, seconds: float, floor: float) -> Row:
    return Row(case, part, {"ms": 1e3 * seconds, SHARE: 100 * seconds / floor})


def _trace(run: Callable[[], object]) -> dict[str, float]:
    """Return one run's seconds by each clock: in all, as "thread", and in its parts, as "kernel thread"."""
    seconds: defaultdict[str, float] = defaultdict(float)
    clocks = {"clock": time.perf_counter, "thread": time.thread_time, "process": time.process_time}

    def timed(prefix: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            starts = {name: clock() for name, clock in clocks.items()}
            result = function(*arguments)
            for name, clock in clocks.items():
                seconds[prefix + name] += clock() - starts[name]
            return result

        return call

    with ExitStack() as stack:
        for prefix, (owner, name) in [("wait ", (Transfer, "wait")), *(("kernel ", each) for each in _KERNELS)]:
            stack.enter_context(mock.patch.object(owner, name, timed(prefix, getattr(owner, name))))
        dist.barrier()
        timed("", run)()
    return seconds
