"""Checking contenders, then timing them in interleaved rounds, so that a drifting machine slows them all alike.

Where there is a process group, all of its ranks make these calls, and a sample is the slowest rank's time.
"""

import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from cp_kernels.diagnostics import progress

_T = TypeVar("_T")

FAILED, UNAVAILABLE, WRONG = "failed", "unavailable", "wrong"

_SHORTEST_SAMPLE = 0.01  # seconds; a shorter call is repeated
FEWEST_ROUNDS, _MOST_ROUNDS = 3, 21
_HOPELESS_RATIO, _HOPELESS_SECONDS = 4, 0.25  # beyond both, noise cannot explain a first sample


class Unavailable(Exception):
    """A contender cannot run here, for the reason given. That is not a failure."""


class WrongResult(Exception):
    """A contender ran, and its result is wrong. It is not timed, but can be run again."""


class Trial(NamedTuple):
    run: Callable[[], object]
    check: Callable[[], float] = float  # returns its error, or raises if that is too large


Contender = Callable[[], Trial]  # it prepares itself only when called, so that whatever it raises is its own failure
Timer = Callable[[Callable[[], object], int, torch.device], float]  # as `time_calls`


@dataclass
class Outcome:
    trial: Trial | None = None  # None if it cannot run
    error: float = 0.0
    samples: list[float] = field(default_factory=list)
    status: str = ""
    reason: str = ""

    @property
    def seconds(self) -> float:
        """The median. Without one it is NaN, and so is whatever is derived from it."""
        return statistics.median(self.samples) if self.samples else math.nan

    @property
    def spread(self) -> float:
        """The interquartile range over the median. It needs two samples."""
        if len(self.samples) < 2:
            return math.nan
        lower, _, upper = statistics.quantiles(self.samples, method="inclusive")
        return (upper - lower) / self.seconds

    def time_over(self, other: "Outcome") -> float:
        """Return the median of the rounds' ratios, in which the machine's drift cancels."""
        if not self.samples or not other.samples:
            return math.nan
        return statistics.median(own / theirs for own, theirs in zip(self.samples, other.samples, strict=True))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Run a step of the contender's. An exception on any rank marks it as failed on all of them."""
        verdict = None
        try:
            yield
        except Unavailable as error:
            verdict = UNAVAILABLE, str(error)
        except WrongResult as error:
            verdict = WRONG, str(error)
        except Exception as error:
            verdict = FAILED, explain(error)
        if verdict := next(filter(None, from_all_ranks(verdict)), None):
            self.samples, (self.status, self.reason) = [], verdict
            self.trial = self.trial if self.status == WRONG else None


def race(case: str, contenders: Mapping[str, Contender], device: torch.device, seconds: float) -> dict[str, Outcome]:
    """Time contenders to find the fastest. One that is far behind keeps its first sample, and is not timed again."""
    outcomes = {name: Outcome() for name in contenders}
    check(case, contenders, outcomes)
    time_in_rounds(case, outcomes, device, seconds, drop_hopeless=True)
    return outcomes


def medians(
    case: str, runs: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Return each call's median seconds, after a warm-up. Raise RuntimeError on all ranks if one fails."""
    outcomes = {name: Outcome(Trial(run)) for name, run in runs.items()}
    for name, outcome in outcomes.items():
        progress.tell(case)
        with outcome.attempt():
            runs[name]()
    time_in_rounds(case, outcomes, device, seconds)
    for name, outcome in outcomes.items():
        if outcome.status:
            raise RuntimeError(f"{case}, {name}: {outcome.reason}")
    return {name: outcome.seconds for name, outcome in outcomes.items()}


def check(case: str, contenders: Mapping[str, Contender], outcomes: Mapping[str, Outcome]) -> None:
    """Prepare and check the contender of each outcome."""
    for index, (name, outcome) in enumerate(outcomes.items()):
        progress.tell(f"{case}: checking {name}", index, len(outcomes))
        with outcome.attempt():
            outcome.trial = contenders[name]()
        if outcome.trial:
            with outcome.attempt():
                outcome.error = outcome.trial.check()
            outcome.error = max(from_all_ranks(outcome.error))


def time_in_rounds(
    case: str,
    outcomes: Mapping[str, Outcome],
    device: torch.device,
    seconds: float,
    rounds: int | None = None,
    drop_hopeless: bool = False,
    timer: Timer | None = None,
) -> None:
    """Add a sample to each outcome in each round. By default there are as many rounds as fit the seconds, 3 to 21."""
    timer = timer or time_calls
    progress.tell(f"{case}: timing")
    estimates = {name: took for name, outcome in outcomes.items() if (took := _sample(outcome, 1, device, timer))}
    if not estimates:
        return
    limit = max(_HOPELESS_RATIO * min(estimates.values()), _HOPELESS_SECONDS) if drop_hopeless else math.inf
    for name in [name for name, took in estimates.items() if took > limit]:
        outcomes[name].samples.append(estimates.pop(name))
    repeats = {name: math.ceil(_SHORTEST_SAMPLE / took) for name, took in estimates.items()}
    names = list(repeats)
    affordable = seconds / sum(estimates[name] * repeats[name] for name in names)
    rounds = rounds or min(max(int(affordable), FEWEST_ROUNDS), _MOST_ROUNDS)
    for index in range(rounds):
        progress.tell(f"{case}: timing", index, rounds)
        # Every other round runs backwards, so that nobody always inherits the same caches and clock speed.
        for name in names[:: -1 if index % 2 else 1]:
            if took := _sample(outcomes[name], repeats[name], device, timer):
                outcomes[name].samples.append(took)


def _sample(outcome: Outcome, repeats: int, device: torch.device, timer: Timer) -> float | None:
    """Return the seconds of one call, or None for a contender that has failed or is unavailable."""
    if outcome.trial is None or outcome.status:
        return None
    seconds = 0.0
    with outcome.attempt():
        gc.disable()
        try:
            seconds = timer(outcome.trial.run, repeats, device)
        finally:
            gc.enable()
    return max(from_all_ranks(seconds)) / repeats if outcome.trial else None


def time_calls(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Return this rank's seconds for all the calls. The ranks start together."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    from_all_ranks(None)  # a barrier
    # A GPU must be busy while the first timed call is launched, or the host's lead-in counts as its time.
    if repeats > 1 or device.type == "cuda":
        run()
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        return time.perf_counter() - began
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def from_all_ranks(value: _T) -> list[_T]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def explain(error: BaseException) -> str:
    """Return one line that says what was raised, and where."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]} ({where})"
