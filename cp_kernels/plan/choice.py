"""Choosing by the cost model: a ring's stages, Ulysses' groups of heads, and the degrees of a mesh.

Ranks that chose differently would hang, so a choice rests only on facts that they share.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cp_kernels.plan.balance import balanced, in_rank_order
from cp_kernels.plan.cost import CostModel, Sizes
from cp_kernels.plan.hardware import H100, NETWORK_RATE, Hardware
from cp_kernels.plan.heads import HeadAssignment, assign_heads
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.pieces import aligned
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.rows import Rows, seen_by
from cp_kernels.plan.runs import Layout, count, ring_layout
from cp_kernels.plan.stages import Staging, growing_widths
from cp_kernels.plan.work import QueryWork

SCHEDULES = ("ring", "staged")
MOST_ULYSSES_GROUPS = 4
_RING_HEAD_GROUPS = (1, 2, 4, 8)
_KEY_PARTS = (1, 2)
_BOUNDED_WIDTHS = (4, 2)  # for a long ring whose keys do not all fit the budget
_LEAST_GROWTH = 3  # of "staged", however slow the link
_WORTHWHILE = 1.01  # a choice that is predicted to gain less than this is not worth its extra calls
_TOLERATED_IDLE = 1.15  # the busiest Ulysses rank's heads over the mean
_RING_MARGIN = 1.1  # what a longer ring must gain, since masks that are not known yet leave its ranks uneven
_FEWER_BYTES = 1.2  # by how much a ring must cut a call's bytes to take the place of the usual mesh
_AS_FAST = 1.05  # which is within what the model can tell
_SHORT_SHARD = 1024  # tokens a rank. Degrees are chosen for this, since long shards hide their messages on any mesh.


class Workload(NamedTuple):
    """A ring's work, seen as an unmasked problem with as many pairs: each rank uses a part of each peer's keys."""

    ring: int
    queries: int  # the most that a rank of the ring has
    keys: int
    used: float = 1.0  # the part of the queries, and of the keys: the root of the share of the pairs that are visible

    @staticmethod
    def of(queries: Layout, keys: Layout, mask: Visibility) -> "Workload":
        query_counts, key_counts = [count(runs) for runs in queries], [count(runs) for runs in keys]
        all_queries, all_keys = sum(query_counts), sum(key_counts)
        visible = mask.regions(all_queries, all_keys).pairs / max(all_queries * all_keys, 1)
        # Rounded, so that another draw of documents finds its choice in the cache.
        used = max(math.ceil(32 * math.sqrt(visible)), 1) / 32
        return Workload(len(queries), max(query_counts), max(key_counts), used)


class Candidate(NamedTuple):
    """A mesh's degrees, and what its ranks have agreed on."""

    ring: int
    ulysses: int
    hardware: Hardware


def choose_staging(schedule: str, work: Workload, sizes: Sizes, hardware: Hardware, backward: bool) -> Staging:
    """For "auto", the simplest staging within the memory budget that is predicted to be about the fastest."""
    if schedule == "ring" or work.ring == 1:
        return Staging.ring(work.ring)
    # Choosing takes milliseconds, so lengths that are nearly the same share a choice.
    rounded = Workload(work.ring, _round_up(work.queries), _round_up(work.keys), work.used)
    return _choose_staging(schedule, rounded, sizes, hardware, backward)


@lru_cache(maxsize=128)
def _choose_staging(schedule: str, work: Workload, sizes: Sizes, hardware: Hardware, backward: bool) -> Staging:
    model, plan = _model(work, hardware, backward), _typical_plan(work)
    hidden = work.queries * work.used * sizes.batch * sizes.heads * CostModel(hardware).pair_seconds(sizes)
    growth = int(hidden * hardware.ring_rate / sizes.key_value_bytes)
    if schedule == "staged":
        return _all_in_flight(growing_widths(work.ring - 1, max(growth, _LEAST_GROWTH), backward))

    def fits(staging: Staging) -> bool:
        """One peer at a time always does. Whatever the mask, a rank may need all of its peers' keys."""
        if staging.widths == Staging.ring(work.ring).widths and staging.depth <= staging.key_parts:
            return True
        return model.ring_bytes(plan.schedule(staging, backward), staging, sizes) <= hardware.budget * work.used

    seconds = {
        staging: model.ring_seconds(plan.schedule(staging, backward), staging, sizes)
        for staging in filter(fits, _candidates(work.ring - 1, sizes.kv_heads, growth, backward))
    }

    def complexity(staging: Staging) -> tuple[bool, int, int, int]:
        # Under a mask the ranks' work may differ from step to step. With all K/V in flight, none waits for another.
        may_wait = work.used < 1 and staging.depth < staging.remote_steps
        return may_wait, staging.head_groups, staging.remote_steps, staging.depth

    limit = _WORTHWHILE * min(seconds.values())
    return min((staging for staging in seconds if seconds[staging] <= limit), key=complexity)


@lru_cache(maxsize=128)
def choose_assignment(schedule: str, work: Workload, sizes: Sizes, hardware: Hardware, ulysses: int) -> HeadAssignment:
    """Ulysses' groups of heads. Backward reads what forward saved, so forward's time decides for both."""
    # A ring would send a K/V head again for each group that uses it.
    candidates = dict.fromkeys(
        assign_heads(sizes.heads, sizes.kv_heads, ulysses, groups, split_kv=work.ring == 1)
        for groups in range(1, MOST_ULYSSES_GROUPS + 1)
    )
    return min(candidates, key=lambda assignment: _seconds(schedule, work, sizes, hardware, assignment, False))


def choose_degrees(world: int, heads: int, kv_heads: int, ranks_per_node: int) -> tuple[int, int]:
    """(ring, ulysses): the fastest for a training step on H100s, at a length where the mesh matters.

    Ulysses stays within a node, whose links carry an all-to-all well, and stops where ranks would idle for want of
    heads or would each need a copy of the same K/V head.
    """
    sizes = Sizes(batch=1, heads=heads, kv_heads=kv_heads, head_dim=128, value_dim=128, itemsize=2)
    # The real length is not known, so how this one falls into waves of tiles must not count.
    hardware = H100._replace(tile=1, ring_rate=H100.ring_rate if world <= ranks_per_node else NETWORK_RATE)

    def suits(ulysses: int) -> bool:
        busiest = -(-heads // ulysses)
        fits = world % ulysses == 0 and ranks_per_node % ulysses == 0
        return fits and ulysses <= kv_heads and busiest * ulysses <= _TOLERATED_IDLE * heads

    def step_seconds(ulysses: int) -> float:
        work = Workload(world // ulysses, _SHORT_SHARD * ulysses, _SHORT_SHARD * ulysses)
        assignment = choose_assignment("auto", work, sizes, hardware, ulysses)
        return sum(_seconds("auto", work, sizes, hardware, assignment, backward) for backward in (False, True))

    seconds = {ulysses: step_seconds(ulysses) for ulysses in range(1, world + 1) if suits(ulysses)}
    ulysses = max(ulysses for ulysses in seconds if seconds[ulysses] <= _RING_MARGIN * min(seconds.values()))
    return world // ulysses, ulysses


@lru_cache(maxsize=16)
def prefers_ring(
    usual: Candidate, ring: Candidate, length: int, mask: Visibility, heads: int, kv_heads: int, training: bool
) -> bool:
    """Whether one ring of all ranks sends clearly less under this mask than the usual mesh, and is about as fast."""
    sizes = Sizes(batch=1, heads=heads, kv_heads=kv_heads, head_dim=128, value_dim=128, itemsize=2)
    meshes = [_BalancedMesh(each, length, mask) for each in (usual, ring)]
    if meshes[0].sent_bytes(sizes) <= _FEWER_BYTES * meshes[1].sent_bytes(sizes):
        return False
    usual_seconds, ring_seconds = (mesh.seconds(sizes, training) for mesh in meshes)
    return ring_seconds <= _AS_FAST * usual_seconds


class _BalancedMesh:
    def __init__(self, candidate: Candidate, length: int, mask: Visibility) -> None:
        self._candidate, self._length, self._mask = candidate, length, mask
        self._layout = ring_layout(balanced(length, candidate.ring, candidate.ulysses, mask), candidate.ulysses)
        self._fetched = [0] * candidate.ring  # the keys that each rank of the ring needs from others
        for rank, regions in enumerate(mask.regions(length, length).by_rank(self._layout)):
            seen = seen_by(regions, own := Rows(self._layout[rank]))
            self._fetched[rank] = count(seen) - count(own.at(seen))

    def sent_bytes(self, sizes: Sizes) -> float:
        """By all ranks, in forward."""
        exchanged = self._length * (sizes.query_bytes + sizes.key_value_bytes + sizes.out_bytes)
        return sum(self._fetched) * sizes.key_value_bytes + exchanged * (1 - 1 / self._candidate.ulysses)

    def seconds(self, sizes: Sizes, training: bool) -> float:
        """Of the rank with the most work, or the one with the most keys to fetch.

        The real sizes are not known, so what does not grow with them is left out, as are the waves of tiles.
        """
        _, ulysses, hardware = self._candidate
        hardware = hardware._replace(tile=1, multiprocessors=1, latency=0, call_seconds=0, message_seconds=0)
        layout, work = self._layout, Workload.of(self._layout, self._layout, self._mask)
        loads = list(map(QueryWork(self._mask.regions(self._length, self._length)).of, layout))
        ranks = {each.index(max(each)) for each in (loads, self._fetched)}
        models = [CostModel(hardware, backward) for backward in (False, True)[: 1 + training]]
        plans = (RingPlan(layout, layout, self._mask, rank) for rank in ranks)
        return max(sum(pass_seconds(plan, work, sizes, ulysses, model) for model in models) for plan in plans)


def pass_seconds(
    plan: RingPlan, work: Workload, sizes: Sizes, ulysses: int, model: CostModel, assumed: Hardware | None = None
) -> float:
    """Return the time of one rank's pass, with what "auto" chooses for the model's hardware, or else for `assumed`."""
    assumed = assumed or model.hardware

    def attend(group: Sizes) -> float:
        staging = choose_staging("auto", work, group, assumed, model.backward)
        return model.ring_seconds(plan.schedule(staging, model.backward), staging, group)

    if ulysses == 1:
        return attend(sizes)
    assignment = choose_assignment("auto", work, sizes, assumed, ulysses)
    return model.ulysses_seconds(assignment, work.queries, work.keys, sizes, attend)


def _seconds(
    schedule: str, work: Workload, sizes: Sizes, hardware: Hardware, assignment: HeadAssignment, backward: bool
) -> float:
    model, plan = _model(work, hardware, backward), _typical_plan(work)

    def attend(group: Sizes) -> float:
        staging = choose_staging(schedule, work, group, hardware, backward)
        return model.ring_seconds(plan.schedule(staging, backward), staging, group)

    return model.ulysses_seconds(assignment, work.queries, work.keys, sizes, attend)


def _model(work: Workload, hardware: Hardware, backward: bool) -> CostModel:
    return CostModel(hardware, backward, longest_tile=min(1 / work.used, 2))


@lru_cache(maxsize=16)
def _typical_plan(work: Workload) -> RingPlan:
    queries, keys = (in_rank_order([math.ceil(n * work.used)] * work.ring) for n in (work.queries, work.keys))
    return RingPlan(queries, keys, Visibility(), 0)


def _round_up(tokens: int) -> int:
    """To four significant bits."""
    return aligned(tokens, 1 << max(tokens.bit_length() - 4, 0))


def _all_in_flight(widths: tuple[int, ...]) -> Staging:
    return Staging(widths, depth=len(widths))


def _candidates(peers: int, kv_heads: int, growth: int, backward: bool) -> Iterator[Staging]:
    shapes = [Staging((1,) * peers, depth=parts, key_parts=parts) for parts in _KEY_PARTS]
    shapes += [_all_in_flight(growing_widths(peers, each, backward)) for each in (max(growth, 1), _LEAST_GROWTH)]
    shapes += [
        Staging(tuple(min(width, peers - start) for start in range(0, peers, width))) for width in _BOUNDED_WIDTHS
    ]
    for groups in sorted({min(groups, kv_heads) for groups in _RING_HEAD_GROUPS}):
        yield from (staging._replace(head_groups=groups) for staging in dict.fromkeys(shapes))
