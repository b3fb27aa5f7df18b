"""Checking contenders, then timing them in turns, so that a drifting machine slows them all alike."""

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

from bench import progress
from bench.results import FAILED, SPREAD, TIME, UNAVAILABLE, WRONG, Row
from bench.settings import Settings

_T = TypeVar("_T")

_SHORTEST_SAMPLE = 0.01  # seconds; a shorter call is repeated
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 21
_SECONDS_PER_RACE = {"cuda": 1.5, "cpu": 12.0}  # a CPU's times scatter more


class Unavailable(Exception):
    """A contender cannot run here, for the reason given. That is not a failure."""


class WrongPeer(Exception):
    """Another library ran, and its result is wrong."""


class Trial(NamedTuple):
    run: Callable[[], object]
    check: Callable[[], float]  # runs it too, and returns its error, or raises if that is too large


Contender = Callable[[], Trial]  # it prepares itself only when called, so that whatever it raises is its own failure


@dataclass
class Outcome:
    trial: Trial | None = None  # None if it cannot run
    error: float = 0.0
    samples: list[float] = field(default_factory=list)
    status: str = ""
    reason: str = ""

    @property
    def seconds(self) -> float:
        """The median. Without one it is NaN, and so is whatever is derived from it, which `row` then leaves out."""
        return statistics.median(self.samples) if self.samples else math.nan

    def time_over(self, other: "Outcome") -> float:
        """The median of the rounds' ratios, in which the machine's drift cancels, as it does not between medians."""
        if not self.samples or not other.samples:
            return math.nan
        return statistics.median(own / theirs for own, theirs in zip(self.samples, other.samples, strict=True))

    def row(self, case: str, contender: str, derived: Mapping[str, float]) -> Row:
        if self.trial is None:
            return Row(case, contender, {}, self.status, self.reason)
        values = {TIME: self.seconds * 1e3} if self.samples else {}
        if len(self.samples) > 1:
            lower, _, upper = statistics.quantiles(self.samples, method="inclusive")
            values[SPREAD] = 100 * (upper - lower) / self.seconds
        values |= {column: value for column, value in derived.items() if not math.isnan(value)}
        return Row(case, contender, values if self.status else values | {"error": self.error}, self.status, self.reason)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An exception on any rank puts the contender out on all of them."""
        verdict = None
        try:
            yield
        except Unavailable as error:
            verdict = UNAVAILABLE, str(error)
        except WrongPeer as error:
            verdict = WRONG, str(error)
        except Exception as error:
            verdict = FAILED, explain(error)
        if verdict := next(filter(None, from_all_ranks(verdict)), None):
            self.samples, (self.status, self.reason) = [], verdict
            self.trial = self.trial if self.status == WRONG else None


class Outcomes(dict[str, Outcome]):
    def __missing__(self, contender: str) -> Outcome:
        """A contender that was skipped has no time to compare with."""
        return Outcome()


def check(case: str, contenders: Mapping[str, Contender], settings: Settings) -> Outcomes:
    outcomes = Outcomes({name: Outcome() for name in contenders if not settings.skips(name)})
    for index, (name, outcome) in enumerate(outcomes.items()):
        progress.tell(f"{case}: checking {name}", index, len(outcomes))
        with outcome.attempt():
            outcome.trial = contenders[name]()
        if outcome.trial:
            with outcome.attempt():
                outcome.error = outcome.trial.check()
            outcome.error = max(from_all_ranks(outcome.error))
    return outcomes


def race(case: str, contenders: Mapping[str, Contender], settings: Settings) -> Outcomes:
    """Where there is a process group, all of its ranks call this, and a sample is the slowest rank's time."""
    outcomes = check(case, contenders, settings)
    estimates = {name: took for name, outcome in outcomes.items() if (took := _sample(outcome, 1, settings.device))}
    repeats = {name: math.ceil(_SHORTEST_SAMPLE / seconds) for name, seconds in estimates.items()}
    names = list(repeats)
    if not names:
        return outcomes
    affordable = _SECONDS_PER_RACE[settings.device.type] / sum(estimates[name] * repeats[name] for name in names)
    rounds = settings.rounds or min(max(int(affordable), _FEWEST_ROUNDS), _MOST_ROUNDS)
    for turn in range(rounds):
        progress.tell(f"{case}: timing", turn, rounds)
        # Every other round runs backwards, so that nobody always inherits the same caches and clock speed.
        for name in names[:: -1 if turn % 2 else 1]:
            if seconds := _sample(outcomes[name], repeats[name], settings.device):
                outcomes[name].samples.append(seconds)
    return outcomes


def _sample(outcome: Outcome, repeats: int, device: torch.device) -> float | None:
    """Seconds for one call; None for a contender that is out."""
    if outcome.trial is None or outcome.status:
        return None
    seconds = 0.0
    with outcome.attempt():
        gc.disable()
        try:
            seconds = _time(outcome.trial.run, repeats, device)
        finally:
            gc.enable()
    return max(from_all_ranks(seconds)) / repeats if outcome.trial else None


def _time(run: Callable[[], object], repeats: int, device: torch.device) -> float:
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
    """One line that says what was raised, and where."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]} ({where})"
