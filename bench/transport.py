"""A ring's network with nobody at the other end: it delivers what the other ranks would have sent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import Message, Transfer
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Runs, count, with_rows
from cp_kernels.plan.schedule import Schedule, Step
from cp_kernels.runtime import call


class _Batch(NamedTuple):
    arriving: list[Message]
    returned: Runs  # the positions of the keys whose dK and dV leave


class ScriptedGroup:
    """Stands in for `comm.Group`. K/V arrive from the whole `key` and `value`, and dK/dV from `noise`.

    On a GPU they are copied on a stream of their own, so they compete with the kernels for memory as NCCL's do.
    """

    def __init__(self, grid: Grid, plan: RingPlan, key: Tensor, value: Tensor) -> None:
        self.size, self.rank, self._key = grid.ring, grid.ring_rank, key
        self.noise = torch.randn_like(key[:, : plan.forward.queries])
        self._stream = torch.cuda.Stream(key.device, priority=-1) if key.is_cuda else None
        remote = [step for step in plan.forward.steps if step.distance and step.rows]
        self._keys = {step.distance: [take(x, step.positions) for x in (key, value)] for step in remote}
        self._batches = [*self._script(plan.forward, False), *self._script(plan.backward, True)]
        self._due = iter(self._batches)
        self._collected: Sequence[Tensor] = ()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patch.object(call, "Group", lambda name, device: self):
            yield

    def rewind(self) -> None:
        """Before each forward pass."""
        self._due = iter(self._batches)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        batch = next(self._due)
        receives = [(peer, tensor) for peer, tensor in receives if tensor.numel()]
        if [(peer, x.shape) for peer, x in receives] != [(peer, x.shape) for peer, x in batch.arriving]:
            raise AssertionError("the ring posted other receives than its plan calls for")
        if self._collected and batch.returned:
            for whole, (_, gradient) in zip(self._collected, sends[-2:], strict=True):
                put(whole, batch.returned, gradient)
        targets, sources = ([tensor for _, tensor in messages] for messages in (receives, batch.arriving))
        return Transfer(self._deliver(targets, sources), [*targets, *(tensor for _, tensor in sends)], ())

    @contextmanager
    def collecting_gradients(self) -> Iterator[Sequence[Tensor]]:
        """The dK and dV that this rank sends to their owners, in global order. Those that arrive are zeros."""
        self._collected = [torch.zeros_like(self._key) for _ in range(2)]
        self.noise.zero_()
        try:
            yield self._collected
        finally:
            self._collected = ()
            self.noise.normal_()

    def _deliver(self, targets: list[Tensor], sources: list[Tensor]) -> list[Any]:
        """Returns what to wait for. An event's `wait` holds back the current stream, as that of NCCL's work does."""
        if self._stream is None:
            _copy(targets, sources)
            return []
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            _copy(targets, sources)
        return [self._stream.record_event()]

    def _script(self, schedule: Schedule, with_gradients: bool) -> Iterator[_Batch]:
        """A step's batch has the following step's K and V, then the preceding step's dK and dV."""
        for preceding, _, following in neighbours(schedule, with_gradients):
            arriving = [(self._peer(-following.distance), x) for x in self._keys.get(following.distance, ())]
            if preceding.sent:
                arriving += [(self._peer(preceding.distance), self.noise[:, : count(preceding.sent)])] * 2
            if arriving or following.sent or preceding.rows:
                yield _Batch(arriving, preceding.positions)

    def _peer(self, distance: int) -> int:
        return (self.rank + distance) % self.size


def neighbours(schedule: Schedule, with_gradients: bool) -> Iterator[tuple[Step, Step, Step]]:
    """Each step, between the step whose dK/dV and the step whose K/V travel meanwhile; an empty one if none do."""
    idle = Step((), ())
    remote = [idle, *(step if step.distance else idle for step in schedule.steps), idle]
    for index, step in enumerate(schedule.steps):
        yield remote[index] if with_gradients else idle, step, remote[index + 2]


def take(tensor: Tensor, runs: Runs) -> Tensor:
    parts = [tensor[:, start:stop] for start, stop in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def put(tensor: Tensor, runs: Runs, rows: Tensor) -> None:
    for (start, stop), row in with_rows(runs):
        tensor[:, start:stop] = rows[:, row : row + stop - start]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
