"""From regions in global positions to blocks in the rows of two ranks.

Where a rank's positions ascend, an interval of them is an interval of rows, however many runs it spans. So a rectangle
stays one block, and a diagonal becomes a staircase with a step for each run that it crosses.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, pairwise

from cp_kernels.plan.block import Block, join, tight
from cp_kernels.plan.regions import Regions
from cp_kernels.plan.runs import Run, Runs, coalesce, count, union


class _Ascent:
    """Consecutive rows whose positions ascend."""

    def __init__(self, runs: Runs, first_row: int) -> None:
        self.starts, self.stops = starts, stops = [start for start, _ in runs], [stop for _, stop in runs]
        self.rows = rows = list(accumulate((stop - start for start, stop in runs), initial=first_row))

        def row(position: int) -> int:
            """Return the first row whose position is not below this one."""
            index = bisect_right(stops, position)
            return rows[index] + max(position - starts[index], 0) if index < len(starts) else rows[index]

        self.row = cache(row)  # a block matrix asks for the same few again and again

    def runs_within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield the start and stop of each run's part of these positions, and the offset from a position to its row."""
        for index in range(bisect_right(self.stops, start), bisect_left(self.starts, stop)):
            yield max(start, self.starts[index]), min(stop, self.stops[index]), self.rows[index] - self.starts[index]


class Rows:
    """A rank's tokens, for looking up by position."""

    def __init__(self, runs: Runs) -> None:
        self.ascents: list[_Ascent] = []
        row = 0
        for ascent in ascents(runs):
            self.ascents.append(_Ascent(ascent, row))
            row += count(ascent)

    def at(self, positions: Iterable[Run]) -> Runs:
        """Return the rows that hold some ascending runs of positions, in ascending order."""
        rows = (ascent.row for ascent in self.ascents)
        return coalesce([(row(start), row(stop)) for row in rows for start, stop in positions])


def ascents(runs: Runs) -> list[Runs]:
    """Return the runs, cut wherever the positions fall back."""
    runs = coalesce(runs)
    falls = [index for index in range(1, len(runs)) if runs[index][0] < runs[index - 1][1]]
    return [runs[start:stop] for start, stop in pairwise([0, *falls, len(runs)]) if start < stop]


def blocks_of(regions: Regions, queries: Rows, keys: Rows) -> list[Block]:
    """Return every visible pair, once, in tight blocks."""
    blocks = []
    for q_start, q_stop, positions in regions.strips:
        if columns := keys.at(positions):
            for top, bottom in queries.at(((q_start, q_stop),)):
                blocks += [
                    Block(top, bottom, start, stop, start - bottom + 1, stop - 1 - top) for start, stop in columns
                ]
    for key_ascent in keys.ascents:
        for band in regions.bands:
            if key_ascent.row(band.k_start) < key_ascent.row(band.k_stop):
                for query_ascent in queries.ascents:
                    blocks += join(_staircase(band, query_ascent, key_ascent), band.has_lower_edge)
    return sorted(blocks)


def seen_by(regions: Regions, queries: Rows) -> Runs:
    """Return the positions of the keys that these queries see. Each region must hold one of them."""
    seen = {run for strip in regions.strips for run in strip.keys}
    for q_start, q_stop, k_start, k_stop, lower, upper in regions.bands:
        for ascent in queries.ascents:
            for start, stop, _ in ascent.runs_within(q_start, q_stop):
                seen.add((max(k_start, start + lower), min(k_stop, stop + upper)))
    return union(seen)


def _staircase(band: Block, queries: _Ascent, keys: _Ascent) -> Iterator[Block]:
    """Yield a block for each stretch of queries over which both edges stay with one run of keys and its gap."""
    q_start, q_stop, k_start, k_stop, lower, upper = band
    first, last, final_run = keys.row(k_start), keys.row(k_stop), bisect_left(keys.starts, k_stop) - 1
    for query, run_stop, to_row in queries.runs_within(q_start, q_stop):
        while query < run_stop:
            low = bisect_right(keys.stops, max(query + lower, k_start))
            if low > final_run:
                return
            high = min(max(bisect_right(keys.starts, query + upper + 1) - 1, low), final_run)
            stop = min(run_stop, keys.stops[low] - lower)
            if high < final_run:
                stop = min(stop, keys.starts[high + 1] - upper)
            block = tight(
                query + to_row,
                stop + to_row,
                max(first, keys.rows[low]),
                min(last, keys.rows[high + 1]),
                lower + keys.rows[low] - keys.starts[low] - to_row,
                upper + keys.rows[high] - keys.starts[high] - to_row,
            )
            if block is not None:
                yield block
            query = stop
