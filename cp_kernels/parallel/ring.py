"""The ring: one loop that runs any plan in any stages, forward and backward. One device is a ring of one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Keys, Merged
from cp_kernels.blocks.sinks import sink_gradient
from cp_kernels.parallel.exchange import RingExchange
from cp_kernels.parallel.key_gradients import KeyGradients
from cp_kernels.parallel.runner import Gradients, Inputs, Kernels, Results, join_heads
from cp_kernels.parallel.transport import Transport
from cp_kernels.plan.heads import Heads, split_heads
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.schedule import Step
from cp_kernels.plan.stages import Staging, stages


@dataclass
class Ring:
    plan: RingPlan
    transport: Transport | None  # None for a ring of one
    kernels: Kernels
    choose_staging: Callable[[Inputs, bool], Staging]  # for these heads, and forward or backward

    def forward(self, inputs: Inputs) -> Results:
        kernel, ops, _, out_dtype = self.kernels
        staging, groups = self._staging(inputs, backward=False)
        schedule, parts = self.plan.schedule(staging), [inputs.some_heads(heads) for heads in groups]
        outs, lses = [], []
        with RingExchange(self.transport, schedule, staging.depth, parts, ops) as exchange:
            for heads, part, its_stages in zip(groups, parts, stages(staging, False), strict=True):
                scoring = self.kernels.scoring.from_head(heads.query[0])
                query = part.query if part.query.dtype == out_dtype else part.query.to(out_dtype)
                attend = kernel.start_forward(schedule, query, part.value.shape[3], part.sinks, scoring, ops)
                for stage in its_stages:
                    step = schedule.steps[stage.step]
                    exchange.send(stage)
                    if step.blocks:
                        attend.step(stage.step, _with_bias(exchange.keys(stage), part.bias, step))
                    exchange.wait(stage)
                out, lse = attend.finish()
                outs.append(out)
                lses.append(lse)
        return Results.rounded(join_heads(outs), join_heads(lses, dim=1), inputs.query.dtype)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        kernel, ops, _, _ = self.kernels
        staging, groups = self._staging(inputs, backward=True)
        schedule, parts = self.plan.schedule(staging, True), [inputs.some_heads(heads) for heads in groups]
        merged = Merged(results.unrounded, dout, results.lse)
        gradients = KeyGradients(schedule, staging.depth, parts, ops)
        dqs = []
        with RingExchange(self.transport, schedule, staging.depth, parts, ops, gradients) as exchange:
            for heads, part, its_stages in zip(groups, parts, stages(staging, True), strict=True):
                scoring = self.kernels.scoring.from_head(heads.query[0])
                attend = kernel.start_backward(schedule, part.query, _some_heads(merged, heads), scoring, ops)
                for stage in its_stages:
                    step = schedule.steps[stage.step]
                    exchange.send(stage)
                    if step.blocks:
                        gradients.add(
                            stage, *attend.step(stage.step, _with_bias(exchange.keys(stage), part.bias, step))
                        )
                    exchange.wait(stage)
                dqs.append(attend.finish())
                del attend  # and its accumulator
            dq = join_heads(dqs)  # while the last dK/dV travel
            del dqs
        dk, dv = gradients.finish()
        return Gradients(dq, dk, dv, None if inputs.sinks is None else sink_gradient(inputs.sinks, merged))

    def from_head(self, head: int) -> "Ring":
        scoring = self.kernels.scoring
        if not scoring.needs_positions:
            return self
        return replace(self, kernels=self.kernels._replace(scoring=scoring.from_head(head)))

    def describe(self, inputs: Inputs) -> str:
        if self.transport is None:
            return "own keys"
        staging, _ = self._staging(inputs, backward=False)
        return staging.describe()

    def _staging(self, inputs: Inputs, backward: bool) -> tuple[Staging, tuple[Heads, ...]]:
        staging = self.choose_staging(inputs, backward)
        return staging, split_heads(inputs.query.shape[2], inputs.key.shape[2], staging.head_groups)


def _with_bias(keys: Keys, bias: Tensor | None, step: Step) -> Keys:
    """With the step's columns of the bias."""
    if bias is None:
        return keys
    columns = [bias[..., start:stop] for start, stop in step.positions]
    return keys._replace(bias=columns[0] if len(columns) == 1 else torch.cat(columns, dim=3))


def _some_heads(merged: Merged, heads: Heads) -> Merged:
    if heads.query == (0, merged.out.shape[2]):
        return merged
    query = slice(*heads.query)
    return Merged(merged.out[:, :, query], merged.dout[:, :, query], merged.lse[:, query])
