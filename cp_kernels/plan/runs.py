"""Runs: half-open ranges of consecutive positions, or of rows in a tensor."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

Run = tuple[int, int]
Runs = tuple[Run, ...]
Layout = tuple[Runs, ...]  # for each rank, the global positions of its tokens, in the order that it holds them
Depths = tuple[tuple[int, int, int], ...]  # (start, stop, the number of runs that cover it)


def count(runs: Iterable[Run]) -> int:
    return sum(stop - start for start, stop in runs)


def share(total: int, parts: int, index: int) -> int:
    """The size of part `index` as `tensor_split` gives it. No branch, so a symbolic `total` adds no guard."""
    return (total + parts - 1 - index) // parts


def shares(total: int, parts: int) -> list[int]:
    return [share(total, parts, index) for index in range(parts)]


def consecutive(sizes: Iterable[int], start: int = 0) -> Runs:
    """Runs of the given sizes, end to end. Empty ones are kept."""
    return tuple(pairwise(accumulate(sizes, initial=start)))


def with_rows(runs: Iterable[Run]) -> Iterator[tuple[Run, int]]:
    """Each run, and its first row in a tensor that holds the runs end to end."""
    row = 0
    for start, stop in runs:
        yield (start, stop), row
        row += stop - start


def coalesce(runs: Iterable[Run]) -> Runs:
    """The same positions in the same order, in as few runs as possible."""
    joined: list[Run] = []
    for start, stop in runs:
        if start == stop:
            continue
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], stop)
        else:
            joined.append((start, stop))
    return tuple(joined)


def union(runs: Iterable[Run]) -> Runs:
    """Every position in any of the runs, once, in ascending order."""
    joined: list[Run] = []
    for start, stop in sorted(runs):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        elif start < stop:
            joined.append((start, stop))
    return tuple(joined)


def select(runs: Runs, rows: Iterable[Run]) -> Runs:
    """The positions at `rows` of a tensor whose rows hold the positions `runs`."""
    firsts = list(accumulate((stop - start for start, stop in runs), initial=0))
    return coalesce(
        (runs[index][0] + max(first - firsts[index], 0), min(runs[index][1], runs[index][0] + last - firsts[index]))
        for first, last in rows
        for index in range(bisect_right(firsts, first) - 1, min(bisect_left(firsts, last), len(runs)))
    )


def ascending_order(runs: Runs) -> Runs:
    """The rows of a tensor that holds the positions `runs`, in the order of those positions."""
    return coalesce((row, row + stop - start) for (start, stop), row in sorted(with_rows(runs)))


def depths(runs: Iterable[Run], length: int) -> Depths:
    """`range(length)`, cut at every end of a run."""
    change = {0: 0, length: 0}
    for start, stop in runs:
        change[start] = change.get(start, 0) + 1
        change[stop] = change.get(stop, 0) - 1
    cuts = sorted(change)
    covering = accumulate(change[cut] for cut in cuts)
    return tuple((start, stop, depth) for (start, stop), depth in zip(pairwise(cuts), covering, strict=False))


def ring_layout(layout: Layout, ulysses: int) -> Layout:
    """What each ring rank holds once Ulysses has gathered its ranks' tokens, in rank order."""
    return tuple(
        coalesce(run for runs in layout[first : first + ulysses] for run in runs)
        for first in range(0, len(layout), ulysses)
    )
