"""Ops that mix the elements along the dims that they are given. Along the tokens, only sums stay on the shards."""

from itertools import repeat
from math import prod
from typing import Any

import torch
from torch import Tensor

from cp_kernels.runtime.adjoints import sum_ranks
from cp_kernels.sharded_tensor.dispatch import NoRule, Op, name_of, require, rule
from cp_kernels.sharded_tensor.tensor import ShardedTensor

_DIM_FIRST = "prod amax amin max min argmax argmin any all var std var_mean logsumexp softmax log_softmax cumsum glu"
_DIM_SECOND = "norm vector_norm normalize topk roll"


def read_dims(x: Tensor, given: Any) -> list[int]:
    if type(given) is int and -x.ndim <= given < x.ndim:
        return [given % x.ndim]
    dims = given if isinstance(given, (list, tuple)) else [given]
    require(dims and all(type(dim) is int and -x.ndim <= dim < x.ndim for dim in dims))
    return [dim % x.ndim for dim in dims]


def sum_parts(part: Tensor, x: ShardedTensor) -> Tensor:
    """Return the sum over the ranks of their `part`, which each made from its rows of `x`."""
    return x.domain.note_whole(sum_ranks(part, x.domain.grid))


def _along_others(op: Op, x: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any], place: int) -> Any:
    if type(x) is not ShardedTensor:
        raise NoRule
    dims = read_dims(x, args[place] if len(args) > place else kwargs.get("dim", kwargs.get("dims")))
    if x.axis in dims or any(map(isinstance, (*args, *kwargs.values()), repeat(Tensor))):
        raise NoRule
    result = op(x.local, *args, **kwargs)

    def wrap(y: Tensor) -> Tensor:
        return x.like(y, x.axis if y.ndim == x.ndim else x.axis - sum(dim < x.axis for dim in dims))

    return wrap(result) if isinstance(result, Tensor) else type(result)([wrap(y) for y in result])


@rule(_DIM_FIRST)
def dim_first(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    return _along_others(op, x, args, kwargs, 0)


@rule(_DIM_SECOND)
def dim_second(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    return _along_others(op, x, args, kwargs, 1)


@rule("flip")
def flip(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    return _along_others(op, x, (args,) if len(args) > 1 else args, kwargs, 0)


@rule("sum mean")
def total(op: Op, x: ShardedTensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    dims = list(range(x.ndim)) if dim is None else read_dims(x, dim)
    if x.axis not in dims:
        return _along_others(op, x, (dims, keepdim), kwargs, 0)
    require(x.dtype.is_floating_point and not kwargs)
    dtype = op(x.local.new_ones(1)).dtype  # autocast may raise it
    part = x.local.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    result = sum_parts(part, x)
    return (result / prod(x.shape[dim] for dim in dims) if name_of(op) == "mean" else result).to(dtype)
