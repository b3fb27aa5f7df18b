"""What `cp-kernels explain` finds: the choices that a call would get on some GPUs, from the planner alone."""

import math
from typing import NamedTuple

import torch

from cp_kernels.blocks import order, registry
from cp_kernels.diagnostics import problem
from cp_kernels.plan import hardware
from cp_kernels.plan.balance import balanced, in_rank_order
from cp_kernels.plan.choice import Workload, choose_assignment, choose_degrees, choose_staging
from cp_kernels.plan.cost import CostModel, Sizes
from cp_kernels.plan.gpus import Gpu
from cp_kernels.plan.heads import assign_heads, regular_parts
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Layout, count, ring_layout, shares
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Staging
from cp_kernels.profile.records import Shape

_MOST_PLANS = 32  # of a longer ring's ranks, so many are planned, evenly spread


class Pass(NamedTuple):
    """The forward or the backward. Each number of bytes is the most of any rank."""

    staging: Staging
    ring_bytes: int  # sent
    ulysses_bytes: int
    buffer_bytes: int  # the cost model's bound on a ring's buffers and partial results, and on Ulysses' buffers


class Explanation(NamedTuple):
    ring: int
    ulysses: int
    ulysses_groups: int  # of heads
    passes: dict[str, Pass]  # by direction
    choice: registry.Choice
    row: order.Row  # that gave the order of the kernels


def explain(shape: Shape, value_dim: int, gpu: Gpu, ranks: int, ranks_per_node: int) -> Explanation:
    """The defaults of `parallelize` and `auto`, with the libraries that are installed here and no profile."""
    ring, ulysses = choose_degrees(ranks, shape.heads, shape.kv_heads, ranks_per_node)
    machine = hardware.gpu(gpu.capability, gpu.multiprocessors, gpu.memory)
    if ranks > ranks_per_node:
        machine = machine._replace(ring_rate=min(machine.ring_rate, hardware.NETWORK_RATE))
    boundaries = problem.document_boundaries(shape)
    documents = None if boundaries is None else tuple(boundaries)
    mask = Visibility(shape.window or UNBOUNDED, 0 if shape.causal else UNBOUNDED, documents)
    layout = balanced(shape.tokens, ring, ulysses, mask) if shape.causal else in_rank_order(shares(shape.tokens, ranks))
    gathered = ring_layout(layout, ulysses)
    plans = [RingPlan(gathered, gathered, mask, rank) for rank in range(0, ring, math.ceil(ring / _MOST_PLANS))]

    itemsize = getattr(torch, shape.dtype).itemsize
    sizes = Sizes(shape.batch, shape.heads, shape.kv_heads, shape.head_dim, value_dim, itemsize)
    work = Workload.of(gathered, gathered, mask)
    by_rank = [sizes.with_heads(heads) for heads in assign_heads(shape.heads, shape.kv_heads, ulysses, 1)[0]]
    assignment = choose_assignment("auto", work, sizes, machine, ulysses) if ulysses > 1 else ()
    # What the first rank hands its ring at a time.
    group = sizes.with_heads(regular_parts(assignment[0][0], shape.heads // shape.kv_heads)[0]) if assignment else sizes

    def one_pass(backward: bool) -> Pass:
        staging, model = choose_staging("auto", work, group, machine, backward), CostModel(machine, backward)
        schedules = [plan.schedule(staging, backward) for plan in plans]
        rows = max(_sent_rows(schedule, backward) for schedule in schedules)
        buffers = max(model.ring_bytes(schedule, staging, group) for schedule in schedules) if ring > 1 else 0
        return Pass(
            staging,
            rows * max(each.key_value_bytes for each in by_rank),
            _ulysses_bytes(layout, by_rank, backward),
            buffers + (model.ulysses_bytes(assignment, work.queries, work.keys, sizes) if assignment else 0),
        )

    request = registry.request_of(shape, torch.device("cuda", 0))
    request = request._replace(value_dim=value_dim, assumed_capability=gpu.capability)
    passes = {"forward": one_pass(False)} | ({"backward": one_pass(True)} if shape.training else {})
    return Explanation(ring, ulysses, len(assignment), passes, registry.choose("auto", request), order.row_for(request))


def _sent_rows(schedule: Schedule, backward: bool) -> int:
    """Of K/V, and in backward also of the gradients of the K/V that were received."""
    return sum(step.sent_keys + backward * step.keys for step in schedule.steps if step.width)


def _ulysses_bytes(layout: Layout, by_rank: list[Sizes], backward: bool) -> int:
    """A rank sends its tokens of each peer's heads, and then each peer's tokens of its own heads."""
    inputs = [sizes.query_bytes + sizes.key_value_bytes for sizes in by_rank]
    outputs = [sizes.out_bytes for sizes in by_rank]
    there, back = (outputs, inputs) if backward else (inputs, outputs)
    groups = [list(map(count, layout[first : first + len(by_rank)])) for first in range(0, len(layout), len(by_rank))]
    return max(
        own * (sum(there) - there[rank]) + (sum(tokens) - own) * back[rank]
        for tokens in groups
        for rank, own in enumerate(tokens)
    )
