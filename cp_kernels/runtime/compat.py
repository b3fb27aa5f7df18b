"""The runtime's use of torch's private API, which may differ between versions. Run on torch 2.9 and 2.13."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

_T = TypeVar("_T")

_is_subclass_like = torch._C._dispatch_isTensorSubclassLike
is_profiling = torch._C._autograd._profiler_enabled


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def needs_dispatcher(tensors: Sequence[Tensor | None] = ()) -> bool:
    """Whether a compiler, tracer, mode or subclass must see the op, or a tensor is lazily negated."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for x in tensors:
        if x is not None and (_is_subclass_like(x) or x.is_neg()):
            return True
    return has_torch_function(tensors)


def mark_length_dynamic(x: Tensor) -> None:
    """What `torch._dynamo.maybe_mark_dynamic(x, 0)` does, without importing the compiler."""
    x._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]


def without_autograd(op: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def as_kernel(like: Tensor, body: Callable[..., _T], *arguments: Any) -> _T:
    """Autograd keeps no record of the views inside, and autocast on that device does not round the fp32 arithmetic."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if not torch._C._is_any_autocast_enabled():
            return body(*arguments)
        with torch.autocast(like.device.type, enabled=False):
            return body(*arguments)
