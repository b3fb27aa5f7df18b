"""Ops that give the same elements another shape or order of dims."""

from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from cp_kernels.sharded_tensor.aliases import Buffer
from cp_kernels.sharded_tensor.dispatch import MAY_COPY, NoRule, Op, name_of, require, rule
from cp_kernels.sharded_tensor.ownership import Ownership, aligned, even, reshaped
from cp_kernels.sharded_tensor.tensor import ShardedTensor, cut, shard

Keywords = tuple[tuple[str, Any], ...]

_INTS = frozenset({int})


def _frozen(value: Any) -> Any:
    """Sizes and dims, as a cache's key."""
    if type(value) is int:
        return value
    if isinstance(value, (list, tuple)):
        return tuple(value) if _INTS.issuperset(map(type, value)) else tuple(map(_frozen, value))
    require(hasattr(value, "__index__"))  # a dtype, say
    return int(value)


def _keywords(kwargs: dict[str, Any]) -> Keywords:
    return tuple([(name, _frozen(value)) for name, value in kwargs.items()])


@lru_cache(1024)
def _reshaping(
    op: Op, shape: torch.Size, axis: int, source: Ownership, args: tuple[Any, ...], keywords: Keywords
) -> tuple[list[int], int, Ownership] | None:
    """The result's local shape, axis and ownership."""
    sizes = _new_shape(op, shape, args, dict(keywords))
    found = reshaped(source, prod(shape[axis + 1 :]), sizes) if prod(shape) else None
    if found is None:
        return None
    sizes[found[0]] = -1 if found[1].local_length else 0  # so a compiled graph needs no number for it
    return sizes, *found


@rule("view reshape flatten unflatten squeeze unsqueeze")
def reshape(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    if type(x) is not ShardedTensor:
        raise NoRule
    frozen = args if _INTS.issuperset(map(type, args)) else tuple(map(_frozen, args))
    found = _reshaping(op, x.shape, x.axis, x.ownership, frozen, _keywords(kwargs) if kwargs else ())
    if found is None:
        return op(_with_whole_groups(x, _new_shape(op, x.shape, args, kwargs)), *args, **kwargs)
    sizes, axis, ownership = found
    if ownership.length < x.ownership.length and torch.compiler.is_compiling() and not x.domain.has_images:
        # Even shares fill whole rows of an image only for some sizes, and the others would need another graph.
        require(x.ownership is not even(x.domain.grid, x.ownership.length))
    # With fewer than two rows a rank could view what the others must copy, and the ranks would then refuse unalike.
    if op not in MAY_COPY and (x.ownership.shortest > 1 or name_of(op) != "view"):
        try:
            return shard(x.local.view(sizes), axis, ownership, x.domain, x._buffer or x.buffer)
        except RuntimeError:  # the whole tensor has other strides
            pass
    return shard(x.local.reshape(sizes), axis, ownership, x.domain, Buffer(x._buffer or x.buffer))


def _new_shape(op: Op, shape: torch.Size, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    return list(op(torch.empty(shape, device="meta"), *args, **kwargs).shape)


def _with_whole_groups(x: ShardedTensor, shape: list[int]) -> ShardedTensor:
    """Return `x` with a few rows moved, so that no patch of `shape` lies on two ranks."""
    require(x.domain.has_images and x.ownership.bands and prod(shape))
    target = aligned(x.ownership, prod(x.shape[x.axis + 1 :]), shape)
    if target is None or target.matches(x.ownership):
        raise NoRule
    return x.like(cut(x, x.axis, target, "reshape"), x.axis, target, Buffer(x.buffer))


@rule("view_as reshape_as expand_as")
def as_other(op: Op, x: Tensor, other: Tensor) -> Tensor:
    return getattr(x, name_of(op).removesuffix("_as"))(other.shape)


@lru_cache(1024)
def _moved_axis(op: Op, ndim: int, axis: int, args: tuple[Any, ...], keywords: Keywords) -> int:
    marked = torch.empty([2 if dim == axis else 1 for dim in range(ndim)], device="meta")
    return op(marked, *args, **dict(keywords)).shape.index(2)


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT")
def permute(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    frozen = args if _INTS.issuperset(map(type, args)) else tuple(map(_frozen, args))
    axis = _moved_axis(op, x.ndim, x.axis, frozen, _keywords(kwargs) if kwargs else ())
    return shard(op(x.local, *args, **kwargs), axis, x.ownership, x.domain, x._buffer or x.buffer)


def _sizes(x: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    require(type(x) is ShardedTensor and args and not kwargs)
    sizes = list(_frozen(args[0] if isinstance(args[0], (list, tuple)) else args))
    require(len(sizes) >= x.ndim)
    return sizes


@rule("expand broadcast_to")
def expand(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    sizes, back = _sizes(x, args, kwargs), x.axis - x.ndim
    require(sizes[back] in (-1, x.ownership.length))
    sizes[back] = -1
    return x.like(x.local.expand(sizes), back, buffer=x.buffer)


@rule("repeat")
def repeat(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    sizes, back = _sizes(x, args, kwargs), x.axis - x.ndim
    require(sizes[back] == 1)
    return x.like(x.local.repeat(sizes), back)


@rule("view_as_real")
def view_as_real(op: Op, x: ShardedTensor) -> Tensor:
    return x.like(op(x.local), x.axis, buffer=x.buffer)


@rule("view_as_complex")
def view_as_complex(op: Op, x: ShardedTensor) -> Tensor:
    require(x.axis < x.ndim - 1)
    return x.like(op(x.local), x.axis, buffer=x.buffer)
