"""From a call's spec to its runner."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks import registry
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import Dropout, Scoring
from cp_kernels.blocks.inputs import hide_lowest
from cp_kernels.blocks.padded import PaddedKernel
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.parallel.ascending import Ascending
from cp_kernels.parallel.network import Network, connect, has_peers
from cp_kernels.parallel.ring import Ring
from cp_kernels.parallel.runner import Gradients, InnerRunner, Inputs, Kernels, Results, Runner
from cp_kernels.parallel.single_block import SingleBlock
from cp_kernels.parallel.ulysses import Ulysses, saved_like
from cp_kernels.peers.recovery import GuardedBlock, GuardedKernel, Recovering, Recovery, TrackedTransport
from cp_kernels.peers.state import peers_of
from cp_kernels.plan.choice import choose_assignment, choose_staging
from cp_kernels.plan.cost import Sizes
from cp_kernels.plan.padding import UNMASKED
from cp_kernels.plan.stages import Staging
from cp_kernels.runtime.kernel_choice import kernels_for
from cp_kernels.runtime.padding import reads_padding
from cp_kernels.runtime.plans import Plan, plan_of
from cp_kernels.runtime.replay import Replaying
from cp_kernels.runtime.spec import Spec
from cp_kernels.runtime.tuned import with_tuned_schedule

_logger = logging.getLogger("cp_kernels")


def is_steady(spec: Spec) -> bool:
    """Whether one runner serves all calls of this spec: none has its own seed or blocks, or padding to read."""
    return not spec.options.dropout and spec.mask.states is None and not reads_padding(spec)


def prepare(spec: Spec, seed: int, replays: bool = False) -> Runner:
    """Return a runner, which if it `replays` records its first passes. All refusals come before the first message."""
    inputs, _, options, _, training, *_ = spec
    if not inputs.query.shape[0]:
        return _EmptyBatch(spec[1:])
    plan = plan_of(spec)
    (kernel, passed_over), ops = kernels_for(spec, plan, replays)
    scale = inputs.query.shape[3] ** -0.5 if options.scale is None else options.scale
    dropout = Dropout(options.dropout, seed) if options.dropout else None
    kernels = Kernels(kernel, ops, Scoring(scale, options.softcap, dropout, spec.mask.sparsity()), _out_dtype(spec))

    network = connect(plan.grid, inputs.query.device)
    spec = with_tuned_schedule(spec, plan.work, network.profile)
    recovery = Recovery(peers_of(plan.grid)) if has_peers(plan.grid) else None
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
    if replays:
        runner = Replaying(runner, recovery)
    return runner if recovery is None else Recovering(runner, recovery)


def forward(runner: Runner, inputs: Inputs) -> Results:
    return runner.forward(inputs if inputs.key_mask is None else _for_kernels(inputs))


def backward(runner: Runner, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
    return runner.backward(inputs if inputs.key_mask is None else _for_kernels(inputs), results, dout)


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


class _EmptyBatch(NamedTuple):
    settings: tuple[Any, ...]  # the spec's fields after `inputs`

    def forward(self, inputs: Inputs) -> Results:
        return empty_results(Spec(inputs, *self.settings))

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        dq, dk, dv = (x.new_zeros(x.shape) for x in inputs[:3])
        return Gradients(dq, dk, dv, None if inputs.sinks is None else torch.zeros_like(inputs.sinks))

    def describe(self, inputs: Inputs) -> str:
        return "an empty batch"


def _on_gathered(spec: Spec, plan: Plan, network: Network, kernels: Kernels, recovery: Recovery | None) -> InnerRunner:
    """What runs on a rank's tokens, once Ulysses has gathered them."""
    kernel = kernels.block
    is_plain = spec.inputs.sinks is None and spec.inputs.bias is None and not spec.options.dropout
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


def _ring(spec: Spec, plan: Plan, network: Network, kernels: Kernels) -> Ring:
    schedule, hardware, work = spec.options.schedule, network.hardware, plan.work  # a program must not hold its plan
    if spec.inputs.bias is not None:  # a step copies its columns of the bias, which are far larger than its keys
        hardware = hardware._replace(budget=0)

    def choose(inputs: Inputs, backward: bool) -> Staging:
        if network.ring is None:
            return Staging.ring(1)
        return choose_staging(schedule, work, _sizes(inputs), hardware, backward)

    return Ring(plan.ring, network.ring, kernels, choose)


def _sizes(inputs: Inputs) -> Sizes:
    (batch, _, heads, head_dim), (_, _, kv_heads, value_dim) = inputs.query.shape, inputs.value.shape
    return Sizes(batch, heads, kv_heads, head_dim, value_dim, inputs.query.element_size())


def _out_dtype(spec: Spec) -> torch.dtype:
    query = spec.inputs.query
    return torch.float32 if spec.training and registry.trains_in_fp32(spec.options.block, query.is_cpu) else query.dtype


def _for_kernels(inputs: Inputs) -> Inputs:
    mask, device = inputs.key_mask, inputs.query.device
    if mask is not None and mask.device != device:
        # From a copy, since the user may change theirs at once.
        inputs = inputs._replace(key_mask=DeviceConstant(mask.clone(memory_format=torch.contiguous_format)).on(device))
    return _hiding_lowest(inputs)


def _hiding_lowest(inputs: Inputs) -> Inputs:
    mask = inputs.key_mask
    return inputs if mask is None or mask.dtype == torch.bool else inputs._replace(key_mask=hide_lowest(mask))
