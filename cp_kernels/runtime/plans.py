"""A call's plan, cached by its layouts and its mask."""

from typing import Any, NamedTuple

from cp_kernels.parallel.ascending import Order
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.records import TokenCounts
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.choice import Workload
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.rows import ascents
from cp_kernels.plan.runs import Layout, coalesce, count, ring_layout
from cp_kernels.runtime import layouts
from cp_kernels.runtime.spec import MaskKey, Spec, decode_mask

_MOST_ASCENTS = 2  # in a rank's tokens, beyond which sorting them pays


class Plan(NamedTuple):
    grid: Grid
    ring: RingPlan
    work: Workload
    tokens: TokenCounts
    orders: tuple[Order, Order] | None  # of the queries and the keys, if the ring is planned for sorted ones
    all_queries: int
    programs: list[Any]  # those that run on it, which it keeps alive


def plan_of(spec: Spec) -> Plan:
    inputs, mask, _, placement, *_ = spec
    queries = inputs.query.shape[1] if placement.query_layout is None else layouts.as_bytes(placement.query_layout)
    if placement.key_layout is None:
        keys: bytes | int = inputs.key.shape[1]
    else:
        keys = queries if placement.key_layout is placement.query_layout else layouts.as_bytes(placement.key_layout)
    return _plan(queries, keys, mask.key(), *placement.place[:4], placement.ring_group, placement.ulysses_group)


def _plan_bytes(plan: Plan, queries: bytes | int, keys: bytes | int, mask: MaskKey, *_: Any) -> int:
    """With what is derived from it later: the schedules of both directions, and the kernels' tables."""
    encoded = sum(len(part) for part in (queries, keys, *mask) if isinstance(part, bytes))
    return 1000 * plan.ring.entries + (34 if plan.orders else 2) * plan.ring.queries + encoded


@sized_cache(64, 48 << 20, _plan_bytes)
def _plan(queries: bytes | int, keys: bytes | int, mask: MaskKey, *grid_fields: Any) -> Plan:
    """Layouts come as bytes, which hash faster than runs. One device may give a number of tokens instead."""
    grid = Grid(*grid_fields)
    held = [_layout(layout, grid.world) for layout in (queries, keys)]
    decoded = decode_mask(*mask)
    query_layout, key_layout = (ring_layout(layout, grid.ulysses) for layout in held)
    orders = None
    if not decoded.is_full and any(len(ascents(runs)) > _MOST_ASCENTS for runs in query_layout + key_layout):
        orders = Order.of(query_layout[grid.ring_rank]), Order.of(key_layout[grid.ring_rank])
        query_layout, key_layout = (
            tuple(coalesce(sorted(runs)) for runs in each) for each in (query_layout, key_layout)
        )
    return Plan(
        grid,
        RingPlan(query_layout, key_layout, decoded, grid.ring_rank),
        Workload.of(query_layout, key_layout, decoded) if grid.world > 1 else Workload(1, 0, 0),
        TokenCounts(*(tuple(count(layout[peer]) for peer in grid.ulysses_peers) for layout in held)),
        orders,
        sum(map(count, query_layout)),
        [],
    )


def _layout(layout: bytes | int, world: int) -> Layout:
    return (((0, layout),),) if isinstance(layout, int) else layouts.decode(layout, world)
