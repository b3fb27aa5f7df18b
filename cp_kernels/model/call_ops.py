"""The ops of a `ShardedCall`: what must happen on every run of a compiled graph. The compiler never traces them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from cp_kernels.compat import assume_constant_result
from cp_kernels.model import backward, compat, ddp, fsdp, gradients, streams, weights
from cp_kernels.model.inputs import Summary, device_of
from cp_kernels.model.state import Parallelism, by_ticket
from cp_kernels.model.used import UsedTensors, adopt_compiled, end_shares_at
from cp_kernels.ops.graphs import is_capturing, refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.peers import agreement
from cp_kernels.peers.checksums import Pending
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of
from cp_kernels.peers.waiting import Waiting
from cp_kernels.profile import active
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.options import read_option

_OPTIONS = ("block", "ops", "schedule")


class _Run(NamedTuple):
    """A sharded call between its first op and its last."""

    parallelism: Parallelism
    depth: int  # of the thread's random streams, before the call
    unlock: Callable[[], None]
    was_open: bool  # the model's domain
    unread: Summary | None = None  # of the inputs that are compared at its end
    samples: Sequence[Pending] = ()  # and of the weights


class _Open(threading.local):
    def __init__(self) -> None:
        self.runs: list[_Run] = []


_open = _Open()


def _begin(
    ticket: Tensor, tensors: list[Tensor], numbers: list[int], names: str, modes: str, has_gradients: bool
) -> tuple[Tensor, Tensor]:
    parallelism = by_ticket(int(ticket))
    assert parallelism is not None, "its model is running"
    grid, device = parallelism.grid, device_of(tensors, parallelism.model())
    _open_run(parallelism)
    parallelism.transient.device = device
    transport.use_gpu(grid, device)

    inputs = dict(zip(names.splitlines(), [*tensors, *numbers], strict=True))
    is_checked = grid.world > 1 and agreement.is_enabled() and not is_capturing()
    # Values on a GPU are compared at the call's end, when the GPU has this call's work to do while the host waits.
    # Until then each layer's own check keeps ranks that differ from sending anything that does not fit.
    on_gpu = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.is_cuda}
    is_late = is_checked and bool(on_gpu) and agreement.keeps_step(peers_of(grid))
    summary = Summary(inputs, _settings(parallelism, modes), not is_late) if is_checked else Summary({}, {})
    if is_late:
        _open.runs[-1] = _open.runs[-1]._replace(unread=Summary(on_gpu, {}))
    advice = parallelism.adapter.advice
    fingerprint, samples = weights.fingerprint(parallelism, has_gradients)
    own = *summary.digests, fingerprint, streams.seed_of(device)
    by_rank = agreement.require_agreement(grid, {CALL: "a model's forward"}, advice, own)
    if grid.world > 1 and has_gradients:
        refuse_capture("a model's call with gradients, whose backward the hosts steer", "use torch.no_grad()")
    if weights.follow(parallelism, [each[2] for each in by_rank]):
        fsdp.meet_before_gathers(parallelism)  # `fully_shard` replaces the weights
    elif is_checked:
        _open.runs[-1] = _open.runs[-1]._replace(samples=samples)
    summary.require_same(grid, [each[:2] for each in by_rank], advice)

    if grid.world > 1:
        ddp.begin(parallelism)
        if has_gradients and fsdp.join(parallelism):
            gradients.warn_if_averaged(parallelism, "FSDP")
    seed = by_rank[0][3]
    if not (parallelism.adapter.keeps_random_state and all(each[3] == seed for each in by_rank)):
        streams.fork(device, seed)
    number = peers_of(grid).comparisons if is_late else by_rank[0][0] ^ by_rank[0][1]
    identity = torch.tensor([int(ticket), number, seed], device="cpu")
    domain = parallelism.domain
    domain.is_open, domain.training, domain.on_whole = True, has_gradients, partial(_watch, ref(parallelism), identity)
    return _zero(), identity


def _watch(reference: Callable[[], Parallelism | None], identity: Tensor, x: Tensor) -> None:
    """Make the gradient of `x` start the model's backward, unless that of an output has."""
    if (parallelism := reference()) is None or parallelism.grid.world == 1:
        return
    used = None
    if not parallelism.domain.is_open:
        (used := UsedTensors(parallelism)).find(x)

    def reach(_: Tensor) -> None:
        if parallelism.transient.backward is None:
            backward.reach_output(parallelism, int(identity[1]), None)
            (used or UsedTensors(parallelism)).adopt()
        elif used is not None:
            used.adopt()

    x.register_hook(reach)


def _settings(parallelism: Parallelism, modes: str) -> dict[str, object]:
    facts: dict[str, object] = {name: mode for name, _, mode in (line.partition("=") for line in modes.split("\n"))}
    facts |= {name: read_option(name, parallelism.options.get(name)) for name in _OPTIONS}
    facts |= {"grad_reduction": parallelism.grad_reduction, active.VARIABLE: active.fact() or "none"}
    return facts | weights.attributes(parallelism)


def _open_run(parallelism: Parallelism) -> None:
    _open.runs.append(_Run(parallelism, streams.depth(), _lock(parallelism), parallelism.domain.is_open))
    parallelism.transient.calls += 1


def _lock(parallelism: Parallelism) -> Callable[[], None]:
    """Take the mesh for this thread, and return the function that gives it back."""
    if parallelism.grid.world == 1:
        return lambda: None
    peers = peers_of(parallelism.grid)
    with Waiting("another thread to leave a model on its mesh"):
        peers.lock.acquire()
    peers.refused, peers.layer = False, ""
    # A backward inside the forward would otherwise run on autograd's own thread, which would wait for the lock.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)

    def unlock() -> None:
        on_this_thread.__exit__(None, None, None)
        peers.lock.release()

    return unlock


def _enter_rows(ticket: Tensor) -> Tensor:
    parallelism = by_ticket(int(ticket))
    assert parallelism is not None, "its model is running"
    streams.enter_rows(parallelism)
    return _zero()


def _end(ticket: Tensor, outputs: list[Tensor]) -> None:
    parallelism, depth, unlock, was_open, unread, samples = _open.runs[-1]
    parallelism.domain.is_open = was_open
    drew = streams.join(depth)  # an expert's dropout may have run on some ranks only
    call = {CALL: "the end of a model's forward"}
    own = drew, *((0, 0) if unread is None else unread.digests), weights.digest_of(samples)
    by_rank = agreement.require_agreement(parallelism.grid, call, agreement.IN_STEP, own)
    if unread is not None:
        unread.require_same(parallelism.grid, [each[1:3] for each in by_rank], parallelism.adapter.advice)
    weights.require_no_drift(parallelism, [each[3] for each in by_rank])
    _open.runs.pop()
    unlock()
    for each, *_ in by_rank:
        drew |= each
    streams.advance(parallelism.transient.device, drew)  # so that the next call gets another seed


def abandon(parallelism: Parallelism, error: BaseException, has_begun: bool) -> None:
    """End the run of a call that raised, and make the other ranks raise."""
    if not has_begun and parallelism.active and parallelism.transient.is_connected and not agreement.is_shared(error):
        _open_run(parallelism)  # the others are waiting for it to begin
    if _open.runs and _open.runs[-1].parallelism is parallelism:
        _abandon_run(error)


def _abandon_run(error: BaseException) -> None:
    parallelism, depth, unlock, was_open, *_ = _open.runs.pop()
    parallelism.domain.is_open = was_open
    try:
        streams.join(depth)
    finally:
        try:
            agreement.report_abandoned(parallelism.grid, error)
        finally:
            unlock()


@assume_constant_result
def guard_the_graph() -> None:
    """Make the graph that is being traced abandon its calls if it raises. It can have no `except` clause."""

    def guarded(graph: Callable[..., Any], *args: Any) -> Any:
        if not (depth := len(_open.runs)):
            end_shares_at(args)
        try:
            return graph(*args)
        except BaseException as error:
            while len(_open.runs) > depth:
                _abandon_run(error)
            raise

    compat.run_graph_in_order(guarded)


def _backward(gradient: Tensor, identity: Tensor, is_whole: bool, is_compiled: bool) -> Tensor:
    ticket, call, _ = identity.tolist()
    if (parallelism := by_ticket(ticket)) is None:
        raise RuntimeError("the model was unparallelized or deleted between forward and backward; do that afterwards")
    if parallelism.grid.world > 1:
        backward.reach_output(parallelism, call, gradient if is_whole else None)
        if is_compiled:
            adopt_compiled(parallelism)
    return _zero()


def _zero(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")


def _nothing(*_: Any) -> None:
    return None


BEGIN = define_op(
    "begin_call(Tensor(a!) ticket, Tensor[] tensors, SymInt[] numbers, str names, str modes, bool has_gradients) "
    "-> (Tensor, Tensor)",
    _begin,
    lambda *_: (_zero(), torch.empty(3, dtype=torch.int64, device="cpu")),
)
ENTER_ROWS = define_op("enter_rows(Tensor(a!) ticket) -> Tensor", _enter_rows, _zero)
LEAVE_ROWS = define_op("leave_rows(Tensor(a!) ticket, Tensor[] after) -> ()", lambda *_: streams.leave_rows(), _nothing)
END = define_op("end_call(Tensor(a!) ticket, Tensor[] outputs) -> ()", _end, _nothing)
BACKWARD = define_op(
    "reach_output(Tensor gradient, Tensor identity, bool is_whole, bool is_compiled) -> Tensor", _backward, _zero
)
