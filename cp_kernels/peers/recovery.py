"""Leaving no message in flight when a pass fails, so that the caller can try again.

Ranks compute different blocks, so a kernel may fail at any stage on each. Such a rank goes on sending and receiving,
with NaN for its results, and raises at the end. The ranks' next comparison tells any that did not fail.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cp_kernels import tape
from cp_kernels.blocks.contract import BackwardPass, ForwardPass, Kernel, KernelRequest, Keys, Merged, Scoring
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.runner import Gradients, Inputs, Results, Runner
from cp_kernels.parallel.single_block import SingleBlock
from cp_kernels.parallel.transport import Message, Transfer, Transport
from cp_kernels.peers.state import Peers
from cp_kernels.peers.waiting import Waiting
from cp_kernels.plan.schedule import Schedule

_T = TypeVar("_T")


class Recovery:
    """A pass's transfers that nothing has waited for yet, by their numbers, and its kernel's error.

    A runner has one for all of its passes, which the mesh's lock keeps apart.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers, self._waiting = peers, Waiting("its peers' tensors in attention")
        self._transfers: dict[int, Transfer] = {}
        self._error: Exception | None = None
        self._numbered = self._posted = 0
        self._is_sending = False  # it stays set if that raises

    def track(self, start: Callable[..., Transfer], *arguments: Any) -> Transfer:
        number, self._numbered = self._numbered, self._numbered + 1
        if number >= self._posted:  # or a replay has posted it
            self._post(number, start, *arguments)
        return Transfer([_Work(self, number)], (), ())

    @tape.atomic
    def _post(self, number: int, start: Callable[..., Transfer], *arguments: Any) -> None:
        self._is_sending = True
        self._transfers[number] = start(*arguments)
        self._posted, self._is_sending = number + 1, False

    @tape.atomic
    def wait(self, number: int) -> None:
        if (transfer := self._transfers.pop(number, None)) is not None:
            self._is_sending = True
            with self._waiting:
                transfer.wait()
            self._is_sending = False

    def attempt(self, compute: Callable[[], _T]) -> _T | None:
        """None, if this or an earlier computation of the pass failed."""
        if self._error is None:
            try:
                return compute()
            except Exception as error:
                self._fail(error)
        return None

    def resumes(self, error: Exception) -> bool:
        """Whether the pass is to run again after its replay failed, only to post and wait for the other messages."""
        if not self._is_sending:
            self._fail(error)
        return not self._is_sending

    def run(self, whole_pass: Callable[..., _T], *arguments: Any) -> _T:
        try:
            result = whole_pass(*arguments)
            if self._error is not None:
                raise self._error
            return result
        except Exception as error:
            self._peers.failed = True
            # A buffer's size hardly depends on the rank, so all have posted the same messages. After any other error
            # a peer may be dead.
            if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "allocate memory" in str(error):
                for number in list(self._transfers):
                    self.wait(number)
            raise
        finally:
            transfers, self._transfers, self._error = self._transfers, {}, None
            self._numbered, self._posted, self._is_sending = 0, 0, False
            for transfer in transfers.values():
                transfer.abandon()

    def _fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # which frees the kernel's tensors
        self._error = error
        tape.discard()


class _Work(NamedTuple):
    recovery: Recovery
    number: int

    def wait(self) -> None:
        self.recovery.wait(self.number)


class TrackedTransport:
    def __init__(self, inner: Transport, recovery: Recovery) -> None:
        self.rank, self._inner, self._recovery = inner.rank, inner, recovery

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        return self._recovery.track(self._inner.exchange, sends, receives)

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        return self._recovery.track(self._inner.all_to_all, send, send_sizes, receive, receive_sizes)


class Recovering(NamedTuple):
    """A runner whose transports are tracked, and whose kernel is guarded."""

    inner: Runner
    recovery: Recovery

    def forward(self, inputs: Inputs) -> Results:
        return self.recovery.run(self.inner.forward, inputs)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        return self.recovery.run(self.inner.backward, inputs, results, dout)

    def describe(self, inputs: Inputs) -> str:
        return self.inner.describe(inputs)


class GuardedBlock(NamedTuple):
    inner: SingleBlock
    recovery: Recovery

    def forward(self, inputs: Inputs) -> Results:
        if (results := self.recovery.attempt(lambda: self.inner.forward(inputs))) is not None:
            return results
        out, lse = _failed_forward(inputs.query, inputs.value.shape[3])
        return Results.rounded(out.to(self.inner.kernels.out_dtype), lse, out.dtype)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        gradients = self.recovery.attempt(lambda: self.inner.backward(inputs, results, dout))
        return gradients or Gradients(_nan_like(inputs.query), _nan_like(inputs.key), _nan_like(inputs.value))

    def from_head(self, head: int) -> "GuardedBlock":
        return self

    def describe(self, inputs: Inputs) -> str:
        return self.inner.describe(inputs)


class GuardedKernel:
    def __init__(self, inner: Kernel, recovery: Recovery) -> None:
        self.name, self._inner, self._recovery = inner.name, inner, recovery

    def why_not(self, request: KernelRequest) -> str | None:
        return self._inner.why_not(request)

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> ForwardPass:
        inner = self._recovery.attempt(
            lambda: self._inner.start_forward(schedule, query, value_dim, sinks, scoring, ops)
        )
        return _GuardedForward(inner, self._recovery, query, value_dim)

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> BackwardPass:
        inner = self._recovery.attempt(lambda: self._inner.start_backward(schedule, query, merged, scoring, ops))
        return _GuardedBackward(inner, self._recovery, query)


class _GuardedForward(NamedTuple):
    inner: Any  # None only after a failure
    recovery: Recovery
    query: Tensor
    value_dim: int

    def step(self, index: int, keys: Keys) -> None:
        only_reference = [keys]  # so that the kernel can free them early
        del keys
        self.recovery.attempt(lambda: self.inner.step(index, only_reference.pop()))

    def finish(self) -> tuple[Tensor, Tensor]:
        return self.recovery.attempt(lambda: self.inner.finish()) or _failed_forward(self.query, self.value_dim)


class _GuardedBackward(NamedTuple):
    inner: Any
    recovery: Recovery
    query: Tensor

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        gradients = self.recovery.attempt(lambda: self.inner.step(index, keys))
        return gradients or (_nan_like(keys.key), _nan_like(keys.value))

    def finish(self) -> Tensor:
        dq = self.recovery.attempt(lambda: self.inner.finish())
        return _nan_like(self.query) if dq is None else dq


def _failed_forward(query: Tensor, value_dim: int) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = query.shape
    lse = query.new_full((batch, heads, queries), torch.nan, dtype=torch.float32)
    return query.new_full((batch, queries, heads, value_dim), torch.nan), lse


def _nan_like(x: Tensor) -> Tensor:
    return x.new_full(x.shape, torch.nan)
