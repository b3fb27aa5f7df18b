"""Predicting a training step's time and memory from the real plan and given rates.

Blocks run at one rate, and a batch of messages at its link's rate, beside the block and at no cost to it. Merging,
packing, launching and latency are free, so the time is a lower bound.
"""

from typing import NamedTuple

from bench.problem import BACKWARD, FORWARD, PRODUCTS, Shape
from bench.settings import Rates
from bench.transport import neighbours
from cp_kernels.parallel.ulysses import head_groups
from cp_kernels.plan.balance import balanced, in_rank_order
from cp_kernels.plan.heads import Heads, assign_heads
from cp_kernels.plan.mask import Mask
from cp_kernels.plan.ring import RingPlan, plan_ring
from cp_kernels.plan.runs import count, ring_layout, shares

RANKS_PER_NODE = 8


class Prediction(NamedTuple):
    seconds: float
    floor_seconds: float  # of the arithmetic alone, shared evenly
    peak_bytes: int  # of the tensors that the call makes, its results included


def predict(shape: Shape, ring: int, ulysses: int, itemsize: int, rates: Rates) -> Prediction:
    """For a full or a causal mask. The first, the middle and the last ring rank stand for all."""
    world, length, causal = ring * ulysses, shape.keys, shape.mask == "causal"
    mask = Mask(right=0) if causal else Mask()
    layout = balanced(length, ring, ulysses, mask) if causal else in_rank_order(shares(length, world))
    gathered = ring_layout(layout, ulysses)
    groups = head_groups(length // world * shape.heads * shape.head_dim, ulysses)
    assigned = [group[0] for group in assign_heads(shape.heads, shape.kv_heads, ulysses, groups)]
    ring_gbit, ulysses_gbit = (rates.node_gbit if n <= RANKS_PER_NODE else rates.network_gbit for n in (world, ulysses))
    costs = _Costs(shape.head_dim, itemsize, rates.tflops * 1e12, ring_gbit * 1e9 / 8, ulysses_gbit * 1e9 / 8, ulysses)

    plans = [plan_ring(gathered, gathered, mask, rank) for rank in {0, ring // 2, ring - 1}]
    seconds = max(sum(costs.seconds(plan, way, assigned) for way in (FORWARD, BACKWARD)) for plan in plans)
    pairs = length * (length + 1) // 2 if causal else length**2
    floor = sum(costs.computing(pairs, shape.heads, way) for way in (FORWARD, BACKWARD)) / world
    return Prediction(seconds, floor, max(costs.peak_bytes(plan, assigned) for plan in plans))


class _Costs(NamedTuple):
    head_dim: int
    itemsize: int
    flop_rate: float
    ring_rate: float  # bytes a second
    ulysses_rate: float
    ulysses: int

    def computing(self, pairs: int, heads: int, direction: str) -> float:
        return 2 * PRODUCTS[direction] * pairs * heads * self.head_dim / self.flop_rate

    def seconds(self, plan: RingPlan, direction: str, assigned: list[Heads]) -> float:
        """Ulysses' pipeline: while a group of heads computes, the next comes in and the one before goes out."""
        leaving = plan.forward.queries * (1 - 1 / self.ulysses) * self.head_dim * self.itemsize / self.ulysses_rate
        narrow = [leaving * count([heads.query]) for heads in assigned]  # out, or dout
        wide = [
            leaving * count([heads.query, heads.kv, heads.kv]) for heads in assigned
        ]  # q, k and v, or their gradients
        inward, outward = (wide, narrow) if direction == FORWARD else (narrow, wide)
        clock, arrived, link_free = 0.0, inward[0], inward[0]
        for index, heads in enumerate(assigned):
            clock = max(clock, arrived)
            arrived = link_free = max(link_free, clock) + sum(inward[index + 1 : index + 2])
            clock += self._ring_seconds(plan, direction, heads)
            link_free = max(link_free, clock) + outward[index]
        return link_free

    def _ring_seconds(self, plan: RingPlan, direction: str, heads: Heads) -> float:
        key_bytes = 2 * count([heads.kv]) * self.head_dim * self.itemsize
        seconds = 0.0
        schedule = plan.forward if direction == FORWARD else plan.backward
        for preceding, step, following in neighbours(schedule, direction == BACKWARD):
            computing = self.computing(sum(block.pairs for block in step.blocks), count([heads.query]), direction)
            sent, received = count(following.sent) + preceding.keys, following.keys + count(preceding.sent)
            seconds += max(computing, max(sent, received) * key_bytes / self.ring_rate)
        return seconds

    def peak_bytes(self, plan: RingPlan, assigned: list[Heads]) -> int:
        """The peak is in backward. Sizes are counted in rows of one head."""
        tokens, steps = plan.forward.queries, plan.backward.steps
        queries, keys = (tokens * count(runs) for runs in zip(*((h.query, h.kv) for h in assigned), strict=True))
        gradients = queries + 2 * keys
        heads, kv_heads = count([assigned[0].query]), count([assigned[0].kv])
        # This step's K/V and dK/dV, the next step's K/V, and the last step's dK/dV in each direction.
        in_flight = max(
            step.keys * (2 if step.distance else 1) + following.keys + preceding.keys + count(preceding.sent)
            for preceding, step, following in neighbours(plan.backward, True)
        )
        rows = queries + tokens * heads + 2 * kv_heads * in_flight  # with out, and a block's dQ
        if len(steps) > 1:
            rows += tokens * (heads + 2 * kv_heads) * 4 // self.itemsize  # the fp32 totals
        if self.ulysses > 1:
            # The saved q, k, v and out; two groups' send and receive buffers; and after one, the final tensors.
            groups = len(assigned)
            rows += queries + gradients + 2 * gradients * min(groups, 2) // groups + gradients * (groups > 1)
        return rows * self.head_dim * self.itemsize
