"""Run the GPU tests, `cp-kernels check` and the GPU benchmarks, in under 9 minutes, and write one Markdown file.

Each part is a process with a time limit, so a crash or a hang costs only that part. The exit status is 1 if any failed.
`python -m bench --load REPORT --plot FOLDER` draws the report's plots on any machine.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import torch

from bench.results import Report

_ROOT = Path(__file__).parent.parent
_SECONDS = 520
_SHOWN = 12_000  # characters of a part's output


class Part(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python
    seconds: float
    is_benchmark: bool = False  # it takes --json


class Result(NamedTuple):
    part: Part
    verdict: str
    seconds: float
    output: str
    report: Report | None

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def phases(gpus: int) -> list[list[Part]]:
    """A phase's parts run at once, so each benchmark has its own. The limits are only for a part that hangs."""

    def benchmark(name: str, seconds: float, *arguments: str) -> list[Part]:
        return [Part(name, ["-m", "bench", *arguments, "--device", "cuda"], seconds, is_benchmark=True)]

    workers = str(min(os.cpu_count() or 1, 12))  # each holds a CUDA context
    tests = ["-m", "pytest", "-m", "gpu", "-n", workers, "-q", "--tb=short", "-rfEs", "--durations=5"]
    # With one GPU, both also run NCCL between ranks that share it. With more, the check's links must be left alone.
    checks = [Part("tests", tests, 240), Part("check", ["-m", "cp_kernels.cli", "check"], 240)]
    found = [
        *([checks] if gpus == 1 else [[part] for part in checks]),
        benchmark("kernels", 90, "kernels"),
        benchmark("blocks", 270, "blocks"),
        benchmark("replay-8", 150, "replay", "--ranks", "8"),
        benchmark("host", 45, "host"),
    ]
    if gpus > 1:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={gpus}"]
        found.append([Part("attention", [*torchrun, "-m", "--", "bench", "attention"], 150, is_benchmark=True)])
    # Last, since it is the longest and the first to be left out. The contenders that it skips would triple its time.
    return [*found, benchmark("replay-64", 120, "replay", "--ranks", "64", "--skip", "block=", "SDPA", "=staged")]


def run(chosen: Sequence[Sequence[Part]], output: Path, seconds: float = _SECONDS) -> bool:
    """The file is rewritten after each part. Returns whether all passed."""
    deadline, results = time.monotonic() + seconds, []
    with ThreadPoolExecutor() as pool:
        for phase in chosen:
            for result in pool.map(lambda part: _run_part(part, min(part.seconds, deadline - time.monotonic())), phase):
                results.append(result)
                print(f"{result.part.name}: {result.verdict} ({result.seconds:.0f} s)", flush=True)
                output.write_text(_markdown(results))
    return all(result.passed for result in results)


def _run_part(part: Part, limit: float) -> Result:
    if limit <= 0:
        return Result(part, "not run: no time was left", 0, "", None)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, data = Path(folder, "log"), Path(folder, "data.json")
        command = [sys.executable, "-u", *part.arguments, *(["--json", str(data)] if part.is_benchmark else [])]
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=_ROOT, stdout=file, stderr=file, start_new_session=True)
        try:
            status = process.wait(limit)
            verdict = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"stopped at its limit of {limit:.0f} s"
        finally:
            process.terminate()  # first, since only torchrun itself can stop its ranks
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would disturb the next part
            process.wait()
        report = None
        with suppress(OSError, ValueError):  # it wrote none, or was stopped half way
            report = Report.load(data)
        return Result(part, verdict, time.monotonic() - began, log.read_text(errors="replace"), report)


def _markdown(results: Sequence[Result]) -> str:
    reports = [result.report for result in results if result.report]
    tables = [table for report in reports for table in report.tables]
    whole = Report("python -m bench.gpu_report", reports[0].machine if reports else {}, tables)
    lines = [f"# GPU report, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC", ""]
    lines += [f"- {name}: {value}" for name, value in whole.machine.items()]
    lines += ["", "| part | result | seconds |", "| --- | --- | ---: |"]
    lines += [f"| {result.part.name} | {result.verdict} | {result.seconds:.0f} |" for result in results]
    for result in results:
        lines += ["", f"## {result.part.name}", "", f"`python {shlex.join(result.part.arguments)}`", ""]
        if result.report:
            lines += [table.markdown() for table in result.report.tables]
        if not (result.report and result.passed):
            lines += ["````text", _shortened(result.output).rstrip(), "````"]
    return "\n".join([*lines, "", whole.to_markdown_data()])


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]}\n[...]\n{text[-_SHOWN:]}"


def main(arguments: Sequence[str]) -> int:
    gpus = torch.cuda.device_count()
    available = phases(gpus)
    names = [part.name for phase in available for part in phase]
    parser = argparse.ArgumentParser("python -m bench.gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="run only these parts")
    options = parser.parse_args(arguments)
    if not gpus:  # the tests would all be skipped, and pass
        parser.error("torch sees no GPU; on a CPU, run `make test` and `python -m bench`")
    passed = run([[part for part in phase if part.name in options.only] for phase in available], options.output)
    print(f"Wrote {options.output}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
