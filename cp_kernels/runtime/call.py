"""From a call's spec to its plan, its kernels and its runner."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks import cudnn, registry, sdpa_flags
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import MOST_BATCH_OR_HEADS, Dropout, KernelRequest, Scoring
from cp_kernels.blocks.inputs import hide_lowest
from cp_kernels.blocks.padded import PaddedKernel
from cp_kernels.blocks.vendor import VendorKernel
from cp_kernels.ops import FusedOps, select_ops
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.parallel import agreement, differences
from cp_kernels.parallel.ascending import Ascending, Order
from cp_kernels.parallel.history import history_of
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import Network, connect, has_peers
from cp_kernels.parallel.records import TokenCounts
from cp_kernels.parallel.recovery import GuardedBlock, GuardedKernel, Recovering, Recovery, TrackedTransport
from cp_kernels.parallel.ring import Ring
from cp_kernels.parallel.runner import Gradients, InnerRunner, Inputs, Kernels, Results, Runner
from cp_kernels.parallel.single_block import SingleBlock
from cp_kernels.parallel.ulysses import Ulysses, saved_like
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.choice import Workload, choose_assignment, choose_staging
from cp_kernels.plan.cost import Sizes
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.plan.padding import UNMASKED, masked_share
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.rows import ascents
from cp_kernels.plan.runs import Layout, coalesce, count, ring_layout
from cp_kernels.plan.stages import Staging
from cp_kernels.profile import active
from cp_kernels.runtime import facts, layouts
from cp_kernels.runtime.options import Options
from cp_kernels.runtime.padding import has_steady_length, padding_of
from cp_kernels.runtime.spec import MaskKey, MaskSpec, Spec, decode_mask
from cp_kernels.runtime.tuned import with_tuned_schedule

_logger = logging.getLogger("cp_kernels")
_MOST_ASCENTS = 2  # in a rank's tokens, beyond which sorting them pays
_FEW_MASKED = 1 / 4  # of the keys. With them at 425 TFLOP/s and the others at 674, cuDNN is still ahead of Triton's 501


class Agreed(NamedTuple):
    number: int  # of the pass, the same on all ranks; 0 if they were not compared
    seed: int  # for dropout: the first rank's


_ALONE = nullcontext(Agreed(0, 0))


class _Plan(NamedTuple):
    grid: Grid
    ring: RingPlan
    work: Workload
    tokens: TokenCounts
    orders: tuple[Order, Order] | None  # of the queries and the keys, if the ring is planned for sorted ones


def choose_kernels(
    inputs: Inputs, mask: MaskSpec, options: Options, training: bool, few_masked_keys: bool = False
) -> tuple[registry.Choice, FusedOps]:
    """Raises if a kernel that was asked for by name cannot take the call."""
    query, key_mask = inputs.query, inputs.key_mask
    visibility = decode_mask(*mask.key())
    left, right = visibility.reach
    request = KernelRequest(
        query.device,
        query.dtype,
        query.shape[3],
        inputs.value.shape[3],
        causal=right < UNBOUNDED,
        window=left < UNBOUNDED,
        documents=visibility.has_many_blocks,
        key_mask=None if key_mask is None else "bool" if key_mask.dtype == torch.bool else "additive",
        key_mask_per_head=key_mask is not None and key_mask.shape[1] > 1,
        bias=inputs.bias is not None,
        softcap=options.softcap is not None,
        dropout=options.dropout > 0,
        training=training,
        huge_grid=max(query.shape[0], query.shape[2]) > MOST_BATCH_OR_HEADS,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        sdpa_flags=sdpa_flags.read(),
        few_masked_keys=few_masked_keys,
    )
    return registry.choose(options.block, request, active.on(request.device)), select_ops(options.ops, request.device)


def agreed(spec: Spec, direction: str, forward_number: int = 0) -> AbstractContextManager[Agreed]:
    """Raise on every rank unless all are about to run this pass, and can. Run it inside.

    A backward passes the number of its forward, or 0 if it is not known.
    """
    if spec.placement.ring_group or spec.placement.ulysses_group:
        grid = spec.placement.grid
        # A model's layers skip the check, unless they have a seed to agree on.
        if (grid.checked or spec.drawn_seed is not None) and agreement.can_check(grid):
            return _agreed(spec, grid, direction, forward_number)
    return nullcontext(Agreed(0, _own_seed(spec))) if spec.options.dropout else _ALONE


def _own_seed(spec: Spec) -> int:
    return (spec.options.dropout_seed or 0) if spec.drawn_seed is None else int(spec.drawn_seed)


@contextmanager
def _agreed(spec: Spec, grid: Grid, direction: str, forward_number: int) -> Iterator[Agreed]:
    inputs, mask, options, placement, training, *_ = spec
    history = history_of(grid)
    with history.lock:
        try:
            choose_kernels(inputs, mask, options, training)  # the one refusal that is a rank's own
        except Exception as error:
            agreement.report_failure(grid, error)
            raise
        shared = facts.attention_facts(direction, inputs, mask, options, training)
        shared |= facts.sharding_facts(grid, placement.query_layout, placement.key_layout)
        by_rank = agreement.require_agreement(grid, shared, facts.REMEDY, (forward_number, _own_seed(spec)))
        numbers, seeds = zip(*by_rank, strict=True)
        if len(set(numbers) - {0}) > 1:
            calls = differences.by_holder(f"call {number}" for number in numbers)
            raise ValueError(f"the ranks disagree on which forward this is the backward of ({calls}). {facts.REMEDY}")
        yield Agreed(history.comparisons, seeds[0])


def prepare(spec: Spec, seed: int) -> Runner:
    """Everything that can refuse comes before the first message."""
    inputs, mask, options, placement, training, *_ = spec
    queries = inputs.query.shape[1] if placement.query_layout is None else layouts.as_bytes(placement.query_layout)
    if placement.key_layout is None:
        keys: bytes | int = inputs.key.shape[1]
    else:
        keys = queries if placement.key_layout is placement.query_layout else layouts.as_bytes(placement.key_layout)
    plan = _plan(queries, keys, mask.key(), *placement.place[:4], placement.ring_group, placement.ulysses_group)
    (kernel, passed_over), ops = _kernels_for(spec, plan)
    scale = inputs.query.shape[3] ** -0.5 if options.scale is None else options.scale
    dropout = Dropout(options.dropout, seed) if options.dropout else None
    kernels = Kernels(kernel, ops, Scoring(scale, options.softcap, dropout), _out_dtype(spec))

    network = connect(plan.grid, inputs.query.device)
    spec = with_tuned_schedule(spec, plan.work, network.profile)
    recovery = Recovery(history_of(plan.grid)) if has_peers(plan.grid) else None
    if recovery is not None:
        ring, ulysses = (None if each is None else TrackedTransport(each, recovery) for each in network[:2])
        network = Network(ring, ulysses, network.hardware)
    inner = _on_gathered(spec, plan, network, kernels, recovery)
    runner: Runner = inner
    if network.ulysses is not None:
        sizes = _sizes(inputs)
        assignment = choose_assignment(spec.options.schedule, plan.work, sizes, network.hardware, plan.grid.ulysses)
        per_kv = sizes.heads // sizes.kv_heads
        runner = Ulysses(inner, network.ulysses, kernels, plan.tokens, assignment, per_kv, options.return_lse, training)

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


def _kernels_for(spec: Spec, plan: _Plan) -> tuple[registry.Choice, FusedOps]:
    """With what the host knows of the padding, which may steer `auto` and which a vendor's kernel is cut by."""
    inputs, mask, options, _, training, *_ = spec
    if inputs.key_mask is None or (padding := padding_of(spec)) is None:
        return choose_kernels(inputs, mask, options, training)
    on_gpu = not inputs.query.is_cpu
    suits_cudnn = not on_gpu or has_steady_length(plan.ring.queries)
    few_masked_keys = on_gpu and suits_cudnn and masked_share(padding) <= _FEW_MASKED
    choice, ops = choose_kernels(inputs, mask, options, training, few_masked_keys)
    if isinstance(choice.kernel, VendorKernel) and (suits_cudnn or choice.kernel is not cudnn.KERNEL):
        choice = choice._replace(kernel=PaddedKernel(choice.kernel, padding))
    return choice, ops


def forward(runner: Runner, inputs: Inputs) -> Results:
    return runner.forward(_for_kernels(inputs))


def backward(runner: Runner, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
    return runner.backward(_for_kernels(inputs), results, dout)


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


def _plan_bytes(plan: _Plan, queries: bytes | int, keys: bytes | int, mask: MaskKey, *_: Any) -> int:
    """With what is derived from it later: the schedules of both directions, and the kernels' tables."""
    encoded = sum(len(part) for part in (queries, keys, *mask) if isinstance(part, bytes))
    return 1000 * plan.ring.entries + (34 if plan.orders else 2) * plan.ring.queries + encoded


@sized_cache(64, 48 << 20, _plan_bytes)
def _plan(queries: bytes | int, keys: bytes | int, mask: MaskKey, *grid_fields: Any) -> _Plan:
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
    return _Plan(
        grid,
        RingPlan(query_layout, key_layout, decoded, grid.ring_rank),
        Workload.of(query_layout, key_layout, decoded) if grid.world > 1 else Workload(1, 0, 0),
        TokenCounts(*(tuple(count(layout[peer]) for peer in grid.ulysses_peers) for layout in held)),
        orders,
    )


def _layout(layout: bytes | int, world: int) -> Layout:
    return (((0, layout),),) if isinstance(layout, int) else layouts.decode(layout, world)


def _on_gathered(spec: Spec, plan: _Plan, network: Network, kernels: Kernels, recovery: Recovery | None) -> InnerRunner:
    """What runs on a rank's tokens, once Ulysses has gathered them."""
    kernel, is_plain = (
        kernels.block,
        spec.inputs.sinks is None and spec.inputs.bias is None and not spec.options.dropout,
    )
    runner: InnerRunner
    if plan.ring.only_block and is_plain and isinstance(kernel, BlockwiseKernel):
        single = SingleBlock(plan.ring.only_block, kernel, kernels)
        runner = single if recovery is None else GuardedBlock(single, recovery)
    else:
        if isinstance(kernel, BlockwiseKernel) and spec.inputs.key_mask is None and spec.inputs.bias is None:
            kernel = PaddedKernel(kernel, (UNMASKED,))
            kernels = kernels._replace(block=kernel)
        guarded = kernels if recovery is None else kernels._replace(block=GuardedKernel(kernel, recovery))
        runner = _ring(spec, plan, network, guarded)
    return runner if plan.orders is None else Ascending(runner, *plan.orders)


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


def _for_kernels(inputs: Inputs) -> Inputs:
    mask, device = inputs.key_mask, inputs.query.device
    if mask is not None and mask.device != device:  # from a copy, since the user may change theirs at once
        inputs = inputs._replace(key_mask=DeviceConstant(mask.clone(memory_format=torch.contiguous_format)).on(device))
    return _hiding_lowest(inputs)


def _hiding_lowest(inputs: Inputs) -> Inputs:
    mask = inputs.key_mask
    return inputs if mask is None or mask.dtype == torch.bool else inputs._replace(key_mask=hide_lowest(mask))
