"""Run `cp-kernels check`, the GPU tests, the demo and the GPU benchmarks, the most valuable first, into one report.

Each part is a process with a time limit, so a crash or a hang costs only that part. Each result is saved as it ends,
and the next run on the same code and GPUs goes on from there. The exit status is 1 if any part failed.
`python -m bench --load REPORT --plot FOLDER` draws the report's plots on any machine.
"""

import argparse
import hashlib
import json
import os
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import goals, machine
from bench.parts import ROOT, Part, Result, run_together
from bench.results import Report
from cp_kernels.diagnostics.outputs import replace_file, why_not_writable

Phase = Sequence[Part]  # parts that run at once

QUICK_SECONDS = 600
_SOURCES = ("bench", "cp_kernels", "csrc", "examples", "tests", "triton_kernels")


def phases(gpus: int) -> list[Phase]:
    """Return the phases, most valuable first: whether results are right, whether goals are met, then other figures."""

    def benchmark(name: str, seconds: float, arguments: str) -> Phase:
        return [Part(name, ["-m", "bench", *arguments.split(), "--device", "cuda"], seconds, is_benchmark=True)]

    def torchrun(ranks: int) -> list[str]:
        return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]

    workers = str(min(os.cpu_count() or 1, 12))  # each holds a CUDA context
    tests = Part("tests", ["-m", "pytest", "-m", "gpu", "-n", workers, "-q", "--tb=short", "-rfEs"], 240)
    check = Part("check", ["-m", "cp_kernels.cli", "check"], 240)
    demo = [*torchrun(gpus if gpus in (2, 3) else 4), "examples/demo.py", *(["--share-gpu"] if gpus == 1 else [])]
    attention = [*torchrun(gpus), "-m", "--", "bench", "attention"]
    found = [
        [check] if gpus > 1 else [check, tests],  # with several GPUs it times the links, which must be idle
        benchmark("replay-goals", 140, "replay --ranks 8 --mask full causal --shape llama --skip block= schedule="),
        benchmark("blocks-goals", 90, "blocks --mask documents --skip ( Flex native"),
        [Part("demo", demo, 100)] if find_spec("diffusers") else [],
        [tests] if gpus > 1 else [],
        [Part("attention", attention, 300, is_benchmark=True)] if gpus > 1 else [],
        benchmark("blocks", 600, "blocks"),
        benchmark("replay-8", 600, "replay --ranks 8"),
        benchmark("sparse", 600, "sparse"),
        benchmark("kernels", 180, "kernels"),
        benchmark("host", 90, "host"),
        benchmark("replay-64", 300, "replay --ranks 64 --skip block= SDPA =staged"),
    ]
    return [phase for phase in found if phase]


def quick(chosen: Sequence[Phase]) -> list[Phase]:
    """Return the first phases, as many as end within ten minutes even if each runs to its limit."""
    limits = [max(part.seconds for part in phase) for phase in chosen]
    return [phase for index, phase in enumerate(chosen) if sum(limits[: index + 1]) < QUICK_SECONDS]


def run(chosen: Sequence[Phase], output: Path, subject: str, again: bool = False) -> bool:
    """Run the parts that have no saved result for this subject, or with `again` all. Returns whether all passed."""
    state = output.with_name(f"{output.name}.state")
    results = _saved_results(state, subject)
    for phase in chosen:
        for part in phase:
            if part.name in results and not again:
                print(f"{part.name}: {results[part.name].verdict} in an earlier run", flush=True)
        for name, result in run_together([part for part in phase if again or part.name not in results]):
            results[name] = result
            print(f"{name}: {result.verdict} ({result.seconds:.0f} s)", flush=True)
            saved = {"subject": subject, "results": {name: asdict(result) for name, result in results.items()}}
            replace_file(state, json.dumps(saved))
            replace_file(output, _markdown(results))
    replace_file(output, _markdown(results))
    return all(results[part.name].passed for phase in chosen for part in phase)


def subject_of_this_run() -> str:
    """Return a digest of what the results are about: the source, the GPUs and the libraries' versions."""
    digest = hashlib.sha256(repr(machine.describe(torch.device("cuda"))).encode())
    for path in sorted(path for folder in _SOURCES for path in (ROOT / folder).rglob("*")):
        if path.suffix in (".py", ".h", ".cpp", ".cu"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _saved_results(state: Path, subject: str) -> dict[str, Result]:
    try:
        saved = json.loads(state.read_text())
        if saved["subject"] == subject:
            return {name: Result(**fields) for name, fields in saved["results"].items()}
        print("The saved results are of other code, GPUs or libraries. Starting again.")
    except FileNotFoundError:
        pass
    except (ValueError, KeyError, TypeError):
        print(f"{state} is damaged. Starting again.")
    return {}


def _markdown(results: Mapping[str, Result]) -> str:
    reports = {name: Report.from_json(result.data) for name, result in results.items() if result.data}
    tables = [table for report in reports.values() for table in report.tables]
    whole = Report("python -m bench.gpu_report", next((report.machine for report in reports.values()), {}), tables)
    lines = [f"# GPU report, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC", ""]
    lines += [f"- {name}: {value}" for name, value in whole.machine.items()]
    lines += ["", "| part | result | seconds |", "| --- | --- | ---: |"]
    lines += [f"| {name} | {result.verdict} | {result.seconds:.0f} |" for name, result in results.items()]
    lines += [""]
    for name, report in reports.items():
        notes = [note for table in report.tables for note in table.notes]
        lines += [f"- {note} ({name})" for note in notes if note.startswith(goals.PREFIX)]
    for name, result in results.items():
        lines += ["", f"## {name}", "", f"`python {shlex.join(result.arguments)}`", ""]
        if name in reports:
            lines += [table.markdown() for table in reports[name].tables]
        if not (name in reports and result.passed):
            lines += ["````text", result.output.rstrip(), "````"]
    return "\n".join([*lines, "", whole.to_markdown_data()])


def main(arguments: Sequence[str]) -> int:
    gpus = torch.cuda.device_count()
    available = phases(gpus)
    names = [part.name for phase in available for part in phase]
    parser = argparse.ArgumentParser("python -m bench.gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--quick", action="store_true", help="only the first parts, which end within ten minutes")
    choice.add_argument("--only", nargs="+", choices=names, default=names, help="only these parts")
    parser.add_argument("--again", action="store_true", help="also run the parts that have a saved result")
    options = parser.parse_args(arguments)
    if not gpus:  # the tests would all be skipped, and pass
        parser.error("torch sees no GPU; on a CPU, run `make test` and `python -m bench`")
    if reason := why_not_writable(options.output):
        parser.error(f"--output {reason}")
    named = [[part for part in phase if part.name in options.only] for phase in available]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's way to end a job
    try:
        passed = run(quick(available) if options.quick else named, options.output, subject_of_this_run(), options.again)
    except KeyboardInterrupt:
        print(f"\nInterrupted. {options.output} has the parts that ended; run this again for the rest.")
        return 130
    print(f"Wrote {options.output}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
