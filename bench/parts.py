"""Running the parts of a GPU report, each as a process with a time limit."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.results import Report

ROOT = Path(__file__).parent.parent
_SHOWN = 12_000  # characters from each end of a part's output
_POLL_SECONDS = 0.05


class Part(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python
    seconds: float  # its limit
    is_benchmark: bool = False  # it takes --json


@dataclass
class Result:
    arguments: Sequence[str]
    verdict: str
    seconds: float
    output: str
    data: str | None  # the JSON of a benchmark's tables, or of those that it finished

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def run_together(parts: Sequence[Part]) -> Iterator[tuple[str, Result]]:
    """Each part's name and result, as it ends. An interruption stops those that still run."""
    with ExitStack() as stack:
        running = [_Running(part, stack) for part in parts]
        while running:
            time.sleep(_POLL_SECONDS)
            for each in list(running):
                if result := each.result():
                    running.remove(each)
                    yield each.part.name, result


class _Running:
    def __init__(self, part: Part, stack: ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.part, self._began = part, time.monotonic()
        self._log, self._data = Path(folder, "log"), Path(folder, "data.json")
        command = [sys.executable, "-u", *part.arguments, *(["--json", str(self._data)] if part.is_benchmark else [])]
        with self._log.open("w") as file:
            self._process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
        self._cleanup = stack.enter_context(ExitStack())
        self._cleanup.callback(self._stop)

    def result(self) -> Result | None:
        """None while it runs and has time left."""
        status, seconds = self._process.poll(), time.monotonic() - self._began
        if status is not None:
            verdict = f"failed with status {status}" if status else "passed"
        elif seconds > self.part.seconds:
            verdict = f"stopped at its limit of {self.part.seconds:.0f} s"
        else:
            return None
        self._cleanup.close()
        data = None
        with suppress(OSError, ValueError):  # it wrote none, or was stopped half way
            data = Report.load(self._data).to_json()
        return Result(self.part.arguments, verdict, seconds, _shortened(self._log.read_text(errors="replace")), data)

    def _stop(self) -> None:
        self._process.terminate()  # first, since only torchrun itself can stop its ranks
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its workers too, which would disturb the next part
        self._process.wait()


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]}\n[...]\n{text[-_SHOWN:]}"
