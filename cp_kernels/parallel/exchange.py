"""A ring's messages: K/V on their way to the ranks that need them, and dK/dV on their way back to their owners."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.accumulation import RowSum, rows_of
from cp_kernels.blocks.contract import Keys
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.buffers import ReceiveBuffers
from cp_kernels.parallel.payload import Payload, tokens_first
from cp_kernels.parallel.runner import Inputs
from cp_kernels.parallel.transport import Message, Transfer, Transport
from cp_kernels.plan.messages import plan_rows
from cp_kernels.plan.runs import Depths, Runs, consecutive, count, with_rows
from cp_kernels.plan.schedule import Route, Schedule, Step
from cp_kernels.plan.stages import Stage, Staging


class KeyGradients:
    """The sums of dK and dV for this rank's keys, in one group of heads."""

    def __init__(self, inputs: Inputs, depths: Depths, ops: FusedOps, most_terms: int) -> None:
        self.key = RowSum(inputs.key, inputs.key.shape, depths, ops, most_terms)
        self.value = RowSum(inputs.value, inputs.value.shape, depths, ops, most_terms)

    def add_received(self, routes: Sequence[Route], received: Payload) -> None:
        """The routes' rows lie end to end in a buffer that is only borrowed, until `release`."""
        keys = received.as_keys()
        for (start, stop), row in with_rows(run for route in routes for run in route.rows):
            rows = slice(row, row + stop - start)
            self.key.add(start, rows_of(keys.key, rows), borrowed=True)
            self.value.add(start, rows_of(keys.value, rows), borrowed=True)

    def release(self) -> None:
        self.key.release()
        self.value.release()

    def finish(self) -> tuple[Tensor, Tensor]:
        return self.key.finish(), self.value.finish()


class _Posted(NamedTuple):
    transfer: Transfer
    fetched: int | None  # the turn whose K/V it carries
    returned: int | None  # and the turn whose dK/dV
    gradients: Payload  # where those arrive


class RingExchange:
    """One pass's messages. Leaving the context waits for the last of them.

    `parts` are this rank's inputs, for each group of heads, and `totals` their dK/dV if the pass is a backward.
    """

    def __init__(
        self,
        transport: Transport | None,
        schedule: Schedule,
        staging: Staging,
        parts: Sequence[Inputs],
        ops: FusedOps,
        totals: Sequence[KeyGradients] = (),
    ) -> None:
        self._transport, self._steps, self._parts, self._ops, self._totals = (
            transport,
            schedule.steps,
            parts,
            ops,
            totals,
        )
        self._in_flight: deque[_Posted] = deque()
        if transport is None:
            return
        self._turns = [(group, step) for group in range(len(parts)) for step in schedule.steps if step.width]
        self._like = [Payload(key=part.key, value=part.value) for part in parts]
        self._key_buffers = ReceiveBuffers(self._like[0], [step.keys for _, step in self._turns], staging.depth + 1)
        self._gradient_buffers = ReceiveBuffers(
            self._like[0], [step.sent_keys for _, step in self._turns], staging.depth
        )
        self._lent: dict[int, int] = {}  # the turn whose dK/dV each of those buffers holds
        self._arriving: dict[int, Payload] = {}  # by turn
        # A key mask that all heads share travels with the first group, and is kept by its turn there.
        self._shares_mask = len(parts) > 1 and parts[0].key_mask is not None and parts[0].key_mask is parts[1].key_mask
        self._masks: dict[int, Tensor | None] = {}
        self._packed: dict[tuple[int, Runs], Payload] = {}  # the last batch's, by group and rows
        self._leaving = Payload()  # the last stage's dK/dV

    def __enter__(self) -> "RingExchange":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            while self._in_flight:
                self._complete_oldest()
        for batch in self._in_flight:
            batch.transfer.abandon()

    def send(self, stage: Stage) -> None:
        """Post the K/V of the stages ahead, and the dK/dV of the stage before."""
        for fetched, returned in stage.batches:
            self._post(fetched, returned)

    def keys(self, stage: Stage) -> Keys:
        """Without the bias. It keeps no reference to them, so a buffer's last user frees it."""
        if stage.turn is not None:
            return self._arriving.pop(stage.turn).as_keys()
        own, rows = self._parts[stage.group], slice(*self._steps[stage.step].own_rows)
        mask = None if own.key_mask is None else rows_of(own.key_mask, rows, dim=2)
        return Keys(rows_of(own.key, rows), rows_of(own.value, rows), mask)

    def add(self, stage: Stage, dk: Tensor, dv: Tensor) -> None:
        """The stage's dK/dV. Those of other ranks' keys leave with the next `send`."""
        if stage.turn is not None:
            self._leaving = Payload(key=dk, value=dv)
            return
        total, (start, _) = self._totals[stage.group], self._steps[stage.step].own_rows
        total.key.add(start, dk)
        total.value.add(start, dv)

    def wait(self, stage: Stage) -> None:
        """For the next stage's K/V. Later batches stay in flight."""
        while stage.awaits is not None and any(batch.fetched == stage.awaits for batch in self._in_flight):
            self._complete_oldest()

    def _post(self, fetched: int | None, returned: int | None) -> None:
        assert self._transport is not None
        sends: list[Message] = []
        receives: list[Message] = []
        gradients = Payload()
        if fetched is not None:
            group, step = self._turns[fetched]
            sends += self._outgoing_keys(group, step, is_last=fetched == len(self._turns) - 1)
            receives += _messages(step, step.sources, self._incoming_keys(fetched))
        if returned is not None:
            _, step = self._turns[returned]
            gradients = self._incoming_gradients(returned)
            sends += _messages(step, step.sources, self._leaving)
            receives += _messages(step, step.targets, gradients)
            self._leaving = Payload()
        if sends or receives:
            self._in_flight.append(_Posted(self._transport.exchange(sends, receives), fetched, returned, gradients))

    def _complete_oldest(self) -> None:
        transfer, _, returned, gradients = self._in_flight.popleft()
        transfer.wait()
        if returned is not None and gradients.key is not None:
            group, step = self._turns[returned]
            self._totals[group].add_received(step.targets, gradients)

    def _travelling_mask(self, group: int) -> Tensor | None:
        mask = self._parts[group].key_mask
        return None if mask is None or (group and self._shares_mask) else tokens_first(mask)

    def _outgoing_keys(self, group: int, step: Step, is_last: bool) -> list[Message]:
        """Most peers need the same rows as another, so what had to be packed is kept for the next batch."""
        own, wanted = self._like[group]._replace(key_mask=self._travelling_mask(group)), {}
        for route in step.targets:
            wanted[group, route.rows] = self._packed.get((group, route.rows))
        self._packed.clear()
        packed = {name: found or _dense_rows(own, name[1], self._ops) for name, found in wanted.items()}
        if not is_last:
            self._packed = packed
        return [message for route in step.targets for message in _messages(step, [route], packed[group, route.rows])]

    def _incoming_keys(self, turn: int) -> Payload:
        group, step = self._turns[turn]
        incoming = self._key_buffers.take(turn, self._like[group])
        if not step.sources:
            return incoming
        if (own := self._travelling_mask(group)) is not None:
            incoming = incoming._replace(key_mask=own.new_empty((own.shape[0], step.keys, *own.shape[2:])))
        self._arriving[turn] = incoming
        if self._shares_mask:
            first_turn = turn % (len(self._turns) // len(self._parts))
            self._arriving[turn] = incoming._replace(key_mask=self._masks.setdefault(first_turn, incoming.key_mask))
        return incoming

    def _incoming_gradients(self, turn: int) -> Payload:
        group, step = self._turns[turn]
        buffer = turn % self._gradient_buffers.count
        if step.targets and buffer in self._lent:
            # All that are in flight first, so that a sum that they complete takes one pass.
            while any(batch.returned is not None for batch in self._in_flight):
                self._complete_oldest()
            for earlier in self._lent.values():
                self._totals[self._turns[earlier][0]].release()
            self._lent.clear()
        if step.targets:
            self._lent[buffer] = turn
        return self._gradient_buffers.take(turn, self._like[group])


def _messages(step: Step, routes: Sequence[Route], payload: Payload) -> list[Message]:
    """For the routes' rows, which lie end to end in the payload's dense tensors.

    Some rows of a batch of several are not contiguous, so a wide step sends each batch entry by itself.
    """
    messages: list[Message] = []
    for route, rows in zip(routes, consecutive(count(route.rows) for route in routes), strict=True):
        for x in payload.fields().values():
            part = rows_of(x, slice(*rows))
            entries = part.unbind() if step.width > 1 and part.shape[0] > 1 else (part,)
            messages += [(route.peer, entry) for entry in entries]
    return messages


def _dense_rows(payload: Payload, rows: Runs, ops: FusedOps) -> Payload:
    """With no copy where the rows are dense already, and otherwise in one launch."""
    names, tensors = zip(*payload.fields().items(), strict=True)
    if len(rows) == 1:
        return Payload(**dict(zip(names, ops.dense(*(rows_of(x, slice(*rows[0])) for x in tensors)), strict=True)))
    packing, extents = plan_rows(tuple((x.shape[0], x.shape[2], x.shape[3] * x.element_size()) for x in tensors), rows)
    buffer = tensors[0].new_empty(packing.size, dtype=torch.uint8)
    ops.pack(tensors, packing, buffer)
    return Payload(
        **{
            name: buffer[start:stop].view(x.dtype).view(x.shape[0], -1, *x.shape[2:])
            for name, x, (start, stop) in zip(names, tensors, extents, strict=True)
        }
    )
