"""A mask's visible pairs in global positions, as regions that share no pair."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from cp_kernels.plan.block import Block, tight
from cp_kernels.plan.expression import UNBOUNDED, Strip
from cp_kernels.plan.runs import Layout, Run, count


class Regions(NamedTuple):
    strips: list[Strip]
    bands: list[Block]  # tight; those that a window's edge crosses

    @property
    def pairs(self) -> int:
        in_strips = sum((q_stop - q_start) * count(keys) for q_start, q_stop, keys in self.strips)
        return in_strips + sum(band.pairs for band in self.bands)

    @property
    def entries(self) -> int:
        return sum(len(strip.keys) for strip in self.strips) + len(self.bands)

    def within_window(self, left: int, right: int) -> "Regions":
        if left >= UNBOUNDED and right >= UNBOUNDED:
            return self
        strips = []
        bands = [tight(*band[:4], max(band.lower, -left), min(band.upper, right)) for band in self.bands]
        for q_start, q_stop, keys in self.strips:
            seen_by_all = []
            for start, stop in keys:
                if start >= q_stop - 1 - left and stop <= q_start + right + 1:
                    seen_by_all.append((start, stop))
                elif start < q_stop + right and stop > q_start - left:
                    bands.append(tight(q_start, q_stop, start, stop, -left, right))
            if seen_by_all:
                strips.append(Strip(q_start, q_stop, tuple(seen_by_all)))
        return Regions(strips, [band for band in bands if band is not None])

    def by_rank(self, queries: Layout) -> list["Regions"]:
        """For each rank, the regions that hold one of its queries."""
        runs = sorted((*run, rank) for rank, held in enumerate(queries) for run in held)
        starts, stops, owners = ([run[field] for run in runs] for field in range(3))
        found = [Regions([], []) for _ in queries]
        for strip in self.strips:
            for rank in set(owners[bisect_right(stops, strip.q_start) : bisect_left(starts, strip.q_stop)]):
                found[rank].strips.append(strip)
        for band in self.bands:
            for rank in set(owners[bisect_right(stops, band.q_start) : bisect_left(starts, band.q_stop)]):
                found[rank].bands.append(band)
        return found


def tallest(strips: Iterable[Strip]) -> list[Strip]:
    """Ascending strips that share no query, with keys that several in a row see made one strip, for one kernel call."""
    by_rows: dict[Run, list[Run]] = {}
    first_rows: dict[Run, int] = {}  # of each run of keys in the strip before
    row = 0
    for q_start, q_stop, keys in (*strips, Strip(UNBOUNDED, UNBOUNDED, ())):
        going_on = {run: first_rows.pop(run, q_start) if q_start == row else q_start for run in keys}
        for run, first in first_rows.items():
            by_rows.setdefault((first, row), []).append(run)
        first_rows, row = going_on, q_stop
    return [Strip(*rows, tuple(runs)) for rows, runs in sorted(by_rows.items())]
