"""From who holds what, and the mask, to one rank's steps around the ring."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from cp_kernels.plan.block import Block, join
from cp_kernels.plan.mask import Mask
from cp_kernels.plan.runs import Depths, Layout, Runs, count, depths, select, union, with_rows
from cp_kernels.plan.schedule import Schedule, Step

_KEY_TILE = 128  # a split at a multiple of the kernels' tiles leaves no ragged one


class RingPlan(NamedTuple):
    forward: Schedule
    backward: Schedule
    key_gradients: Depths  # how many blocks of dK/dV each of this rank's keys gets
    is_one_step: bool  # a ring of one with something to compute, which needs no loop


def plan_ring(queries: Layout, keys: Layout, mask: Mask, rank: int) -> RingPlan:
    """At distance d a rank gets the K/V rows that it needs from rank - d, and sends rank + d the rows that it needs.

    Every rank has a step at every distance, idle or not, so that their batches of messages pair up.
    """
    world = len(queries)
    own_queries, own_keys = mask.segments(queries[rank]), mask.segments(keys[rank])
    local = Step(join(mask.blocks(own_queries, own_keys)), ((0, count(keys[rank])),), keys[rank])
    remote = []
    for distance in range(1, world):
        source, target = keys[(rank - distance) % world], queries[(rank + distance) % world]
        blocks = mask.blocks(own_queries, mask.segments(source))
        rows = _key_rows(blocks)
        sent = _key_rows(mask.blocks(mask.segments(target), own_keys))
        remote.append(Step(join(_close_gaps(blocks, rows)), rows, select(source, rows), distance, sent))

    forward = Schedule(count(queries[rank]), (local, *remote))
    backward = forward
    if remote:
        # Half of the local work hides the first K/V, and half the last dK/dV.
        middle = _halfway_key(local)
        backward = replace(
            forward, steps=(_some_keys(local, 0, middle), *remote, _some_keys(local, middle, local.keys))
        )
    computed_here = [step.rows[0] for step in backward.steps if step.blocks and not step.distance]
    key_gradients = depths(chain(computed_here, *(step.sent for step in remote)), local.keys)
    return RingPlan(forward, backward, key_gradients, is_one_step=not remote and bool(local.blocks))


def _key_rows(blocks: list[Block]) -> Runs:
    return union((block.k_start, block.k_stop) for block in blocks)


def _close_gaps(blocks: list[Block], rows: Runs) -> list[Block]:
    """The blocks as they lie once only `rows` of the keys have been sent."""
    starts = [start for start, _ in rows]
    moves = [row - start for (start, _), row in with_rows(rows)]
    return [block.move_keys(moves[bisect_right(starts, block.k_start) - 1]) for block in blocks]


def _some_keys(step: Step, start: int, stop: int) -> Step:
    parts = (block.within(block.q_start, block.q_stop, start, stop) for block in step.blocks)
    rows = ((start, stop),)
    return Step(tuple(part.move_keys(-start) for part in parts if part), rows, select(step.positions, rows))


def _halfway_key(step: Step) -> int:
    def pairs_before(key: int) -> int:
        return sum(block.pairs for block in _some_keys(step, 0, key).blocks)

    candidates = range(0, step.keys + 1, _KEY_TILE if step.keys >= 2 * _KEY_TILE else 1)
    index = bisect_left(candidates, pairs_before(step.keys) / 2, key=pairs_before)
    return candidates[min(index, len(candidates) - 1)]
