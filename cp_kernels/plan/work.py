"""The work of a set of queries: how many keys they see."""

from bisect import bisect_right
from collections import defaultdict

from cp_kernels.plan.regions import Regions
from cp_kernels.plan.runs import Runs, count


class QueryWork:
    """The number of keys that a query sees is linear in its position, between the corners of the regions."""

    def __init__(self, regions: Regions) -> None:
        jumps: defaultdict[int, int] = defaultdict(int, {0: 0})  # of that number, by position
        bends: defaultdict[int, int] = defaultdict(int)  # and of its slope

        def add(start: int, stop: int, keys: int, slope: int = 0) -> None:
            if start < stop:
                jumps[start] += keys
                jumps[stop] -= keys + slope * (stop - start)
                bends[start] += slope
                bends[stop] -= slope

        for q_start, q_stop, runs in regions.strips:
            add(q_start, q_stop, count(runs))
        for q_start, q_stop, k_start, k_stop, lower, upper in regions.bands:  # a rectangle, less two triangles
            add(q_start, q_stop, k_stop - k_start)
            add(q_start, k_stop - 1 - upper, q_start + upper + 1 - k_stop, slope=1)
            add(k_start - lower, q_stop, 0, slope=-1)

        self._corners = sorted(jumps)
        self._lines: list[tuple[int, int, int]] = []  # at each corner: the work before it, its keys, and the slope
        before = keys = slope = previous = 0
        for corner in self._corners:
            before += _sum_of_line(keys, slope, corner - previous)
            keys, slope, previous = keys + slope * (corner - previous) + jumps[corner], slope + bends[corner], corner
            self._lines.append((before, keys, slope))

    def of(self, queries: Runs) -> int:
        return sum(self.before(stop) - self.before(start) for start, stop in queries)

    def before(self, position: int) -> int:
        index = bisect_right(self._corners, position) - 1
        before, keys, slope = self._lines[index]
        return before + _sum_of_line(keys, slope, position - self._corners[index])


def _sum_of_line(first: int, slope: int, terms: int) -> int:
    return terms * first + slope * terms * (terms - 1) // 2
