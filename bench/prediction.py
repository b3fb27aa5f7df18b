"""A training step's time and memory, from the package's own cost model, choices and schedules."""

from typing import NamedTuple

from bench.problem import Shape
from bench.settings import Rates
from cp_kernels.plan.balance import balanced, in_rank_order
from cp_kernels.plan.choice import Workload, choose_assignment, choose_staging, pass_seconds
from cp_kernels.plan.cost import CostModel, Sizes
from cp_kernels.plan.hardware import Hardware
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import ring_layout, shares
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Staging

RANKS_PER_NODE = 8


class Prediction(NamedTuple):
    seconds: float
    floor_seconds: float  # of the arithmetic alone, shared evenly
    peak_bytes: int  # a bound on the tensors that the call makes, its results included
    forward_seconds: float


def with_rates(hardware: Hardware, rates: Rates, ring: int, ulysses: int) -> Hardware:
    spans = ring * ulysses, ulysses
    ring_gbit, ulysses_gbit = (rates.node_gbit if ranks <= RANKS_PER_NODE else rates.network_gbit for ranks in spans)
    return hardware._replace(
        flop_rate=rates.tflops * 1e12,
        fp32_flop_rate=rates.tflops * 1e12,
        ring_rate=ring_gbit * 1e9 / 8,
        ulysses_rate=ulysses_gbit * 1e9 / 8,
    )


def predict(
    shape: Shape, ring: int, ulysses: int, itemsize: int, hardware: Hardware, assumed: Hardware | None = None
) -> Prediction:
    """For a full or a causal mask, with what "auto" chooses if it assumes that hardware, or else `assumed`.

    The first, the middle and the last ring rank stand for all.
    """
    world, length, causal, assumed = ring * ulysses, shape.keys, shape.mask == "causal", assumed or hardware
    mask = Visibility(right=0) if causal else Visibility()
    layout = balanced(length, ring, ulysses, mask) if causal else in_rank_order(shares(length, world))
    gathered = ring_layout(layout, ulysses)
    work = Workload.of(gathered, gathered, mask)
    sizes = Sizes(1, shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim, itemsize)
    assignment = choose_assignment("auto", work, sizes, assumed, ulysses) if ulysses > 1 else None
    forward, backward = (CostModel(hardware, direction) for direction in (False, True))

    def chosen(plan: RingPlan, model: CostModel, sizes: Sizes) -> tuple[Schedule, Staging, Sizes]:
        staging = choose_staging("auto", work, sizes, assumed, model.backward)
        return plan.schedule(staging, model.backward), staging, sizes

    def peak_bytes(plan: RingPlan) -> int:
        """It is in backward."""
        results = length // world * (sizes.out_bytes + sizes.query_bytes + sizes.key_value_bytes)
        if assignment is None:
            return results + backward.ring_bytes(*chosen(plan, backward, sizes))
        inner = backward.ring_bytes(*chosen(plan, backward, sizes.with_heads(assignment[0][0])))
        return results + inner + backward.ulysses_bytes(assignment, work.queries, work.keys, sizes)

    plans = [RingPlan(gathered, gathered, mask, rank) for rank in {0, ring // 2, ring - 1}]
    floor = (
        mask.regions(length, length).pairs * shape.heads * (forward.pair_seconds(sizes) + backward.pair_seconds(sizes))
    )
    passes = max(
        ([pass_seconds(plan, work, sizes, ulysses, model, assumed) for model in (forward, backward)] for plan in plans),
        key=sum,
    )
    return Prediction(sum(passes), floor / world, max(map(peak_bytes, plans)), passes[0])
