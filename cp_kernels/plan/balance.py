"""Layouts: which rank gets which positions."""

import heapq

from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.mask import Mask
from cp_kernels.plan.runs import Layout, Runs, coalesce, consecutive, select, shares
from cp_kernels.plan.work import CausalWork

# Finer chunks balance better, but cut more documents across ranks, which costs messages and launches.
CHUNKS_PER_RANK = (1, 2, 4, 8, 16, 32)
_GOOD_ENOUGH = 1.04  # the busiest rank's work over the mean


def in_rank_order(sizes: list[int]) -> Layout:
    return tuple(coalesce([run]) for run in consecutive(sizes))


@sized_cache(64, 8 << 20, lambda layout, length, ring, ulysses, mask: 40 * len(mask.documents) + 4000 * len(layout))
def balanced(length: int, ring: int, ulysses: int, mask: Mask) -> Layout:
    """The coarsest layout that evens out the ring ranks' work. Ranks get as many tokens as `tensor_split` gives."""
    sizes = shares(length, ring * ulysses)
    columns = [sizes[first : first + ulysses] for first in range(0, len(sizes), ulysses)]
    work = CausalWork(mask)
    total = work.of(((0, length),))
    candidates = []
    for chunks in CHUNKS_PER_RANK:
        layout = _assign([sum(column) for column in columns], chunks, work)
        busiest = max(map(work.of, layout))
        candidates.append((busiest, chunks, layout))
        if busiest * ring <= _GOOD_ENOUGH * total:
            break
    _, _, layout = min(candidates)
    return tuple(
        select(runs, [rows]) for runs, column in zip(layout, columns, strict=True) for rows in consecutive(column)
    )


def _assign(sizes: list[int], chunks: int, work: CausalWork) -> Layout:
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
