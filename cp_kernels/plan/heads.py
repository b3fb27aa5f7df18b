"""Assigning heads to Ulysses ranks."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from cp_kernels.plan.runs import Run, consecutive, shares


class Heads(NamedTuple):
    """Some query heads, and the K/V heads that they use."""

    query: Run
    kv: Run


HeadAssignment = tuple[tuple[Heads, ...], ...]  # for each group of a pipeline, each rank's heads, which may be none


@lru_cache(maxsize=64)
def assign_heads(heads: int, kv_heads: int, ranks: int, groups: int) -> HeadAssignment:
    """Query heads are assigned evenly. Groups end where K/V heads do, so that a K/V head goes to a rank only once."""
    per_kv = heads // kv_heads
    assigned = []
    for start, stop in consecutive(shares(heads, ranks)):
        first = start // per_kv
        used = -(-stop // per_kv) - first if start < stop else 0
        assigned.append([_users((start, stop), kv, per_kv) for kv in consecutive(shares(used, groups), first)])
    return tuple(group for group in zip(*assigned, strict=True) if any(start < stop for (start, stop), _ in group))


def regular_parts(heads: Heads, per_kv: int) -> list[Heads]:
    """At most three parts, in each of which every K/V head serves equally many query heads, as kernels require.

    9 query and 3 K/V heads on two ranks give the first rank 3 + 2. The parts count from the rank's first head.
    """
    (q_start, q_stop), (kv_start, kv_stop) = heads
    whole_start, whole_stop = -(-q_start // per_kv), q_stop // per_kv
    cuts = sorted({kv_start, whole_start, whole_stop, kv_stop}) if kv_start < kv_stop else []
    parts = (_users(heads.query, kv, per_kv) for kv in pairwise(cuts))
    return [Heads((q0 - q_start, q1 - q_start), (k0 - kv_start, k1 - kv_start)) for (q0, q1), (k0, k1) in parts]


def separate_copies(assigned: HeadAssignment) -> tuple[HeadAssignment, list[tuple[Run, Run]]]:
    """The same assignment, as if no K/V head were shared between ranks; and each (copy, original) of K/V heads."""
    originals = [heads.kv for group in assigned for heads in group]
    copies = consecutive(stop - start for start, stop in originals)
    fresh = iter(copies)
    separate = tuple(tuple(Heads(heads.query, next(fresh)) for heads in group) for group in assigned)
    return separate, list(zip(copies, originals, strict=True))


def _users(query: Run, kv: Run, per_kv: int) -> Heads:
    """Those of the `query` heads that use the heads `kv`."""
    if kv[0] == kv[1]:
        return Heads((0, 0), (0, 0))
    return Heads((max(query[0], kv[0] * per_kv), min(query[1], kv[1] * per_kv)), kv)
