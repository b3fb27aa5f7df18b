"""How a launch's programs fill a GPU, by counting: each goes, in order, to the first slot that is free.

A slot is room for one program on a multiprocessor. Time is counted in the columns of `tiles.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heapreplace
from typing import NamedTuple

from cp_kernels.plan.pieces import MAX_TERMS

# Writing a tile's partial dK/dV in fp32 and reading it again takes an H100 about as long as this many queries.
PARTIAL_SUM_COLUMNS = 400
_FULL_ENOUGH = 0.9


class Split(NamedTuple):
    """How many programs share a tile of dK/dV: by the query heads of its K/V head, and by its queries."""

    head_parts: int = 1
    query_parts: int = 1

    @property
    def parts(self) -> int:
        return self.head_parts * self.query_parts


def programs(num_tiles: int, heads: int, section_heads: int) -> Iterator[tuple[int, int]]:
    """Each program's head and tile, in the order of the kernels' `read_tile`. `heads` spans the batch."""
    for stop in reversed(range(heads, 0, -section_heads)):
        section = range(max(stop - section_heads, 0), stop)
        yield from ((head, tile) for tile in range(num_tiles) for head in section)


def makespan(durations: Iterable[float], slots: int) -> float:
    """When the last of these programs ends."""
    free_at = [0.0] * slots
    for duration in durations:
        heapreplace(free_at, free_at[0] + duration)
    return max(free_at)


def choose_split(columns: Sequence[int], kv_heads: int, group_size: int, section_heads: int, slots: int) -> Split:
    """The split of tiles with these `columns` that ends soonest, or the first that keeps the slots busy enough."""
    least = sum(columns) * kv_heads * group_size / slots  # with no slot ever idle
    if least >= max(columns) * group_size / (1 - _FULL_ENOUGH):  # no slot idles for longer than the longest tile
        return Split()
    ends = {}
    for parts in range(1, MAX_TERMS + 1):
        head_parts = max(count for count in range(1, parts + 1) if not (parts % count or group_size % count))
        durations = [count * group_size / parts + PARTIAL_SUM_COLUMNS * (parts > 1) for count in columns]
        order = programs(len(columns), kv_heads * parts, section_heads * parts)
        end = ends[Split(head_parts, parts // head_parts)] = makespan((durations[tile] for _, tile in order), slots)
        if least >= _FULL_ENOUGH * end:
            break
    return min(ends, key=ends.__getitem__)
