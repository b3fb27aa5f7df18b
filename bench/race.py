"""The package's timing, with the command line's settings, and its outcomes as rows."""

import math
from collections.abc import Iterable, Mapping

from bench import cold_cache
from bench.results import SPREAD, TIME, Row
from bench.settings import Settings
from cp_kernels.diagnostics import timing
from cp_kernels.diagnostics.timing import Contender, Trial, Unavailable, explain, from_all_ranks

__all__ = ["Contender", "Outcome", "Trial", "Unavailable", "WrongPeer", "check", "explain", "from_all_ranks", "race"]

_SECONDS_PER_RACE = {"cuda": 1.5, "cpu": 12.0}  # a CPU's times scatter more


class WrongPeer(timing.WrongResult):
    """Another library ran, and its result is wrong."""


class Outcome(timing.Outcome):
    def row(self, case: str, contender: str, derived: Mapping[str, float]) -> Row:
        """Return the contender's row, without the figures that are NaN."""
        if self.trial is None:
            return Row(case, contender, {}, self.status, self.reason)
        figures = {TIME: self.seconds * 1e3, SPREAD: 100 * self.spread, **derived}
        values = {column: value for column, value in figures.items() if not math.isnan(value)}
        return Row(case, contender, values if self.status else values | {"error": self.error}, self.status, self.reason)


class Outcomes(dict[str, Outcome]):
    def __missing__(self, contender: str) -> Outcome:
        """A contender that was skipped has no time to compare with."""
        return Outcome()

    def fastest(self, names: Iterable[str]) -> Outcome:
        """Return the fastest of the contenders that were timed."""
        timed = [self[name] for name in names if self[name].samples]
        return min(timed, key=lambda outcome: outcome.seconds, default=Outcome())


def check(case: str, contenders: Mapping[str, Contender], settings: Settings) -> Outcomes:
    outcomes = Outcomes({name: Outcome() for name in contenders if not settings.skips(name)})
    timing.check(case, contenders, outcomes)
    return outcomes


def race(case: str, contenders: Mapping[str, Contender], settings: Settings, cold: bool = False) -> Outcomes:
    """Where there is a process group, all of its ranks call this, and a sample is the slowest rank's time.

    With `cold`, which is for one device, each call on a GPU starts with a cold L2 cache.
    """
    outcomes, seconds = check(case, contenders, settings), _SECONDS_PER_RACE[settings.device.type]
    timer = cold_cache.time_calls if cold and settings.on_gpu else None
    timing.time_in_rounds(case, outcomes, settings.device, seconds, settings.rounds, timer=timer)
    return outcomes
