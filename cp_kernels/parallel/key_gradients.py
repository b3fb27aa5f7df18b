"""dK/dV on their way to the ranks that own those keys, and their sums there."""

from collections.abc import Sequence

from torch import Tensor

from cp_kernels.blocks.accumulation import RowSum, rows_of
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.buffers import ReceiveBuffers
from cp_kernels.parallel.payload import Payload, messages
from cp_kernels.parallel.runner import Inputs, join_heads
from cp_kernels.parallel.transport import Message
from cp_kernels.plan.schedule import Schedule, Step
from cp_kernels.plan.stages import Stage, rounds_of


class KeyGradients:
    """`parts` are this rank's inputs for each group of heads."""

    def __init__(self, schedule: Schedule, depth: int, parts: Sequence[Inputs], ops: FusedOps) -> None:
        self._steps, self._rounds = schedule.steps, rounds_of(schedule, len(parts))
        self._sums = [
            [RowSum(x, x.shape, schedule.key_gradients, ops, schedule.most_terms) for x in (part.key, part.value)]
            for part in parts
        ]
        self._buffers = ReceiveBuffers(
            parts[0].key, parts[0].value, [step.sent_keys for _, step in self._rounds], depth
        )
        self._lent: dict[int, int] = {}  # by buffer, the group whose sums may still read it
        self._arriving: dict[int, Payload] = {}  # by round
        self._leaving = Payload()  # the last stage's

    def add(self, stage: Stage, dk: Tensor, dv: Tensor) -> None:
        """Take the gradients that a stage computed. Those of other ranks' keys wait for `sends`."""
        if stage.round_index is not None:
            self._leaving = Payload(key=dk, value=dv)
            return
        (key, value), (start, _) = self._sums[stage.group], self._steps[stage.step].own_rows
        key.add(start, dk)
        value.add(start, dv)

    def sends(self, round_index: int) -> list[Message]:
        leaving, self._leaving, (_, step) = self._leaving, Payload(), self._rounds[round_index]
        return messages(step, step.sources, leaving)

    def has_room_for(self, round_index: int) -> bool:
        return not self._rounds[round_index][1].targets or round_index % self._buffers.count not in self._lent

    def make_room(self) -> None:
        """Free the receive buffers. Call it once all gradients in flight have arrived."""
        for group in self._lent.values():
            for total in self._sums[group]:
                total.release()
        self._lent.clear()

    def receives(self, round_index: int) -> list[Message]:
        group, step = self._rounds[round_index]
        if not step.targets:
            return []
        self._lent[round_index % self._buffers.count] = group
        self._arriving[round_index] = self._buffers.take(round_index, self._sums[group][0].shape[2])
        return messages(step, step.targets, self._arriving[round_index])

    def arrived(self, round_index: int) -> None:
        group, step = self._rounds[round_index]
        if step.targets:
            dk, dv, *_ = self._arriving.pop(round_index).as_keys()
            _add_rows(self._sums[group][0], step, dk)
            _add_rows(self._sums[group][1], step, dv)

    def finish(self) -> tuple[Tensor, Tensor]:
        dks, dvs = [key.finish() for key, _ in self._sums], [value.finish() for _, value in self._sums]
        return join_heads(dks), join_heads(dvs)


def _add_rows(total: RowSum, step: Step, received: Tensor) -> None:
    row = 0
    for route in step.targets:
        for start, stop in route.rows:
            total.add(start, rows_of(received, row, row + stop - start), borrowed=True)
            row += stop - start
