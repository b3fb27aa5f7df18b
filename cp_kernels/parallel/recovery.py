"""Leaving no message in flight when all ranks run out of memory at the same point of a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.parallel.runner import Gradients, Inputs, Results, Runner
from cp_kernels.parallel.transport import Message, Transfer, Transport
from cp_kernels.parallel.waiting import Waiting


class InFlight:
    """A call's transfers that nothing has waited for yet, oldest first."""

    def __init__(self) -> None:
        self._transfers: dict[object, Transfer] = {}

    def add(self, transfer: Transfer) -> Transfer:
        self._transfers[name := object()] = transfer
        return Transfer([_Work(self, name)], (), (), transfer.on_stream)

    def wait(self, name: object) -> None:
        if (transfer := self._transfers.pop(name, None)) is not None:
            with Waiting("its peers' tensors in attention"):
                transfer.wait()

    @contextmanager
    def settled(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "memory" in str(error):
                for name in list(self._transfers):
                    self.wait(name)
            raise
        finally:
            self._transfers.clear()


class _Work(NamedTuple):
    in_flight: InFlight
    name: object

    def wait(self) -> None:
        self.in_flight.wait(self.name)


class TrackedTransport:
    def __init__(self, inner: Transport, in_flight: InFlight) -> None:
        self.rank, self._inner, self._in_flight = inner.rank, inner, in_flight

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        return self._in_flight.add(self._inner.exchange(sends, receives))

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        return self._in_flight.add(self._inner.all_to_all(send, send_sizes, receive, receive_sizes))


class Recovering(NamedTuple):
    """A runner whose transports are tracked in `in_flight`."""

    inner: Runner
    in_flight: InFlight

    def forward(self, inputs: Inputs) -> Results:
        with self.in_flight.settled():
            return self.inner.forward(inputs)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        with self.in_flight.settled():
            return self.inner.backward(inputs, results, dout)

    def describe(self, inputs: Inputs) -> str:
        return self.inner.describe(inputs)
