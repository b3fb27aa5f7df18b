"""Layouts: which rank gets which positions."""

import heapq
from bisect import bisect_left
from itertools import pairwise, product, starmap

from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.runs import Layout, Run, Runs, coalesce, consecutive, select, shares, union
from cp_kernels.plan.work import QueryWork

# Finer chunks balance better, but cut more documents across ranks, which costs messages and launches.
CHUNKS_PER_RANK = (1, 2, 4, 8, 16, 32)
_GOOD_ENOUGH = 1.04  # the busiest rank's work over the mean
_SWAPS_PER_RANK = 4
_SWAP_UNITS = (128, 1)  # tokens. Whole tiles first: they keep a block-sparse mask aligned with the kernels' tiles.


def in_rank_order(sizes: list[int]) -> Layout:
    return tuple(coalesce([run]) for run in consecutive(sizes))


def most_balanced_runs(ring: int, ulysses: int) -> int:
    return ring * (CHUNKS_PER_RANK[-1] + 2 * _SWAPS_PER_RANK + ulysses)


def zigzag(documents: tuple[int, ...], world: int) -> Layout:
    """Each document in `2 * world` equal chunks, of which rank r holds the r-th and the r-th from the end."""
    held: list[list[Run]] = [[] for _ in range(world)]
    for start, stop in pairwise(documents):
        chunk, rest = divmod(stop - start, 2 * world)
        if rest:
            raise ValueError(
                f"a zigzag over {world} ranks needs each document's length to be a multiple of {2 * world}, but the "
                f"one from {start} to {stop} has {stop - start} tokens; pad it, or use Sharding.balanced"
            )
        for rank, runs in enumerate(held):
            runs += [
                (start + rank * chunk, start + (rank + 1) * chunk),
                (stop - (rank + 1) * chunk, stop - rank * chunk),
            ]
    return tuple(map(coalesce, held))


def _balanced_bytes(layout: Layout, length: int, ring: int, ulysses: int, mask: Visibility) -> int:
    return 100 * mask.regions(length, length).entries + 4000 * len(layout)


@sized_cache(64, 8 << 20, _balanced_bytes)
def balanced(length: int, ring: int, ulysses: int, mask: Visibility) -> Layout:
    """The coarsest layout that evens out the ring ranks' work. Ranks get as many tokens as `tensor_split` gives."""
    sizes = shares(length, ring * ulysses)
    columns = [sizes[first : first + ulysses] for first in range(0, len(sizes), ulysses)]
    work = QueryWork(mask.regions(length, length))
    total = work.of(((0, length),))
    candidates = []
    for chunks in CHUNKS_PER_RANK:
        layout = _assign([sum(column) for column in columns], chunks, work)
        busiest = max(map(work.of, layout))
        candidates.append((busiest, chunks, layout))
        if busiest * ring <= _GOOD_ENOUGH * total:
            break
    layout = _swapped(min(candidates)[2], work)
    return tuple(
        select(runs, [rows]) for runs, column in zip(layout, columns, strict=True) for rows in consecutive(column)
    )


def _assign(sizes: list[int], chunks: int, work: QueryWork) -> Layout:
    """The heaviest chunk goes to the idlest rank with room. With two chunks and a causal mask this is the zigzag."""
    if chunks == 1:
        return in_rank_order(sizes)
    length, ring = sum(sizes), len(sizes)
    weights = [work.of((run,)) for run in consecutive(shares(length, ring * chunks))]
    owners = [0] * len(weights)
    idlest = [(0, rank, chunks) for rank in range(ring)]  # (load, rank, room)
    for chunk in sorted(range(len(weights)), key=weights.__getitem__, reverse=True):
        load, rank, room = heapq.heappop(idlest)
        owners[chunk] = rank
        if room > 1:
            heapq.heappush(idlest, (load + weights[chunk], rank, room - 1))

    # The chunks' exact sizes follow from their owners' token counts.
    chunk_sizes = [iter(shares(size, chunks)) for size in sizes]
    held: list[Runs] = [()] * ring
    for rank, run in zip(owners, consecutive(next(chunk_sizes[rank]) for rank in owners), strict=True):
        held[rank] += (run,)
    return tuple(coalesce(runs) for runs in held)


def _swapped(layout: Layout, work: QueryWork) -> Layout:
    """A few queries that see everything outweigh any whole chunk. Trade parts of such runs for the lightest ones."""
    held, loads = list(layout), [work.of(runs) for runs in layout]
    mean, swaps = sum(loads) / len(loads), 0
    for unit in _SWAP_UNITS:
        while max(loads) > _GOOD_ENOUGH * mean and swaps < _SWAPS_PER_RANK * len(held):
            busiest, idlest = loads.index(max(loads)), loads.index(min(loads))
            wanted = min(loads[busiest] - mean / _GOOD_ENOUGH, _GOOD_ENOUGH * mean - loads[idlest])
            if not held[idlest] or (swap := _best_swap(held[busiest], held[idlest], wanted, unit, work)) is None:
                break
            for rank, (given, taken) in ((busiest, swap), (idlest, swap[::-1])):
                held[rank] = union([*_without(held[rank], given), taken])
                loads[rank] = work.of(held[rank])
            swaps += 1
    return tuple(held)


def _best_swap(heavy: Runs, light: Runs, wanted: float, unit: int, work: QueryWork) -> tuple[Run, Run] | None:
    """As many tokens from an end of a run of each, whose work differs by as much of `wanted` as can be."""
    lightest = min(light, key=lambda run: work.of((run,)) / (run[1] - run[0]))
    longest = max(light, key=lambda run: run[1] - run[0])  # to reach heavy queries in the middle of a run

    def swap_of(run: Run, from_start: bool, other: Run) -> tuple[int, tuple[Run, Run]]:
        def parts(tokens: int) -> tuple[Run, Run]:
            end = (run[0], run[0] + tokens) if from_start else (run[1] - tokens, run[1])
            return end, (other[0], other[0] + tokens)

        def gain(tokens: int) -> int:
            given, taken = parts(tokens)
            return work.of((given,)) - work.of((taken,))

        sizes = range(0, min(run[1] - run[0], other[1] - other[0]) + 1, unit)
        tokens = sizes[bisect_left(sizes, True, key=lambda size: gain(size) > wanted) - 1]
        return gain(tokens), parts(tokens)

    moved, swap = max(starmap(swap_of, product(heavy, (True, False), {lightest, longest})))
    return swap if moved > (wanted / 2 if unit > 1 else 0) else None


def _without(runs: Runs, part: Run) -> list[Run]:
    sides = (side for start, stop in runs for side in ((start, min(stop, part[0])), (max(start, part[1]), stop)))
    return [(start, stop) for start, stop in sides if start < stop]
