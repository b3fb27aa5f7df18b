"""The private API of torch that several layers use."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cp_kernels.private_api import PrivateApi, names_in

_Function = TypeVar("_Function", bound=Callable[..., Any])

PYTREE = PrivateApi(
    "torch",
    "a parallel model's inputs and outputs",
    names_in("torch.utils._pytree", "tree_flatten", "tree_unflatten", "tree_leaves", "tree_map_only"),
    instead="call cp_kernels.attention",
)
tree_flatten, tree_unflatten, tree_leaves, tree_map_only = map(PYTREE.lookup, PYTREE.names)
VERSION = PrivateApi("torch", "noticing that a tensor was written to", ("torch:Tensor._version",))


@VERSION.guard
def version(x: Tensor) -> int:
    """It grows with every write to `x` or to a view of it."""
    return x._version


def uncompiled(function: _Function) -> _Function:
    """Wrap a callee that compiled code must leave its graph for. Eager code then imports no compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def assume_constant_result(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler. A test compares the two."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
