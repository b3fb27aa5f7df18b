"""Transports for a replay of one rank: they deliver what the other ranks would have sent."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.parallel.transport import Message, Transfer
from cp_kernels.plan.heads import split_heads
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Layout, Run, Runs, count, select, with_rows
from cp_kernels.plan.schedule import Route
from cp_kernels.plan.stages import Staging, rounds_of, stages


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


class WholeKeys:
    """A whole sequence's K and V, for a batch of one, and dense copies of the parts that a rank is sent."""

    def __init__(self, key: Tensor, value: Tensor, layout: Layout, rank: int) -> None:
        self.tensors, self.layout = (key, value), layout
        self.noise = torch.randn_like(key[:, : count(layout[rank])]).flatten()
        self._parts: dict[tuple[Route, Run], list[Tensor]] = {}

    def part(self, route: Route, heads: Run) -> list[Tensor]:
        if (route, heads) not in self._parts:
            positions = select(self.layout[route.peer], route.rows)
            self._parts[route, heads] = [take(x[:, :, slice(*heads)], positions).contiguous() for x in self.tensors]
        return self._parts[route, heads]


class _Returned(NamedTuple):
    """Where a message of dK or dV belongs."""

    tensor: int
    positions: Runs
    heads: Run


class ScriptedRing(StandIn):
    """K/V arrive from the whole sequence's, and dK/dV from noise."""

    def __init__(self, plan: RingPlan, rank: int, whole: WholeKeys, stagings: Sequence[Staging]) -> None:
        """`stagings` are forward's and, if each forward is followed by one, backward's."""
        super().__init__(rank, whole.noise.device)
        self._whole = whole
        self._collected: Sequence[Tensor] = ()
        arriving: defaultdict[int, list[Tensor]] = defaultdict(list)  # by peer, in order
        leaving: defaultdict[int, list[_Returned | None]] = defaultdict(list)
        _, _, kv_heads, dim = whole.tensors[0].shape
        for staging, backward in zip(stagings, (False, True), strict=False):
            groups = split_heads(kv_heads, kv_heads, staging.head_groups)
            rounds = [
                (groups[group].kv, step) for group, step in rounds_of(plan.schedule(staging, backward), len(groups))
            ]
            for batch in (batch for group in stages(staging, backward) for stage in group for batch in stage.batches):
                if batch.fetched is not None:
                    heads, step = rounds[batch.fetched]
                    for route in step.sources:
                        arriving[route.peer] += whole.part(route, heads)
                    for route in step.targets:
                        leaving[route.peer] += [None, None]
                if batch.returned is not None:
                    heads, step = rounds[batch.returned]
                    for peer, rows in step.targets:
                        shape = torch.Size((1, count(rows), count([heads]), dim))
                        arriving[peer] += [whole.noise[: shape.numel()].view(shape)] * 2
                    for peer, rows in step.sources:
                        leaving[peer] += [_Returned(x, select(whole.layout[peer], rows), heads) for x in range(2)]
        self._arriving = {peer: cycle(messages) for peer, messages in arriving.items()}
        self._leaving = {peer: cycle(messages) for peer, messages in leaving.items()}

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        targets, sources = [x for _, x in receives], [next(self._arriving[peer]) for peer, _ in receives]
        if [x.shape for x in targets] != [x.shape for x in sources]:
            raise AssertionError("the ring posted other receives than its plan calls for")
        for peer, sent in sends:
            if (returned := next(self._leaving[peer])) and self._collected:
                put(self._collected[returned.tensor][:, :, slice(*returned.heads)], returned.positions, sent)
        return self._deliver(targets, sources, [x for _, x in sends])

    @contextmanager
    def collecting_gradients(self) -> Iterator[Sequence[Tensor]]:
        """The dK and dV that this rank sends to their owners, in global order. Those that arrive are zeros."""
        self._collected = [torch.zeros_like(x) for x in self._whole.tensors]
        self._whole.noise.zero_()
        try:
            yield self._collected
        finally:
            self._collected = ()
            self._whole.noise.normal_()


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
