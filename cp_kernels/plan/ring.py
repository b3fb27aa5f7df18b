"""From who holds what, and the mask, to one rank's steps around the ring."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property

from cp_kernels.plan.block import Block, join
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.regions import Regions
from cp_kernels.plan.rows import Rows, blocks_of, seen_by
from cp_kernels.plan.runs import (
    Layout,
    Runs,
    coalesce,
    consecutive,
    count,
    select,
    shares,
    union,
    with_rows,
)
from cp_kernels.plan.schedule import Route, Schedule, Step
from cp_kernels.plan.stages import Staging
from cp_kernels.plan.work import QueryWork

_KEY_TILE = 128  # a split at a multiple of the kernels' tiles leaves no ragged one


class RingPlan:
    """At distance d a rank gets the K/V rows that it needs from rank - d, and sends rank + d the rows that it needs.

    Every rank has a step at every distance, idle or not, so that their batches of messages pair up.
    """

    def __init__(self, queries: Layout, keys: Layout, mask: Visibility, rank: int) -> None:
        self.size, self.queries, self._positions = len(queries), count(queries[rank]), queries[rank]
        regions = mask.for_layout(queries).regions(sum(map(count, queries)), sum(map(count, keys))).by_rank(queries)
        self._has_chosen_blocks = mask.chosen is not None
        own_queries, own_keys = Rows(queries[rank]), Rows(keys[rank])
        self._local = Step(join(blocks_of(regions[rank], own_queries, own_keys)), keys[rank], (0, count(keys[rank])))
        self._by_distance = []
        for distance in range(1, self.size):
            source, target = (rank - distance) % self.size, (rank + distance) % self.size
            blocks = blocks_of(regions[rank], own_queries, Rows(keys[source]))
            rows = union({(block.k_start, block.k_stop) for block in blocks})
            sent = own_keys.at(seen_by(regions[target], Rows(queries[target])))
            step = Step(
                join(_close_gaps(blocks, rows)),
                select(keys[source], rows),
                width=1,
                sources=(Route(source, rows),) if rows else (),
                targets=(Route(target, sent),) if sent else (),
            )
            self._by_distance.append(step)
        self._schedules: dict[tuple[tuple[int, ...], int, bool], Schedule] = {}

    def schedule(self, staging: Staging, backward: bool = False) -> Schedule:
        """Return the steps: this rank's own keys, then those of `staging.widths[0]` peers, and so on."""
        name = staging.widths, staging.key_parts, backward and self.size > 1
        if name not in self._schedules:
            first, *last = self._local_halves if name[2] else (self._local,)
            steps = (_as_one(self._by_distance[start:stop]) for start, stop in consecutive(staging.widths))
            remote = [part for step in steps for part in _in_parts(step, staging.key_parts)]
            self._schedules[name] = Schedule(self.queries, (first, *remote, *last), self._positions)
        return self._schedules[name]

    @property
    def entries(self) -> int:
        """Its blocks and runs, which its memory follows."""
        steps = (self._local, *self._by_distance)
        routes = (route for step in steps for route in (*step.sources, *step.targets))
        return sum(len(step.blocks) + len(step.positions) for step in steps) + sum(len(route.rows) for route in routes)

    @cached_property
    def only_block(self) -> Block | None:
        """The whole of the work, if that is one rectangle or causal square of all the queries and keys."""
        if self.size > 1 or len(self._local.blocks) != 1 or self._has_chosen_blocks:
            return None
        (block,) = self._local.blocks
        is_whole = (block.queries, block.keys) == (self.queries, self._local.keys)
        return block if is_whole and (block.is_full or block.is_causal) else None

    @cached_property
    def _local_halves(self) -> tuple[Step, Step]:
        """In backward, half of the local work hides the first K/V to arrive, and half the last dK/dV to leave."""
        middle = _halfway_key(self._local)
        return _some_keys(self._local, 0, middle), _some_keys(self._local, middle, self._local.keys)


def _as_one(steps: Sequence[Step]) -> Step:
    """Return one step that has several peers' keys in one buffer.

    They lie in the order of their positions. Under a causal mask, peers that the same queries see are then neighbours,
    and their blocks join: the zigzag gives at most two rectangles, however many peers there are.
    """
    if len(steps) == 1:
        return steps[0]
    needed = sorted((step for step in steps if step.sources), key=lambda step: step.positions)
    starts = (start for start, _ in consecutive(step.keys for step in needed))
    blocks = [block.move_keys(start) for step, start in zip(needed, starts, strict=True) for block in step.blocks]
    return Step(
        join(sorted(blocks)),
        coalesce(run for step in needed for run in step.positions),
        width=len(steps),
        sources=tuple(route for step in needed for route in step.sources),
        targets=tuple(route for step in steps for route in step.targets),
    )


def _in_parts(step: Step, parts: int) -> list[Step]:
    """Return one peer's step as several. Both ends of a route cut its rows alike."""
    if parts == 1:
        return [step]
    assert step.width == 1

    def part_of(routes: tuple[Route, ...], index: int) -> tuple[Route, ...]:
        cut = ((peer, select(rows, [consecutive(shares(count(rows), parts))[index]])) for peer, rows in routes)
        return tuple(Route(peer, rows) for peer, rows in cut if rows)

    some = (_some_keys(step, *keys) for keys in consecutive(shares(step.keys, parts)))
    return [
        Step(
            each.blocks,
            each.positions,
            width=1,
            sources=part_of(step.sources, index),
            targets=part_of(step.targets, index),
        )
        for index, each in enumerate(some)
    ]


def _close_gaps(blocks: list[Block], rows: Runs) -> list[Block]:
    """Return the blocks as they lie once only `rows` of the keys have been sent."""
    starts = [start for start, _ in rows]
    moves = [row - start for (start, _), row in with_rows(rows)]
    if not any(moves):
        return blocks
    return [block.move_keys(moves[bisect_right(starts, block.k_start) - 1]) for block in blocks]


def _some_keys(step: Step, start: int, stop: int) -> Step:
    parts = (block.within(block.q_start, block.q_stop, start, stop) for block in step.blocks)
    blocks = tuple(part.move_keys(-start) for part in parts if part)
    return Step(blocks, select(step.positions, [(start, stop)]), (start, stop))


def _halfway_key(step: Step) -> int:
    pairs_before = QueryWork(Regions([], [block.transposed() for block in step.blocks])).before
    candidates = range(0, step.keys + 1, _KEY_TILE if step.keys >= 2 * _KEY_TILE else 1)
    index = bisect_left(candidates, pairs_before(step.keys) / 2, key=pairs_before)
    return candidates[min(index, len(candidates) - 1)]
