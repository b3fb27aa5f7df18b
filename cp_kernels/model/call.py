"""`ShardedCall`: the life cycle of every call of a parallelized model.

    begin     lock the mesh, compare the ranks' inputs, sync their weights, and start one random stream for all
    enter     the host's subclass splits the tokens
    leave     and gathers them
    finish    restore the generators, unlock, and mark the outputs, whose backward makes the gradients whole
    abandon   after any error: restore, unlock, and make the other ranks raise

What must happen on every run of a compiled graph is done in `call_ops.py`, whose ops find the model by its ticket.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves, tree_map_only
from cp_kernels.model import call_ops
from cp_kernels.model.inputs import device_of, local, named_leaves
from cp_kernels.model.state import THREAD, Parallelism
from cp_kernels.model.used import UsedTensors
from cp_kernels.runtime.adjoints import scale_gradient, sum_gradient
from cp_kernels.sharded_tensor import Wrapper, whole
from cp_kernels.sharded_tensor.steps import to_whole

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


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
            call_ops.guard_the_graph()
        else:
            args, kwargs = _plain((args, kwargs), self.has_shards)
        inputs = self.compared(args, kwargs)
        self.zero, self.identity = call_ops.BEGIN(self.parallelism.transient.ticket, *self._describe(inputs))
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
        self.zero = self.zero + call_ops.ENTER_ROWS(self.parallelism.transient.ticket)

    def use_shared_stream(self, computed: Any) -> None:
        """From here on, the tokens are whole again. `computed` holds the last results of this rank's stream."""
        call_ops.LEAVE_ROWS(self.parallelism.transient.ticket, _dependencies(computed))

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
        call_ops.END(self.parallelism.transient.ticket, _dependencies(output))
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
        call_ops.abandon(parallelism, error, has_begun)


def _plain(arguments: Arguments, has_shards: bool) -> Arguments:
    """An input may have been kept from another call. And the rules read a mask's strides, which may differ by rank."""

    def repeats_a_row(x: Tensor) -> bool:
        return has_shards and x.ndim > 1 and x.layout == torch.strided and x.shape[-2] > 1 and x.stride(-2) == 0

    if not any(isinstance(x, Wrapper) or (isinstance(x, Tensor) and repeats_a_row(x)) for x in tree_leaves(arguments)):
        return arguments
    return tree_map_only(Tensor, lambda x: x.contiguous() if repeats_a_row(x) else whole(x), arguments)


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, identity: Tensor, is_whole: bool, used: Any) -> Tensor:
        ctx.identity, ctx.is_whole, ctx.used = identity, is_whole, used
        # Autograd forbids changing a view from here in place, and callers do that to outputs. `detach` makes none.
        return x.clone() if torch.compiler.is_compiling() else x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        zero = call_ops.BACKWARD(local(gradient).detach(), ctx.identity, ctx.is_whole, ctx.used is None)
        if ctx.used is None:
            return gradient + zero, None, None, None
        ctx.used.adopt()
        return gradient, None, None, None


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _dependencies(values: Any) -> list[Tensor]:
    """The tensors that the compiler must compute before an op."""
    if not torch.compiler.is_compiling():
        return []
    return [x.detach() for x in tree_leaves(values) if isinstance(x, Tensor) and not hasattr(x, "device_mesh")]
