"""The runtime's use of torch's private API."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from cp_kernels.private_api import PrivateApi, names_in

_T = TypeVar("_T")

DISPATCH = PrivateApi(
    "torch",
    "calling its attention op",
    names_in(
        "torch._C",
        "_AutoDispatchBelowADInplaceOrView",
        "_AutoDispatchBelowAutograd",
        "_autograd._profiler_enabled",
        "_dispatch_isTensorSubclassLike",
        "_is_any_autocast_enabled",
        "_is_tracing",
        "_len_torch_dispatch_stack",
    ),
)
FORWARD_MODE = PrivateApi("torch", "refusing forward-mode derivatives", ("torch.autograd.forward_ad:_current_level",))
SIDE_EFFECTS = PrivateApi(
    "torch", "compiling an op that communicates", ("torch.fx.node:has_side_effect",), instead="leave torch.compile off"
)

_is_subclass_like = DISPATCH.lookup("torch._C:_dispatch_isTensorSubclassLike")
is_profiling = DISPATCH.lookup("torch._C:_autograd._profiler_enabled")


@DISPATCH.guard
def autocast_dtype(x: Any) -> torch.dtype | None:
    """Return the dtype of autocast on this tensor's device, or None where that is off."""
    is_on = torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_on else None


@FORWARD_MODE.guard
def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


@DISPATCH.guard
def needs_dispatcher(tensors: Sequence[Tensor | None] = ()) -> bool:
    """Whether a compiler, tracer, mode or subclass must see the op, or a tensor is lazily negated."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for x in tensors:
        if x is not None and (_is_subclass_like(x) or x.is_neg()):
            return True
    return has_torch_function(tensors)


def mark_length_dynamic(x: Tensor) -> None:
    """What `torch._dynamo.maybe_mark_dynamic(x, 0)` does, without importing the compiler. A test compares the two."""
    x._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    x._has_dynamo_dim_marking = True  # type: ignore[attr-defined]


def keep_when_unused(op: Any, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Stop the compiler from dropping `op`. Returns the fake to register, which raises if that cannot be done."""
    if SIDE_EFFECTS.why_not() is None:
        torch.fx.node.has_side_effect(op)
    return SIDE_EFFECTS.guard(fake)


@DISPATCH.guard
def without_autograd(op: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


@DISPATCH.guard
def as_kernel(like: Tensor, body: Callable[..., _T], *arguments: Any) -> _T:
    """Autograd keeps no record of the views inside, and autocast on that device does not round the fp32 arithmetic."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if not torch._C._is_any_autocast_enabled():
            return body(*arguments)
        with torch.autocast(like.device.type, enabled=False):
            return body(*arguments)
