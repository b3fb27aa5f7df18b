"""cp-kernels' benchmarks, on a CPU, on one GPU or under torchrun.

Each result is checked before it is timed, and contenders are interleaved. A time is a median, its spread is the
interquartile range, and its error is relative to plain torch in fp32. A ratio of times is the median of the rounds'
ratios. The exit status is 1 if any contender failed.
"""

import argparse
import os
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bench import machine
from bench.problem import MASKS
from bench.race import Unavailable, explain
from bench.results import FAILED, UNAVAILABLE, Report, Row, Table
from bench.settings import Rates, Settings
from bench.suites import (
    attention,
    blocks,
    compiled,
    gradients,
    host,
    kernels,
    link,
    memory,
    meshes,
    models,
    pipeline,
    replay,
    scale,
    sparse,
    stages,
    traffic,
    warm,
)
from cp_kernels.diagnostics import progress
from cp_kernels.diagnostics.outputs import replace_file, why_not_writable

# Under torchrun only these need the other ranks, so they come first and those ranks can leave.
_ON_ALL_RANKS = {"attention": attention, "pipeline": pipeline}
SUITES = _ON_ALL_RANKS | {
    "kernels": kernels,
    "blocks": blocks,
    "sparse": sparse,
    "replay": replay,
    "stages": stages,
    "link": link,
    "host": host,
    "warm": warm,
    "models": models,
    "compiled": compiled,
    "gradients": gradients,
    "traffic": traffic,
    "meshes": meshes,
    "scale": scale,
    "memory": memory,
}


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    leads = not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"
    if leads:  # the other ranks write nothing, and may be on nodes without these folders
        _check_outputs(options)
    console = Console(width=None if sys.stdout.isatty() else 150, quiet=not leads, markup=False, highlight=False)
    if options.load:
        report = _load(options.load)
        console.print(_heading(report), *report.tables)
        if leads:
            _save(report, options.json)
    else:
        settings = _settings(options)
        report = Report(shlex.join(["python", "-m", "bench", *arguments]), machine.describe(settings.device))
        console.print(_heading(report))
        names = [name for name in SUITES if name in (options.suites or SUITES) and (leads or name in _ON_ALL_RANKS)]
        for table in _run(names, settings, console):
            report.tables.append(table)
            console.print(table)
            if leads:
                _save(report, options.json)  # each time, so that a crash loses little
    if options.plot and leads:
        from bench import plots

        console.print("\nPlots:", *map(str, plots.draw(report, options.plot)))
    return int(bool(report.failures))


def _refuse(problem: str) -> NoReturn:
    print(f"python -m bench: error: {problem}", file=sys.stderr)
    raise SystemExit(2)


def _load(path: Path) -> Report:
    try:
        return Report.load(path)
    except OSError as error:
        _refuse(f"--load cannot read {path}: {error.strerror}")
    except ValueError as error:
        _refuse(f"--load cannot use {path}: {error}")


def _save(report: Report, path: Path | None) -> None:
    try:
        if path is not None:
            replace_file(path, report.to_json(indent=1))
    except OSError as error:
        _refuse(f"--json cannot write {path}: {error.strerror}. Any earlier file is unchanged")


def _check_outputs(options: argparse.Namespace) -> None:
    """Exit if the results could not be saved, before any is measured."""
    if options.json and (reason := why_not_writable(options.json)):
        _refuse(f"--json {reason}")
    if options.plot:
        nearest = next(path for path in (options.plot, *options.plot.absolute().parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            _refuse(f"--plot cannot write in {options.plot}: {nearest} is not a writable folder")


def _heading(report: Report) -> str:
    return f"{report.command}\n" + "; ".join(f"{name}: {value}" for name, value in report.machine.items())


def _run(names: Sequence[str], settings: Settings, console: Console) -> Iterator[Table]:
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    # It is redrawn only between samples: a thread that did so would disturb them.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        whole, part = bar.add_task("", total=len(names)), bar.add_task("")
        progress.listeners.append(
            lambda update: bar.reset(part, description=update.doing, completed=update.done, total=update.total)
        )
        for index, name in enumerate(names):
            bar.update(whole, description=name, completed=index, refresh=True)
            try:
                yield from SUITES[name].run(settings)
            except Unavailable as error:
                yield Table(name, name, [Row(name, "the rest of the suite", {}, UNAVAILABLE, str(error))])
            except Exception as error:
                traceback.print_exc()
                yield Table(name, name, [Row(name, "the rest of the suite", {}, FAILED, explain(error))])
        progress.listeners.pop()


def _settings(options: argparse.Namespace) -> Settings:
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (gpus := torch.cuda.device_count()):
            _refuse(f"--device cuda needs GPU {device.index}, and torch finds {gpus or 'no'} GPUs; use --device cpu")
        torch.cuda.set_device(device)
    return Settings(
        device,
        options.dtype and getattr(torch, options.dtype),
        options.tokens,
        options.heads,
        tuple(options.ranks),
        tuple(options.shape),
        tuple(options.mask),
        options.link,
        Rates(*options.rates),
        options.rounds,
        tuple(options.skip),
    )


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    summaries = "\n".join(f"  {name:10} {(suite.__doc__ or '').splitlines()[0]}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"suites:\n{summaries}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--plot", type=Path, metavar="FOLDER", help="draw a PNG for each table")
    add("--load", type=Path, metavar="FILE", help="run nothing: show or plot saved JSON, or a GPU report")
    add("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one; ranks that it starts use the CPU")
    add("--dtype", choices=("float32", "bfloat16", "float16"))
    add("--tokens", type=int, help="of one rank")
    add("--heads", type=int)
    add("--ranks", type=int, nargs="+", default=(), help="the worlds of the suites that run or model several ranks")
    add(
        "--shape",
        nargs="+",
        default=(),
        choices=attention.MODELS,
        help="for attention; without flux, replay leaves Ulysses out",
    )
    add("--mask", nargs="+", default=(), choices=MASKS, help="for blocks and replay")
    add("--link", type=float, metavar="GBIT", help="put attention's or scale's ranks behind a link of this rate")
    add(
        "--rates",
        type=float,
        nargs=3,
        default=Rates(),
        metavar=("TFLOPS", "NODE", "NETWORK"),
        help="for scale: TFLOP/s, and Gbit/s within and between nodes",
    )
    add("--rounds", type=int, help="samples of each contender; default: 3 to 21, as time allows")
    add("--skip", nargs="+", default=(), metavar="WORD", help="leave out the contenders whose names contain one")
    options = parser.parse_args(arguments)

    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    numbers = (options.tokens, options.heads, options.link, options.rounds, *options.rates)
    if any(number is not None and number <= 0 for number in numbers) or min(options.ranks, default=2) < 2:
        parser.error("numbers must be positive, and --ranks at least 2")
    if options.plot and find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib; install it, or save --json and plot elsewhere with --load")
    return options


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
