"""What `cp-kernels check`, `tune` and `explain` print."""

import json
import math
import shlex
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from cp_kernels.diagnostics import progress
from cp_kernels.diagnostics.block_error import INEXACT
from cp_kernels.diagnostics.check import PASSED, Finding, Notice, Result
from cp_kernels.diagnostics.explain import Explanation
from cp_kernels.diagnostics.links import Overlap, PairRate
from cp_kernels.diagnostics.timing import FAILED, UNAVAILABLE
from cp_kernels.diagnostics.tune import MARGIN, PHASES, Ranking, Tuning
from cp_kernels.plan.gpus import Gpu
from cp_kernels.profile import active
from cp_kernels.profile.records import Shape

_COLOURS = {PASSED: "green", INEXACT: "yellow", FAILED: "bold red", UNAVAILABLE: "dim"}


def console(stderr: bool = False, quiet: bool = False) -> Console:
    """It flushes each line, so nothing is lost when NCCL's watchdog aborts the process."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, width=None if is_terminal else 140)


def print_facts(out: Console, facts: Mapping[str, str]) -> None:
    for name, value in facts.items():
        out.print(f"{name:13} {value}", soft_wrap=True)


def print_warning(out: Console, warning: str) -> None:
    out.print(f"warning: {warning}", style="yellow", soft_wrap=True)


def naming(out: Console) -> Callable[[progress.Update], None]:
    """A listener that prints a line for each new piece of work."""
    last = ""

    def listener(update: progress.Update) -> None:
        nonlocal last
        if update.doing != last:
            out.print(f"... {(last := update.doing)}", style="dim", soft_wrap=True)

    return listener


@contextmanager
def progress_bar(out: Console) -> Iterator[None]:
    """Of a tuning. A log gets lines instead."""
    columns = (BarColumn(30), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # It is redrawn only between samples: a thread that did so would disturb them.
    with Progress(*columns, console=out, auto_refresh=False, transient=True, disable=not out.is_terminal) as bar:
        task, done, last = bar.add_task("", total=len(PHASES)), 0.0, ""

        def listener(update: progress.Update) -> None:
            nonlocal done, last
            if (phase := update.doing.split(":")[0]) in PHASES:  # half for the checks, and half for the timing
                done = max(
                    done, PHASES.index(phase) + (update.doing.endswith("timing") + update.done / update.total) / 2
                )
            bar.update(task, completed=done, description=update.doing, refresh=True)
            if not out.is_terminal and update.doing != last:
                out.print(f"{done / len(PHASES):4.0%} {(last := update.doing)}", soft_wrap=True)

        with progress.listening(listener):
            yield


def print_at_once(out: Console, finding: Finding) -> None:
    """What must not be lost if a later check hangs."""
    if isinstance(finding, Notice):
        print_warning(out, finding.warning)
    elif isinstance(finding, PairRate):
        out.print(f"    ranks {finding.ranks[0]} and {finding.ranks[1]}: {_rate(finding.rate)} each way")
    elif isinstance(finding, Result) and finding.status == FAILED:
        out.print(f"    FAILED: {finding.detail}", style=_COLOURS[FAILED], soft_wrap=True)


def print_findings(out: Console, findings: Sequence[Finding]) -> None:
    results = [each for each in findings if isinstance(each, Result)]
    table = Table("argument", "kernel", "mesh", "result", Column("detail", overflow="fold"))
    for kind, kernel, mesh, status, detail in results:
        table.add_row(kind, kernel, mesh, Text(status, _COLOURS[status]), Text(detail))
    out.print(table)
    if pairs := sorted((each for each in findings if isinstance(each, PairRate)), key=lambda pair: pair.rate):
        median, (first, second) = statistics.median(pair.rate for pair in pairs), pairs[0].ranks
        out.print(f"Link bandwidth: median {_rate(median)}; slowest {_rate(pairs[0].rate)}, ranks {first} and {second}")
    for each in findings:
        if isinstance(each, Overlap):
            out.print(f"Overlap: attention hid {each.hidden:.0%} of a transfer of {1e3 * each.transfer:.3g} ms")
        elif isinstance(each, Notice):
            print_warning(out, each.warning)
    counts = Counter(result.status for result in results)
    out.print(", ".join(f"{counts[status]} {status}" for status in _COLOURS if counts[status] or status != INEXACT))


def findings_as_json(facts: Mapping[str, str], findings: Sequence[Finding]) -> str:
    overlaps = ({**each._asdict(), "hidden": each.hidden} for each in findings if isinstance(each, Overlap))
    report = {
        "environment": facts,
        "results": [each._asdict() for each in findings if isinstance(each, Result)],
        "links": [each._asdict() for each in findings if isinstance(each, PairRate)],
        "overlap": next(overlaps, None),
        "warnings": [each.warning for each in findings if isinstance(each, Notice)],
    }
    return json.dumps(report, indent=2)


def print_tuning(out: Console, tuning: Tuning) -> None:
    profile = tuning.profile
    rates, machine = profile.rates, profile.machine
    out.print(f"\n{machine.ranks} x {' or '.join(machine.devices)}, {machine.backend}")
    out.print(f"Compute: {rates.flop_rate / 1e12:.3g} TFLOP/s, and {_rate(rates.memory_rate)} of memory")
    for traffic, between_nodes, rate, latency in profile.links:
        where = "between nodes" if between_nodes else "within a node"
        out.print(f"Link for {traffic}, {where}: {_rate(rate)}, latency {1e6 * latency:.0f} us")
    _print_ranking(out, "Block kernels", tuning.blocks)
    _print_ranking(out, "Meshes", tuning.meshes)
    out.print(f"A default keeps its place unless another is {MARGIN - 1:.0%} faster in three rounds of four.")
    for warning in tuning.warnings:
        print_warning(out, warning)


def print_usage(out: Console, tuning: Tuning, path: Path) -> None:
    ring, ulysses, schedule, _ = tuning.profile.meshes[0]
    option = "" if schedule == "auto" else f', schedule="{schedule}"'
    out.print(f"\nWrote {path}. To use it, on every rank:\n", soft_wrap=True)
    out.print(f"export {active.VARIABLE}={shlex.quote(str(path.absolute()))}", soft_wrap=True)
    out.print(f"cp_kernels.parallelize(model, ring={ring}, ulysses={ulysses}{option})", soft_wrap=True)


def print_explanation(out: Console, shape: Shape, value_dim: int, gpu: Gpu, found: Explanation) -> None:
    (major, minor), groups = gpu.capability, found.ulysses_groups
    details = f"sm_{major}{minor}, {gpu.multiprocessors} SMs, {gpu.memory >> 30} GiB"
    facts = {
        "gpus": f"{found.ring * found.ulysses} x {gpu.name} ({details})",
        "call": _describe(shape) + (f", values of {value_dim}" if value_dim != shape.head_dim else ""),
        "mesh": f"ring {found.ring} x ulysses {found.ulysses}",
    }
    around = f"Ulysses ({groups} group{'s' * (groups > 1)} of heads) around " if groups else ""
    for direction, each in found.passes.items():
        facts[direction] = around + (each.staging.describe() if found.ring > 1 else "own keys")
        facts[f"{direction} bytes"] = (
            f"a rank sends up to {_size(each.ring_bytes)} in the ring and {_size(each.ulysses_bytes)} in Ulysses, "
            f"and holds up to {_size(each.buffer_bytes)} of buffers"
        )
    facts |= {"ops": "triton", "block": found.choice.kernel.name}
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    passed_over = (("passed over", f"{name}: {reason}") for name, reason in found.choice.passed_over.items())
    for name, value in (*facts.items(), *passed_over, ("order", found.row.calls), ("evidence", found.row.source)):
        table.add_row(name, Text(value))
    out.print(table)
    out.print("These are the defaults, with no profile, for the libraries that are installed here.")


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else f"{size} bytes"


def _print_ranking(out: Console, title: str, ranking: Ranking) -> None:
    out.print(f"\n{title}, at {_describe(ranking.shape)}", soft_wrap=True)
    table = Table("", "contender", *(Column(name, justify="right") for name in ("ms", "time / first", "spread")))
    timed = [standing for standing in ranking.standings if not standing.status]
    for place, (name, seconds, spread, _, _) in enumerate(timed, 1):
        figures = f"{1e3 * seconds:.2f}", f"{seconds / timed[0].seconds:.2f}"
        table.add_row(str(place), name, *figures, "one sample" if math.isnan(spread) else f"{spread:.0%}")
    out.print(table)
    for name, _, _, status, reason in ranking.standings[len(timed) :]:
        out.print(f"{name}: {status}: {reason}", style=_COLOURS.get(status, _COLOURS[FAILED]), soft_wrap=True)


def _describe(shape: Shape) -> str:
    parts = [
        f"{shape.batch} x {shape.tokens:,} tokens",
        f"{shape.heads} heads ({shape.kv_heads} K/V) of {shape.head_dim}",
        shape.dtype,
        shape.causal and "causal",
        shape.window and f"a window of {shape.window:,}",
        shape.documents and f"{shape.documents:,} documents",
        shape.padding and "padding",
        "forward and backward" if shape.training else "forward",
    ]
    return ", ".join(str(part) for part in parts if part)


def _rate(bytes_a_second: float) -> str:
    gigabytes = bytes_a_second / 1e9
    return f"{gigabytes:,.0f} GB/s" if gigabytes >= 100 else f"{gigabytes:.3g} GB/s"
