"""The private API of autograd's engine and of checkpointing that a parallelized model relies on."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi, names_in

AUTOGRAD = PrivateApi(
    "torch",
    "a parallel model's gradients",
    (
        *names_in("torch.autograd", "Variable._execution_engine.queue_callback", "_is_checkpoint_valid"),
        "torch.autograd.graph:Node._sequence_nr",
        *names_in("torch", "Tensor._backward_hooks", "Tensor._post_accumulate_grad_hooks"),
        "torch._C:_current_autograd_node",
        *names_in("torch._C", "_will_engine_execute_node", "_current_graph_task_id", "_SetExcludeDispatchKeyGuard"),
    ),
)
CHECKPOINTS = PrivateApi(
    "torch", "checkpointing on sharded tensors", ("torch.utils.checkpoint:_checkpoint_without_reentrant_generator",)
)


@AUTOGRAD.guard
def after_backward(computed: Callable[[], None], finish: Callable[[], None], release: Callable[[], None]) -> None:
    """Set three callbacks for the present backward.

    Args:
        computed: Runs when its last node has, before DDP waits for its buckets.
        finish: Runs after DDP and FSDP have written `.grad`.
        release: Runs when autograd lets go of the backward, also after an error.
    """
    queue = Variable._execution_engine.queue_callback

    def requeue() -> None:
        computed()
        queue(finish)  # DDP and FSDP write `.grad` in callbacks of their own, and this puts ours after them all

    weakref.finalize(requeue, release).atexit = False
    queue(requeue)


def is_partial_backward() -> bool:
    """Return whether this is `torch.autograd.grad`, or a backward with `inputs=`."""
    return not torch.autograd._is_checkpoint_valid()


def number_of(node: Any) -> int:
    """Return the number that names an autograd node of this thread."""
    return node._sequence_nr()


def running_node() -> Any:
    """Return the autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _accumulator(parameter: Tensor) -> Any:
    """Return its node. Under a dispatch mode, an op runs with autograd switched off."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        return get_gradient_edge(parameter).node


def will_accumulate(parameter: Tensor) -> bool:
    """Return whether the present backward reaches it. Inside a reentrant checkpoint, another backward does."""
    return torch._C._will_engine_execute_node(_accumulator(parameter))


def has_gradient_hooks(parameter: Tensor, on_node: bool) -> bool:
    """Return whether its hooks, or with `on_node` its node's, read its gradient during a backward."""
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return True
    if not on_node:
        return False
    with _accumulator(parameter).register_hook(print) as probe:
        return len(probe.hooks_dict_ref() or ()) > 1


def register_first_hook(parameter: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    handle = parameter.register_hook(hook)
    hooks: Any = parameter._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)  # autograd reads the order of insertion, and ignores `move_to_end`
    return handle


@CHECKPOINTS.guard
def around_torchs_checkpoints(patches: Patches, reentrant: Callable[..., Any], recomputed: Callable[..., Any]) -> None:
    """Reach `torch.utils.checkpoint.checkpoint` under any name that it was imported by.

    A reentrant one becomes `reentrant(checkpoint, function, *args)`. For the other kind, `recomputed(function, args,
    kwargs)` returns those three for the recomputation.
    """
    module: Any = torch.utils.checkpoint
    leading = len(inspect.signature(module._checkpoint_without_reentrant_generator).parameters) - 3

    def generator(stock: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, inputs, kwargs = recomputed(function, args[leading:], kwargs)
        return stock(function, *args[:leading], *inputs, **kwargs)

    def apply(kind: Any, function: Any, preserve: bool, *args: Any) -> Any:
        stock = super(module.CheckpointFunction, kind).apply
        return reentrant(lambda function, *args: stock(function, preserve, *args), function, *args)

    patches.wrap(module, "_checkpoint_without_reentrant_generator", generator)
    patches.set(module.CheckpointFunction, "apply", classmethod(apply))
