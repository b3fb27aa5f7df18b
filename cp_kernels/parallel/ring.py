"""The ring: one loop that runs any plan, forward and backward. One device is a ring of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cp_kernels.blocks.accumulation import RowSum, rows_of
from cp_kernels.blocks.contract import Kernel, Keys, Merged, Scoring
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.transport import Group, Message, Transfer
from cp_kernels.plan.messages import plan_rows
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Runs, count, with_rows
from cp_kernels.plan.schedule import Schedule, Step

Tensors = Sequence[Tensor]


@dataclass
class Ring:
    """`keys` are this rank's own. Their bias has this rank's queries and all keys, in global order."""

    plan: RingPlan
    group: Group | None  # None for a ring of one
    kernel: Kernel
    scoring: Scoring
    ops: FusedOps
    out_dtype: torch.dtype  # the query's, or fp32

    def forward(self, query: Tensor, keys: Keys, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """out, and lse as (batch, heads, queries)."""
        schedule, query = self.plan.forward, query if query.dtype == self.out_dtype else query.to(self.out_dtype)
        attend = self.kernel.start_forward(schedule, query, keys.value.shape[3], sinks, self.scoring, self.ops)
        if self.plan.is_one_step:
            attend.step(0, _in_step_order(keys, schedule.steps[0]))
        else:
            self._circulate(schedule, keys, attend.step)
        return attend.finish()

    def backward(self, query: Tensor, keys: Keys, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv."""
        schedule = self.plan.backward
        attend = self.kernel.start_backward(schedule, query, merged, self.scoring, self.ops)
        if self.plan.is_one_step:
            dk, dv = attend.step(0, _in_step_order(keys, schedule.steps[0]))
        else:
            totals = [RowSum(x, x.shape, self.plan.key_gradients, self.ops) for x in (keys.key, keys.value)]
            self._circulate(schedule, keys, attend.step, totals)
            dk, dv = (total.finish() for total in totals)
        return attend.finish(), dk, dv

    def _circulate(
        self,
        schedule: Schedule,
        keys: Keys,
        compute: Callable[[int, Keys], Tensors | None],
        totals: Sequence[RowSum] = (),
    ) -> None:
        """While a step computes, the next step's K/V arrive and, in backward, the last step's dK/dV leave."""
        steps = schedule.steps
        own = [keys.key, keys.value] if keys.mask is None else [keys.key, keys.value, tokens_first(keys.mask)]
        exchange = RingExchange(self.group, self.ops, own, totals)
        gradients: Tensors = ()
        for index, step in enumerate(steps):
            following = steps[index + 1] if index + 1 < len(steps) else _IDLE
            preceding = steps[index - 1] if index and totals else _IDLE
            exchange.advance(following, preceding, gradients)
            gradients = ()
            if step.blocks:
                # No name here holds the step's K/V, so they are freed as soon as the kernel is done with them.
                gradients = compute(index, _in_step_order(keys_from(exchange.take(step), keys.bias), step)) or ()
                if not step.distance:
                    _add_rows(totals, step.rows, gradients)
        exchange.wait()


_IDLE = Step((), ())


class RingExchange:
    """A rank's messages: one batch for each step, and at most one batch in flight."""

    def __init__(self, group: Group | None, ops: FusedOps, own: Tensors, totals: Sequence[RowSum]) -> None:
        self.group, self.ops, self.own, self.totals = group, ops, own, totals
        self.transfer: Transfer | None = None
        self.arrived_keys: Tensors = ()
        self.arriving_keys: Tensors = ()
        self.arriving_gradients: tuple[Runs, Tensors] = ((), ())
        self.outgoing: tuple[Runs, Tensors] = ((), ())

    def advance(self, following: Step, preceding: Step, gradients: Tensors) -> None:
        """Wait for this step's K/V; post `following`'s K/V, then `preceding`'s dK/dV.

        A batch stays in flight over steps that neither need it nor post another.
        """
        if self.group is None:
            return
        self.arrived_keys, self.arriving_keys = self.arriving_keys, ()
        fetches, returns = (bool(other.distance and (other.rows or other.sent)) for other in (following, preceding))
        if self.arrived_keys or fetches or returns:
            self.wait()
        if not (fetches or returns):
            return

        sends: list[Message] = []
        receives: list[Message] = []
        if fetches:
            self.arriving_keys = _empty_rows(self.own, following.keys)
            sends += self._addressed(+following.distance, self._own_rows(following.sent))
            receives += self._addressed(-following.distance, self.arriving_keys)
        if returns:
            self.arriving_gradients = preceding.sent, _empty_rows(self.own[:2], count(preceding.sent))
            sends += self._addressed(-preceding.distance, gradients)
            receives += self._addressed(+preceding.distance, self.arriving_gradients[1])
        self.transfer = self.group.exchange(sends, receives)

    def take(self, step: Step) -> Tensors:
        """This step's K, V and mask."""
        arrived, self.arrived_keys = self.arrived_keys, ()
        return arrived if step.distance else [rows_of(x, slice(*step.rows[0])) for x in self.own]

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()
            _add_rows(self.totals, *self.arriving_gradients)
            self.transfer, self.arriving_gradients = None, ((), ())

    def _addressed(self, distance: int, tensors: Tensors) -> list[Message]:
        assert self.group is not None
        return [((self.group.rank + distance) % self.group.size, tensor) for tensor in tensors]

    def _own_rows(self, rows: Runs) -> Tensors:
        """These rows of K, V and the mask, dense. Most steps send the same rows as the one before."""
        if rows != self.outgoing[0]:
            self.outgoing = rows, _dense_rows(self.own, rows, self.ops)
        return self.outgoing[1]


def _dense_rows(tensors: Tensors, rows: Runs, ops: FusedOps) -> Tensors:
    if len(rows) <= 1:
        return ops.dense(*(rows_of(x, slice(*rows[0])) for x in tensors)) if rows else ()
    packing, extents = plan_rows(tuple((x.shape[0], x.shape[2], x.shape[3] * x.element_size()) for x in tensors), rows)
    buffer = tensors[0].new_empty(packing.size, dtype=torch.uint8)
    ops.pack(tensors, packing, buffer)
    return [buffer[start:stop].view(x.dtype) for x, (start, stop) in zip(tensors, extents, strict=True)]


def _empty_rows(like: Tensors, rows: int) -> Tensors:
    return [x.new_empty((x.shape[0], rows, *x.shape[2:])) for x in like] if rows else ()


def _add_rows(totals: Sequence[RowSum], runs: Runs, gradients: Tensors) -> None:
    for total, gradient in zip(totals, gradients, strict=False):
        for (start, stop), row in with_rows(runs):
            total.add(start, rows_of(gradient, slice(row, row + stop - start)))


def _in_step_order(keys: Keys, step: Step) -> Keys:
    """With only the step's columns of the bias."""
    if keys.bias is None:
        return keys
    columns = [keys.bias[..., start:stop] for start, stop in step.positions]
    return keys._replace(bias=columns[0] if len(columns) == 1 else torch.cat(columns, dim=3))


def sink_gradient(sinks: Tensor, merged: Merged) -> Tensor:
    """From these queries. A sink's value is zero, so it needs no key, and no ring."""
    out, dout, lse = merged
    weights = (sinks[:, None] - lse).exp_().masked_fill_(lse == -torch.inf, 0.0)
    return -(weights.mT * (out.float() * dout).sum(dim=3)).sum(dim=(0, 1))


def tokens_first(x: Tensor) -> Tensor:
    """(batch, heads, tokens) as (batch, tokens, heads, 1), the form in which a key mask or an lse travels."""
    return x.mT[..., None]


def keys_from(tensors: Tensors, bias: Tensor | None) -> Keys:
    """From K, V and perhaps a key mask, as they travelled."""
    return Keys(tensors[0], tensors[1], tensors[2][..., 0].mT if len(tensors) == 3 else None, bias)
