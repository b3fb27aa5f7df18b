"""Sending an op to its rule, or running it on whole tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from cp_kernels.compat import tree_flatten, tree_leaves, tree_map_only, tree_unflatten, version
from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.aliases import Buffer, note_write
from cp_kernels.sharded_tensor.tensor import (
    CUSTOM_FUNCTION,
    GatheredView,
    NoRule,
    ShardedTensor,
    Wrapper,
    gathered_view,
    whole,
)

Op = Callable[..., Any]
Rule = Callable[..., Any]  # takes the op, then the op's arguments

_RULES: dict[Op, Rule] = {}
_QUERIES: dict[Op, Rule] = {}  # these need no shard's rows, and serve gathered views too
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def require(condition: object) -> None:
    if not condition:
        raise NoRule


def ops_named(names: str) -> list[Op]:
    """torch's functions, methods and property getters of these names. A user's function of that name is not one."""
    found = [getattr(place, name, None) for name in names.split() for place in (torch, Tensor, F, torch.linalg)]
    found = [op if callable(op) else getattr(op, "__get__", None) for op in found]
    return [op for op in found if op is not None]


def rule(names: str, *, query: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        (_QUERIES if query else _RULES).update(dict.fromkeys(ops_named(names), function))
        return function

    return register


def is_query(op: Op, function: Rule) -> bool:
    """Whether that function answers `op`."""
    return _QUERIES.get(op) is function


def name_of(op: Op) -> str:
    name = getattr(op, "__name__", str(op))
    return op.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


# Strides decide whether these return a view, and a gathered tensor's are not the unsharded one's.
MAY_COPY = frozenset(ops_named("reshape reshape_as flatten ravel contiguous"))
_BY_KEYWORD = frozenset(ops_named("scaled_dot_product_attention"))
# These leave a tensor's version as it is, and so do the collectives.
_UNCOUNTED_WRITES = frozenset(ops_named("apply_ map_ map2_"))


@compat.never_traced  # between the graphs of compiled code, Dynamo would trace the rules
def _torch_function(cls: type, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if op in _QUERIES:
        return _QUERIES[op](op, *args, **kwargs)
    if not compat.has_forward_derivatives() and not torch.is_inference_mode_enabled():  # in a custom function
        _refuse_lost_gradient(args, kwargs)
    found = _RULES.get(op)
    is_usual = (args and kwargs.get("out") is None) or op in _BY_KEYWORD  # rules take their first operand by position
    if found is not None and is_usual and GatheredView not in types:
        if "axis" in kwargs or "keepdims" in kwargs:
            kwargs = {_NUMPY_NAMES.get(key, key): x for key, x in kwargs.items()}
        try:
            return found(op, *args, **kwargs)
        except NoRule:
            pass
    return run_whole(op, args, kwargs, GatheredView if GatheredView in types else ShardedTensor)


def _refuse_lost_gradient(*arguments: Any) -> None:
    if any(isinstance(x, Wrapper) and x.domain.training for x in tree_leaves(arguments)):
        raise RuntimeError(CUSTOM_FUNCTION)


def run_whole(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], kind: type[Wrapper] = ShardedTensor) -> Any:
    """Run any op with plain tensors for the operands of one kind. What it writes to or returns a view of is seen."""
    name = name_of(op)
    if getattr(op, "__name__", "") == "__set__":
        raise RuntimeError(f"{name} of a sharded tensor cannot be set; make a new tensor instead")
    leaves, structure = tree_flatten((args, kwargs))
    if kept := {id(x) for x in leaves if isinstance(x, Wrapper) and not x.domain.is_open}:
        args, kwargs = tree_unflatten([whole(x) if id(x) in kept else x for x in leaves], structure)
        return op(*args, **kwargs)
    wrappers = {id(x): x for x in leaves if isinstance(x, kind)}
    if not wrappers:
        raise RuntimeError(f"{name} got a sharded tensor inside an object; pass it directly, or in a list or tuple")
    if op in _UNCOUNTED_WRITES or getattr(op, "__module__", None) == dist.all_reduce.__module__:
        raise RuntimeError(
            f"{name} would work on a gathered copy of a sharded tensor, and what it writes would be lost; use an op "
            "that returns a new tensor, or call the model inside cp_kernels.unsharded"
        )
    plain = {key: _with_version(whole(x, name)) for key, x in wrappers.items()}
    versions = {key: version(x) for key, x in plain.items()}
    strides = {key: x.stride() for key, x in plain.items()}
    args, kwargs = tree_unflatten([plain.get(id(x), x) for x in leaves], structure)
    result = op(*args, **kwargs)

    written = [key for key, x in plain.items() if version(x) != versions[key]]
    for key in written:
        if plain[key].shape != wrappers[key].shape or plain[key].stride() != strides[key]:
            raise RuntimeError(f"{name} changes a sharded tensor's shape in place; use the op that returns a new one")
        _write_back(wrappers[key], plain[key])

    def track(y: Tensor) -> Tensor:
        for key, x in plain.items():
            if y is x and (key in written or op not in MAY_COPY):
                return wrappers[key]
            if compat.is_plain(y) and y.layout is torch.strided and compat.shares_memory(y, x):
                return _view_of(wrappers[key], x, y, is_sure=op not in MAY_COPY)
        return y

    return tree_map_only(Tensor, track, result)


def _with_version(x: Tensor) -> Tensor:
    if not x.is_inference():
        return x
    with torch.inference_mode(False):  # its tensors count no writes
        alias = torch.empty(0, dtype=x.dtype, device=x.device)  # not a copy, since `x` may be a view that is written to
        return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _write_back(x: Wrapper, values: Tensor) -> None:
    source = (x, values) if isinstance(x, ShardedTensor) else x.source  # type: ignore[attr-defined]
    if source is None:
        note_write(x.buffer)
        return
    base, gathered = source
    base.local.copy_(base.ownership.cut(gathered, base.axis))
    note_write(x.buffer, base.buffer)


def _view_of(x: Wrapper, plain: Tensor, view: Tensor, is_sure: bool) -> Tensor:
    if not is_sure:
        return gathered_view(view, x.domain, Buffer(x.buffer), None)
    if isinstance(x, ShardedTensor):
        return gathered_view(view, x.domain, Buffer(x.buffer), (x, plain))
    return gathered_view(view, x.domain, x.buffer, x.source)  # type: ignore[attr-defined]


Wrapper.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
