"""Networks with nobody at the other end: they deliver what the other ranks would have sent."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.parallel.transport import Message, Transfer
from cp_kernels.plan.heads import split_heads
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Layout, Run, Runs, count, select, with_rows
from cp_kernels.plan.schedule import Route
from cp_kernels.plan.stages import Staging, stages, turns_of


class StandIn:
    """On a GPU it copies on a stream of its own, so the copies compete with the kernels for memory as NCCL's do."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.copies = True  # otherwise the receive buffers keep what they held, and the results are wrong
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        raise NotImplementedError(f"{type(self).__name__} is no ring")

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        raise NotImplementedError(f"{type(self).__name__} has no all-to-all")

    def _deliver(self, targets: list[Tensor], sources: list[Tensor], sent: list[Tensor]) -> Transfer:
        """An event's `wait` holds back the current stream, as that of NCCL's work does."""
        if not self.copies:
            return Transfer((), (), ())
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        return Transfer([] if self._stream is None else [self._stream.record_event()], [*targets, *sent], ())


class _Batch(NamedTuple):
    arriving: list[Message]
    returned: list[tuple[Runs, Run]]  # the positions and heads of each dK and dV that leaves, as the last messages


class ScriptedRing(StandIn):
    """For a batch of one. K/V arrive from the whole `key` and `value`, and dK/dV from noise."""

    def __init__(
        self, plan: RingPlan, layout: Layout, rank: int, key: Tensor, value: Tensor, stagings: Sequence[Staging]
    ) -> None:
        """`stagings` are forward's and, if each forward is followed by one, backward's."""
        super().__init__(rank, key.device)
        self._plan, self._layout, self._wholes = plan, layout, (key, value)
        self._noise = torch.randn_like(key[:, : count(layout[rank])]).flatten()
        self._rows = cache(self._dense_rows)
        self._due = cycle([batch for index, each in enumerate(stagings) for batch in self._script(each, index == 1)])
        self._collected: Sequence[Tensor] = ()

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        batch = next(self._due)
        if [(peer, x.shape) for peer, x in receives] != [(peer, x.shape) for peer, x in batch.arriving]:
            raise AssertionError("the ring posted other receives than its plan calls for")
        if self._collected:
            gradients = iter(sends[len(sends) - 2 * len(batch.returned) :])
            for positions, heads in batch.returned:
                for whole in self._collected:
                    put(whole[:, :, slice(*heads)], positions, next(gradients)[1])
        targets, sources, sent = ([x for _, x in messages] for messages in (receives, batch.arriving, sends))
        return self._deliver(targets, sources, sent)

    @contextmanager
    def collecting_gradients(self) -> Iterator[Sequence[Tensor]]:
        """The dK and dV that this rank sends to their owners, in global order. Those that arrive are zeros."""
        self._collected = [torch.zeros_like(x) for x in self._wholes]
        self._noise.zero_()
        try:
            yield self._collected
        finally:
            self._collected = ()
            self._noise.normal_()

    def _script(self, staging: Staging, backward: bool) -> Iterator[_Batch]:
        _, _, kv_heads, dim = self._wholes[0].shape
        groups, schedule = (
            split_heads(kv_heads, kv_heads, staging.head_groups),
            self._plan.schedule(staging, backward),
        )
        turns = [(groups[group].kv, step) for group, step in turns_of(schedule, len(groups))]
        for fetched, returned in (
            batch for group in stages(staging, backward) for stage in group for batch in stage.batches
        ):
            batch, sends = _Batch([], []), False
            if fetched is not None:
                heads, step = turns[fetched]
                batch.arriving.extend((route.peer, x) for route in step.sources for x in self._rows(route, heads))
                sends = bool(step.targets)
            if returned is not None:
                heads, step = turns[returned]
                for peer, rows in step.targets:
                    shape = torch.Size((1, count(rows), count([heads]), dim))
                    batch.arriving.extend([(peer, self._noise[: shape.numel()].view(shape))] * 2)
                batch.returned.extend((select(self._layout[peer], rows), heads) for peer, rows in step.sources)
            if sends or batch.arriving or batch.returned:
                yield batch

    def _dense_rows(self, route: Route, heads: Run) -> list[Tensor]:
        positions = select(self._layout[route.peer], route.rows)
        return [take(x[:, :, slice(*heads)], positions).contiguous() for x in self._wholes]


class RecordedUlysses(StandIn):
    """It plays back what the other ranks really sent. `record` runs them, one after the other."""

    def __init__(self, rank: int, device: torch.device, arriving: Sequence[Tensor] = ()) -> None:
        super().__init__(rank, device)
        self._arriving = cycle(arriving) if arriving else None
        self._sent: list[Sequence[Tensor]] | None = None  # of each all-to-all, for each rank

    @staticmethod
    def record(world: int, rank: int, device: torch.device, run: Callable[[StandIn], object]) -> "RecordedUlysses":
        """In the first round the ranks send their inputs, and in the second, which receives those, their results."""
        transports = [RecordedUlysses(each, device) for each in range(world)]
        for _ in range(2):
            sent: list[list[Sequence[Tensor]]] = [[] for _ in transports]
            for transport, log in zip(transports, sent, strict=True):
                transport._sent = log
                run(transport)
            calls = list(zip(*sent, strict=True))
            transports = [
                RecordedUlysses(each, device, [torch.cat([parts[each] for parts in call]) for call in calls])
                for each in range(world)
            ]
        return transports[rank]

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        if self._sent is not None:
            self._sent.append(send.clone().split(send_sizes))
        source = torch.zeros_like(receive) if self._arriving is None else next(self._arriving)
        return self._deliver([receive], [source], [send])


def take(tensor: Tensor, runs: Runs) -> Tensor:
    parts = [tensor[:, start:stop] for start, stop in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def put(tensor: Tensor, runs: Runs, rows: Tensor) -> None:
    for (start, stop), row in with_rows(runs):
        tensor[:, start:stop] = rows[:, row : row + stop - start]
