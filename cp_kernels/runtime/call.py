"""From a call's spec to its plan, its kernels and its runner."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks import registry, sdpa_flags
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import MOST_BATCH_OR_HEADS, KernelRequest, Scoring
from cp_kernels.blocks.inputs import hide_lowest
from cp_kernels.ops import FusedOps, select_ops
from cp_kernels.parallel import agreement, differences
from cp_kernels.parallel.history import history_of
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import Network, connect, has_peers
from cp_kernels.parallel.records import TokenCounts
from cp_kernels.parallel.recovery import GuardedBlock, GuardedKernel, Recovering, Recovery, TrackedTransport
from cp_kernels.parallel.ring import Ring
from cp_kernels.parallel.runner import Gradients, Inputs, Kernels, Results, Runner
from cp_kernels.parallel.single_block import SingleBlock
from cp_kernels.parallel.ulysses import Ulysses, saved_like
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.choice import Workload, choose_assignment, choose_staging
from cp_kernels.plan.cost import Sizes
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Layout, count, ring_layout
from cp_kernels.plan.stages import Staging
from cp_kernels.profile import active
from cp_kernels.runtime import facts, layouts
from cp_kernels.runtime.options import Options
from cp_kernels.runtime.spec import MaskSpec, Spec, decode_mask
from cp_kernels.runtime.tuned import with_tuned_schedule

_logger = logging.getLogger("cp_kernels")
_ALONE = nullcontext(0)


class _Plan(NamedTuple):
    grid: Grid
    ring: RingPlan
    work: Workload
    tokens: TokenCounts


def choose_kernels(
    inputs: Inputs, mask: MaskSpec, options: Options, training: bool
) -> tuple[registry.Choice, FusedOps]:
    """Raises if a kernel that was asked for by name cannot take the call."""
    query, key_mask = inputs.query, inputs.key_mask
    request = KernelRequest(
        query.device,
        query.dtype,
        query.shape[3],
        inputs.value.shape[3],
        causal=mask.right < UNBOUNDED,
        window=mask.left < UNBOUNDED,
        documents=mask.documents is not None,
        key_mask=None if key_mask is None else "bool" if key_mask.dtype == torch.bool else "additive",
        key_mask_per_head=key_mask is not None and key_mask.shape[1] > 1,
        bias=inputs.bias is not None,
        softcap=options.softcap is not None,
        training=training,
        huge_grid=max(query.shape[0], query.shape[2]) > MOST_BATCH_OR_HEADS,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        sdpa_flags=sdpa_flags.read(),
    )
    return registry.choose(options.block, request, active.on(request.device)), select_ops(options.ops, request.device)


def agreed(spec: Spec, direction: str, forward_number: int = 0) -> AbstractContextManager[int]:
    """Raise on every rank unless all are about to run this pass, and can. Run it inside.

    The context gives a number for the pass. A backward passes that of its forward, or 0 if it is not known.
    """
    if not (spec.placement.ring_group or spec.placement.ulysses_group):
        return _ALONE
    grid = spec.placement.grid
    return _agreed(spec, grid, direction, forward_number) if agreement.checks(grid) else _ALONE


@contextmanager
def _agreed(spec: Spec, grid: Grid, direction: str, forward_number: int) -> Iterator[int]:
    inputs, mask, options, placement, training = spec
    history = history_of(grid)
    with history.lock:
        try:
            choose_kernels(inputs, mask, options, training)  # the one refusal that is a rank's own
        except Exception as error:
            agreement.report_failure(grid, error)
            raise
        shared = facts.attention_facts(direction, inputs, mask, options, training)
        shared |= facts.sharding_facts(grid, placement.query_layout, placement.key_layout)
        numbers = [number for number, _ in agreement.require_agreement(grid, shared, facts.REMEDY, (forward_number, 0))]
        if len(set(numbers) - {0}) > 1:
            calls = differences.by_holder(f"call {number}" for number in numbers)
            raise ValueError(f"the ranks disagree on which forward this is the backward of ({calls}). {facts.REMEDY}")
        yield history.comparisons


def prepare(spec: Spec) -> Runner:
    """Everything that can refuse comes before the first message."""
    inputs, mask, options, placement, training = spec
    queries = inputs.query.shape[1] if placement.query_layout is None else layouts.as_bytes(placement.query_layout)
    if placement.key_layout is None:
        keys: bytes | int = inputs.key.shape[1]
    else:
        keys = queries if placement.key_layout is placement.query_layout else layouts.as_bytes(placement.key_layout)
    plan = _plan(queries, keys, mask.values(), *placement.place[:4], placement.ring_group, placement.ulysses_group)
    (kernel, passed_over), ops = choose_kernels(inputs, mask, options, training)
    scale = inputs.query.shape[3] ** -0.5 if options.scale is None else options.scale
    kernels = Kernels(kernel, ops, Scoring(scale, options.softcap), _out_dtype(spec))

    network = connect(plan.grid, inputs.query.device)
    spec = with_tuned_schedule(spec, plan.work, network.profile)
    recovery = Recovery(history_of(plan.grid)) if has_peers(plan.grid) else None
    if recovery is not None:
        ring, ulysses = (None if each is None else TrackedTransport(each, recovery) for each in network[:2])
        network = Network(ring, ulysses, network.hardware)
    runner: Runner
    if plan.ring.only_block and inputs.sinks is None and inputs.bias is None and isinstance(kernel, BlockwiseKernel):
        single = SingleBlock(plan.ring.only_block, kernel, kernels)
        runner = single if recovery is None else GuardedBlock(single, recovery)
    else:
        guarded = kernels if recovery is None else kernels._replace(block=GuardedKernel(kernel, recovery))
        runner = _ring(spec, plan, network, guarded)
    if network.ulysses is not None:
        sizes = _sizes(inputs)
        assignment = choose_assignment(spec.options.schedule, plan.work, sizes, network.hardware, plan.grid.ulysses)
        per_kv = sizes.heads // sizes.kv_heads
        runner = Ulysses(
            runner, network.ulysses, kernels, plan.tokens, assignment, per_kv, options.return_lse, training
        )

    if _logger.isEnabledFor(logging.DEBUG):
        chosen = {
            "block": kernel.name,
            "ops": ops.name,
            "schedule": runner.describe(inputs),
            "passed_over": passed_over,
        }
        message = "block: %(block)s, ops: %(ops)s, schedule: %(schedule)s, passed over: %(passed_over)s"
        _logger.debug(message, chosen, extra=chosen)
    return runner if recovery is None else Recovering(runner, recovery)


def forward(runner: Runner, inputs: Inputs) -> Results:
    return runner.forward(_hiding_lowest(inputs))


def backward(runner: Runner, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
    return runner.backward(_hiding_lowest(inputs), results, dout)


def empty_results(spec: Spec) -> Results:
    """Like those of `forward`, from sizes that may be symbolic."""
    inputs, placement, out_dtype = spec.inputs, spec.placement, _out_dtype(spec)
    batch, queries, heads, _ = inputs.query.shape
    out = inputs.query.new_empty((batch, queries, heads, inputs.value.shape[3]))
    lse = inputs.query.new_empty((batch, heads, queries), dtype=torch.float32)
    if not placement.ulysses_group:
        return Results(out, lse, [] if out_dtype == out.dtype else [torch.empty_like(out, dtype=out_dtype)])
    grid, gathered = placement.grid, (placement.gathered_queries, placement.gathered_keys)
    saved = saved_like(_hiding_lowest(inputs), gathered, grid.ulysses, grid.ulysses_rank, out_dtype)
    return Results(out, lse, saved if spec.training else [])


def _plan_bytes(plan: _Plan, queries: bytes | int, keys: bytes | int, mask: tuple[Any, Any, Any], *_: Any) -> int:
    """With what is derived from it later: the schedules of both directions, and the kernels' tables."""
    layouts_bytes = sum(len(layout) for layout in (queries, keys) if isinstance(layout, bytes))
    return 1000 * plan.ring.entries + 2 * plan.ring.queries + layouts_bytes + 40 * len(mask[2] or ())


@sized_cache(64, 48 << 20, _plan_bytes)
def _plan(queries: bytes | int, keys: bytes | int, mask: tuple[Any, Any, Any], *grid_fields: Any) -> _Plan:
    """Layouts come as bytes, which hash faster than runs. One device may give a number of tokens instead."""
    grid = Grid(*grid_fields)
    held = [_layout(layout, grid.world) for layout in (queries, keys)]
    decoded = decode_mask(*mask, length=sum(map(count, held[0])))
    query_layout, key_layout = (ring_layout(layout, grid.ulysses) for layout in held)
    return _Plan(
        grid,
        RingPlan(query_layout, key_layout, decoded, grid.ring_rank),
        Workload.of(query_layout, key_layout, decoded) if grid.world > 1 else Workload(1, 0, 0),
        TokenCounts(*(tuple(count(layout[peer]) for peer in grid.ulysses_peers) for layout in held)),
    )


def _layout(layout: bytes | int, world: int) -> Layout:
    return (((0, layout),),) if isinstance(layout, int) else layouts.decode(layout, world)


def _ring(spec: Spec, plan: _Plan, network: Network, kernels: Kernels) -> Ring:
    schedule, hardware = spec.options.schedule, network.hardware
    if spec.inputs.bias is not None:  # a step copies its columns of the bias, which dwarf its keys
        hardware = hardware._replace(budget=0)

    def choose(inputs: Inputs, backward: bool) -> Staging:
        if network.ring is None:
            return Staging.ring(1)
        return choose_staging(schedule, plan.work, _sizes(inputs), hardware, backward)

    return Ring(plan.ring, network.ring, kernels, choose)


def _sizes(inputs: Inputs) -> Sizes:
    (batch, _, heads, head_dim), (_, _, kv_heads, value_dim) = inputs.query.shape, inputs.value.shape
    return Sizes(batch, heads, kv_heads, head_dim, value_dim, inputs.query.element_size())


def _out_dtype(spec: Spec) -> torch.dtype:
    query = spec.inputs.query
    return torch.float32 if spec.training and registry.trains_in_fp32(spec.options.block, query.is_cpu) else query.dtype


def _hiding_lowest(inputs: Inputs) -> Inputs:
    mask = inputs.key_mask
    return inputs if mask is None or mask.dtype == torch.bool else inputs._replace(key_mask=hide_lowest(mask))
