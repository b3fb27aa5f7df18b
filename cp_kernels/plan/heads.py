"""Assigning heads to Ulysses ranks."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from cp_kernels.plan.runs import Run, consecutive, count, shares


class Heads(NamedTuple):
    """Some query heads, and the K/V heads that they use."""

    query: Run
    kv: Run


HeadAssignment = tuple[tuple[Heads, ...], ...]  # for each group of a pipeline, each rank's heads, which may be none


NO_HEADS = Heads((0, 0), (0, 0))


@lru_cache(maxsize=64)
def assign_heads(heads: int, kv_heads: int, ranks: int, groups: int, split_kv: bool = False) -> HeadAssignment:
    """Query heads are assigned evenly. A rank that has any has some in the first group.

    Groups end where K/V heads do. With `split_kv`, a rank that has fewer K/V heads than there are groups also divides
    the users of each, so that consecutive groups then share one K/V head.
    """
    per_kv = heads // kv_heads
    assigned = []
    for start, stop in consecutive(shares(heads, ranks)):
        first = start // per_kv
        used = -(-stop // per_kv) - first if start < stop else 0
        parts = [_users((start, stop), kv, per_kv) for kv in consecutive(shares(used, groups), first)]
        if split_kv and 0 < used < groups:
            parts = [
                Heads(query, part.kv)
                for part, pieces in zip(parts, shares(groups, used), strict=False)
                for query in consecutive(shares(count([part.query]), pieces), part.query[0])
                if count([query])
            ]
        assigned.append(parts + [NO_HEADS] * (groups - len(parts)))
    return tuple(group for group in zip(*assigned, strict=True) if set(group) != {NO_HEADS})


@lru_cache(maxsize=64)
def first_uses(assignment: HeadAssignment) -> HeadAssignment:
    """With each K/V head only in the first of a rank's groups that use it, which is the one that it travels with."""
    before = ((NO_HEADS,) * len(assignment[0]), *assignment)
    return tuple(
        tuple(
            Heads(own.query, NO_HEADS.kv) if own.kv == earlier.kv else own for own, earlier in zip(*pair, strict=True)
        )
        for pair in zip(assignment, before, strict=False)
    )


@lru_cache(maxsize=64)
def last_uses(assignment: HeadAssignment) -> HeadAssignment:
    """The same for dK/dV, which travel with the last."""
    return first_uses(assignment[::-1])[::-1]


@lru_cache(maxsize=64)
def split_heads(heads: int, kv_heads: int, groups: int) -> tuple[Heads, ...]:
    """One rank's heads, in groups of whole K/V heads. The first is the largest."""
    return tuple(group[0] for group in assign_heads(heads, kv_heads, 1, groups))


@lru_cache(maxsize=64)
def regular_parts(heads: Heads, per_kv: int) -> list[Heads]:
    """At most three parts, in each of which every K/V head serves equally many query heads, as kernels require.

    9 query and 3 K/V heads on two ranks give the first rank 3 + 2. The parts count from the rank's first head.
    """
    (q_start, q_stop), (kv_start, kv_stop) = heads
    whole_start, whole_stop = -(-q_start // per_kv), q_stop // per_kv
    cuts = sorted({kv_start, whole_start, whole_stop, kv_stop}) if kv_start < kv_stop else []
    parts = (_users(heads.query, kv, per_kv) for kv in pairwise(cuts))
    return [Heads((q0 - q_start, q1 - q_start), (k0 - kv_start, k1 - kv_start)) for (q0, q1), (k0, k1) in parts]


@lru_cache(maxsize=64)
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
        return NO_HEADS
    return Heads((max(query[0], kv[0] * per_kv), min(query[1], kv[1] * per_kv)), kv)
