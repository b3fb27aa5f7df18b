"""`ShardedCall`: the life cycle of every call of a parallelized model.

    begin     lock the mesh, compare the ranks' inputs, sync their weights, and start one random stream for all
    enter     the host's subclass splits the tokens
    leave     and gathers them
    finish    restore the generators, unlock, and mark the outputs, whose backward makes the gradients whole
    abandon   after any error: restore, unlock, and make the other ranks raise

What must happen on every run of a compiled graph is done by ops. They find the model by its ticket.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from cp_kernels.compat import assume_constant_result, tree_leaves, tree_map_only
from cp_kernels.model import backward, compat, ddp, fsdp, gradients, streams, weights
from cp_kernels.model.inputs import Summary, device_of, local, named_leaves
from cp_kernels.model.state import THREAD, Parallelism, by_ticket
from cp_kernels.model.used import UsedTensors
from cp_kernels.ops.graphs import is_capturing, refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.peers import agreement
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of
from cp_kernels.peers.waiting import Waiting
from cp_kernels.profile import active
from cp_kernels.runtime.adjoints import scale_gradient, sum_gradient
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.options import read_option
from cp_kernels.sharded_tensor import Wrapper, whole
from cp_kernels.sharded_tensor.steps import to_whole

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_OPTIONS = ("block", "ops", "schedule")


class ShardedCall:
    """One forward of a model. A host's subclass says where the tokens enter and leave.

    Attributes:
        root: The module that the user called.
        sharded: False inside `unsharded`, where a call only carries the model's options.
        zero: Compiled code that communicates or draws must depend on it, so that the steps before have run.
        identity: What the backward needs to know of the call. Its last entry is a seed that all ranks share.
        tracked: The model runs on sharded tensors, and not on plain tensors of this rank's tokens.
        entered: The adapter's entries that are running.
        made_keys: An attention module has made its keys, and has yet to call the backend.
    """

    zero: Tensor
    identity: Tensor
    tracked = False
    _used: UsedTensors | None = None

    def __init__(self, parallelism: Parallelism, root: nn.Module, sharded: bool) -> None:
        self.parallelism, self.root, self.sharded = parallelism, root, sharded
        self.outer, self.made_keys = THREAD.running.call, False
        self.domain = parallelism.domain
        self.entered: tuple[nn.Module, ...] = ()

    @property
    def has_shards(self) -> bool:
        """Whether any part of the model may run on sharded tensors."""
        return self.tracked

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Start the call on all ranks. Return the arguments, whose gradients will be whole."""
        THREAD.running.call = self
        if not self.sharded:
            return args, kwargs
        if torch.compiler.is_compiling():
            _guard_the_graph()
        else:
            args, kwargs = _plain((args, kwargs), self.has_shards)
        inputs = self.compared(args, kwargs)
        self.zero, self.identity = _BEGIN(self.parallelism.transient.ticket, *self._describe(inputs))
        if torch.is_grad_enabled() and any([_needs_gradient(x) for x in tree_leaves((args, kwargs))]):  # noqa: C419
            return tree_map_only(Tensor, self._whole_input, (args, kwargs))
        return args, kwargs

    def compared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        """Return what must be the same on all ranks, by name."""
        raise NotImplementedError

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Return the arguments for one of the adapter's `entries`."""
        raise NotImplementedError

    def after_begin(self, values: Any) -> Any:
        """Return the nest `values`, with tensors that compiled code computes after the steps so far."""
        if not torch.compiler.is_compiling():
            return values
        zero = self.zero
        return tree_map_only(Tensor, lambda x: x if x.dtype == torch.bool else x + zero.to(x.dtype), values)

    def use_own_stream(self) -> None:
        """From here on, known code runs on this rank's plain rows, so its dropout masks must be its own."""
        self.zero = self.zero + _ENTER_ROWS(self.parallelism.transient.ticket)

    def use_shared_stream(self, computed: Any) -> None:
        """From here on, the tokens are whole again. `computed` holds the last results of this rank's stream."""
        _LEAVE_ROWS(self.parallelism.transient.ticket, _dependencies(computed))

    def leave(self, module: nn.Module, output: Any) -> Any:
        """Return the output of one of the adapter's `entries`."""
        raise NotImplementedError

    def finish(self, output: Any) -> Any:
        """End the call on all ranks, and return the model's output."""
        self.close()
        if self.sharded and self.has_shards:
            output = self.gathered(output)
        THREAD.running.call = self.outer
        if not self.sharded:
            return output
        _END(self.parallelism.transient.ticket, _dependencies(output))
        return tree_map_only(Tensor, self.final_output, output) if torch.is_grad_enabled() else output

    def gathered(self, output: Any) -> Any:
        """Return the nest `output` with plain tensors. A sharded one inside an object is gathered when it is used."""
        return tree_map_only(Tensor, to_whole, output)

    def close(self) -> None:
        """Undo what `enter` changed. It runs once, whether the call finishes or raises."""

    def final_output(self, x: Tensor) -> Tensor:
        """Mark an output that is whole, and the same on all ranks."""
        if self.parallelism.grad_reduction == "sum" and _needs_gradient(x):
            x = scale_gradient(x, 1 / self.parallelism.grid.world)
        return self.watch(x, is_whole=True)

    def watch(self, x: Tensor, is_whole: bool = False) -> Tensor:
        """Return `x`, whose gradient starts this model's backward on all ranks. If `is_whole`, they compare it."""
        if not (_needs_gradient(x) and torch.is_grad_enabled()):
            return x
        if torch.compiler.is_compiling():
            return _Watched.apply(x, self.identity, is_whole, None)
        self._used = self._used or UsedTensors(self.parallelism)
        self._used.find(x)
        return _Watched.apply(x, self.identity, is_whole, self._used)

    def _whole_input(self, x: Tensor) -> Tensor:
        grid, is_summed = self.parallelism.layer_grid, self.parallelism.grad_reduction == "sum"
        return sum_gradient(x, grid, 1.0 if is_summed else 1 / grid.world) if x.requires_grad else x

    def _describe(self, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The inputs and the modes, in the types that an op can take."""
        tensors, numbers, strings = {}, {}, {}
        for name, leaf in named_leaves(inputs, "").items():
            if isinstance(leaf, Tensor):
                tensors[name] = local(leaf)
            elif isinstance(leaf, str):
                strings[name] = repr(leaf)
            elif isinstance(leaf, float):  # as a tensor, so that a new value does not recompile
                tensors[name] = torch.ones((), dtype=torch.float64, device="cpu") * leaf
            else:
                numbers[name] = int(leaf) if isinstance(leaf, bool) else leaf
        device_type = device_of(tensors).type
        autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        modes = {
            "the model": type(self.root).__name__,
            "the mode": "train" if self.root.training else "eval",
            "whether gradients are on": "yes" if torch.is_grad_enabled() else "no",
            "the inputs that need a gradient": ", ".join(
                sorted([name for name in tensors if tensors[name].requires_grad])
            ),
            "autocast": f"{torch.get_autocast_dtype(device_type)}" if autocast else "off",
            **{name: strings[name] for name in sorted(strings)},
        }
        names, text = "\n".join([*tensors, *numbers]), "\n".join([f"{name}={mode}" for name, mode in modes.items()])
        return [x.detach() for x in tensors.values()], list(numbers.values()), names, text, torch.is_grad_enabled()


def abandon(parallelism: Parallelism, outer: ShardedCall | None, error: BaseException, has_begun: bool) -> None:
    """Clean up after a call that raised. `outer` is the call that the thread was in before it."""
    call, THREAD.running.call = THREAD.running.call, outer
    try:
        if call is not None and call is not outer:
            call.close()
    finally:
        if not has_begun and parallelism.active and parallelism.transient.is_connected:
            _open_run(parallelism)  # the others are waiting for it to begin
        if _open.runs and _open.runs[-1].parallelism is parallelism:
            _abandon_run(error)


# What follows runs inside the ops, and so never under the compiler.


class _Run(NamedTuple):
    """A sharded call between its first op and its last."""

    parallelism: Parallelism
    depth: int  # of the thread's random streams, before the call
    unlock: Callable[[], None]
    was_open: bool  # the model's domain
    unread: Summary | None = None  # of the inputs that are compared at its end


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
    own = *summary.digests, weights.fingerprint(parallelism), streams.seed_of(device)
    by_rank = agreement.require_agreement(grid, {CALL: "a model's forward"}, advice, own)
    if grid.world > 1 and has_gradients:
        refuse_capture("a model's call with gradients, whose backward the hosts steer", "use torch.no_grad()")
    weights.follow(parallelism, [each[2] for each in by_rank])
    summary.require_same(grid, [each[:2] for each in by_rank], advice)

    if grid.world > 1:
        ddp.begin(parallelism)
        if has_gradients and fsdp.join(parallelism):
            gradients.warn_if_averaged(parallelism, "FSDP")
    streams.fork(device, seed := by_rank[0][3])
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


def _plain(arguments: Arguments, has_shards: bool) -> Arguments:
    """An input may have been kept from another call. And the rules read a mask's strides, which may differ by rank."""

    def repeats_a_row(x: Tensor) -> bool:
        return has_shards and x.ndim > 1 and x.layout == torch.strided and x.shape[-2] > 1 and x.stride(-2) == 0

    if not any(isinstance(x, Wrapper) or (isinstance(x, Tensor) and repeats_a_row(x)) for x in tree_leaves(arguments)):
        return arguments
    return tree_map_only(Tensor, lambda x: x.contiguous() if repeats_a_row(x) else whole(x), arguments)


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
    parallelism, depth, unlock, was_open, unread = _open.runs[-1]
    parallelism.domain.is_open = was_open
    drew = streams.join(depth)  # an expert's dropout may have run on some ranks only
    call = {CALL: "the end of a model's forward"}
    own = drew, *((0, 0) if unread is None else unread.digests)
    by_rank = agreement.require_agreement(parallelism.grid, call, agreement.IN_STEP, own)
    if unread is not None:
        unread.require_same(parallelism.grid, [each[1:] for each in by_rank], parallelism.adapter.advice)
    _open.runs.pop()
    unlock()
    for each, *_ in by_rank:
        drew |= each
    streams.advance(parallelism.transient.device, drew)  # so that the next call gets another seed


def _abandon_run(error: BaseException) -> None:
    parallelism, depth, unlock, was_open, _ = _open.runs.pop()
    parallelism.domain.is_open = was_open
    try:
        streams.join(depth)
    finally:
        try:
            agreement.report_abandoned(parallelism.grid, error)
        finally:
            unlock()


@assume_constant_result
def _guard_the_graph() -> None:
    """A compiled graph has no `except` clauses, so the calls that it has begun are abandoned around it."""

    def guarded(graph: Callable[..., Any], *args: Any) -> Any:
        depth = len(_open.runs)
        try:
            return graph(*args)
        except BaseException as error:
            while len(_open.runs) > depth:
                _abandon_run(error)
            raise

    compat.run_graph_in_order(guarded)


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, identity: Tensor, is_whole: bool, used: Any) -> Tensor:
        ctx.identity, ctx.is_whole, ctx.used = identity, is_whole, used
        # Autograd forbids changing a view from here in place, and callers do that to outputs. `detach` makes none.
        return x.clone() if torch.compiler.is_compiling() else x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        zero = _BACKWARD(local(gradient).detach(), ctx.identity, ctx.is_whole)
        if ctx.used is None:
            return gradient + zero, None, None, None
        ctx.used.adopt()
        return gradient, None, None, None


def _backward(gradient: Tensor, identity: Tensor, is_whole: bool) -> Tensor:
    ticket, call, _ = identity.tolist()
    if (parallelism := by_ticket(ticket)) is None:
        raise RuntimeError("the model was unparallelized or deleted between forward and backward; do that afterwards")
    if parallelism.grid.world > 1:
        backward.reach_output(parallelism, call, gradient if is_whole else None)
    return _zero()


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _dependencies(values: Any) -> list[Tensor]:
    """The tensors that the compiler must compute before an op."""
    if not torch.compiler.is_compiling():
        return []
    return [x.detach() for x in tree_leaves(values) if isinstance(x, Tensor) and not hasattr(x, "device_mesh")]


def _zero(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")


def _nothing(*_: Any) -> None:
    return None


_BEGIN = define_op(
    "begin_call(Tensor(a!) ticket, Tensor[] tensors, SymInt[] numbers, str names, str modes, bool has_gradients) "
    "-> (Tensor, Tensor)",
    _begin,
    lambda *_: (_zero(), torch.empty(3, dtype=torch.int64, device="cpu")),
)
_ENTER_ROWS = define_op("enter_rows(Tensor(a!) ticket) -> Tensor", _enter_rows, _zero)
_LEAVE_ROWS = define_op(
    "leave_rows(Tensor(a!) ticket, Tensor[] after) -> ()", lambda *_: streams.leave_rows(), _nothing
)
_END = define_op("end_call(Tensor(a!) ticket, Tensor[] outputs) -> ()", _end, _nothing)
_BACKWARD = define_op("reach_output(Tensor gradient, Tensor identity, bool is_whole) -> Tensor", _backward, _zero)
