"""Ops that pick positions. A picked token stays on its rank, so nothing is sent."""

from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cp_kernels.sharded_tensor.aliases import note_write
from cp_kernels.sharded_tensor.compat import is_fake, is_plain
from cp_kernels.sharded_tensor.dispatch import NoRule, Op, require, rule, run_whole
from cp_kernels.sharded_tensor.ownership import from_owners, from_spans, sliced
from cp_kernels.sharded_tensor.rules.along_dims import read_dims
from cp_kernels.sharded_tensor.rules.pointwise import broadcast_rows
from cp_kernels.sharded_tensor.tensor import ShardedTensor, cut, shard

_ALL: Any = slice(None)
_BASIC = frozenset({int, slice, type(None)})


def _read_key(x: ShardedTensor, key: Any) -> list[Any]:
    """An int, a slice or a whole vector for each dim, and a None for each new one."""
    if type(x) is not ShardedTensor:
        raise NoRule
    parts: list[Any] = []
    ellipsis, dims = None, 0
    for part in key if type(key) is tuple else (key,):
        if part is ... and ellipsis is None:
            ellipsis = len(parts)
            continue
        if part is not None:
            dims += 1
            if type(part) is not slice and type(part) is not int:
                part = _read_index(part)
        parts.append(part)
    if dims > x.ndim:
        raise NoRule
    at = len(parts) if ellipsis is None else ellipsis
    parts[at:at] = [_ALL] * (x.ndim - dims)
    return parts


def _read_index(part: Any) -> Any:
    if is_plain(part):
        require(part.dtype in (torch.int64, torch.int32) or (part.dtype == torch.bool and part.ndim))
        require(part.ndim <= 1)
        require(part.ndim or not is_fake(part))
        return part if part.ndim else int(part)
    require(isinstance(part, Integral) and not isinstance(part, bool))
    return int(part)


def _place_of_tokens(x: ShardedTensor, parts: list[Any]) -> int:
    if type(None) not in map(type, parts):
        return x.axis
    return [place for place, part in enumerate(parts) if part is not None][x.axis]


def _dim_at(parts: list[Any], place: int) -> int:
    """The result's dim that comes of `parts[place]`."""
    return place - list(map(type, parts[:place])).count(int)


def _view(x: ShardedTensor, parts: list[Any]) -> ShardedTensor:
    place, ownership = _place_of_tokens(x, parts), x.ownership
    if type(parts[place]) is not slice or not _BASIC.issuperset(map(type, parts)):
        raise NoRule
    if parts[place] != _ALL:
        start, stop, step = parts[place].indices(ownership.length)
        require(step == 1)
        ownership, parts[place] = sliced(ownership, start, max(start, stop))
    return shard(x.local[tuple(parts)], _dim_at(parts, place), ownership, x.domain, x._buffer or x.buffer)


def _narrow(x: ShardedTensor, start: int, stop: int) -> ShardedTensor:
    return _view(x, _read_key(x, (*[_ALL] * x.axis, slice(start, stop))))


def _take(x: ShardedTensor, dim: int, index: Tensor) -> Tensor:
    if dim != x.axis:
        return x.like(x.local[(*[_ALL] * dim, index)], x.axis)
    require(not is_fake(index))  # the result's layout depends on its values
    positions = np.arange(x.ownership.length)[index.cpu().numpy()]
    owners, grid = x.ownership.owners(), x.domain.grid
    rows = (np.cumsum(owners == grid.rank) - 1)[positions[owners[positions] == grid.rank]]
    local = x.local.index_select(dim, torch.from_numpy(rows).to(x.device))
    return x.like(local, dim, from_owners(grid, owners[positions]))


@rule("__getitem__")
def getitem(op: Op, x: ShardedTensor, key: Any) -> Tensor:
    parts = _read_key(x, key)
    place = _place_of_tokens(x, parts)
    vectors = [at for at, part in enumerate(parts) if type(part) not in _BASIC]
    if not vectors and type(parts[place]) is int:  # one token, and only that one is gathered
        position = range(x.ownership.length)[parts[place]]
        parts[place] = slice(position, position + 1)
        token = _view(x, parts)
        return run_whole(torch.select, (token, token.axis, 0), {})
    if not vectors:
        return _view(x, parts)
    require(len(vectors) == 1)
    index, parts[vectors[0]] = parts[vectors[0]], _ALL
    return _take(_view(x, parts), _dim_at(parts, vectors[0]), index)


@rule("__setitem__")
def setitem(op: Op, x: ShardedTensor, key: Any, value: Any) -> None:
    target = _view(x, _read_key(x, key))
    target.local[...] = broadcast_rows(value, target.axis - target.ndim, target.ownership, op)
    note_write(x.buffer)


@rule("narrow")
def narrow(op: Op, x: ShardedTensor, dim: int, start: int, length: int) -> Tensor:
    (dim,) = read_dims(x, dim)
    require(type(x) is ShardedTensor and 0 <= start <= start + length <= x.shape[dim])
    return x[(*[_ALL] * dim, slice(start, start + length))]


@rule("index_select")
def index_select(op: Op, x: ShardedTensor, dim: int, index: Tensor) -> Tensor:
    require(type(x) is ShardedTensor and is_plain(index) and index.ndim == 1)
    return _take(x, read_dims(x, dim)[0], index)


@rule("gather")
def gather(op: Op, x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Tensor:
    like = x if type(x) is ShardedTensor else index
    assert isinstance(like, ShardedTensor)
    require(x.ndim == index.ndim and [like.axis] != read_dims(x, dim) and x.shape[like.axis] == index.shape[like.axis])
    rows, picks = (cut(operand, like.axis, like.ownership, "gather") for operand in (x, index))
    return like.like(op(rows, dim, picks, **kwargs), like.axis)


@rule("repeat_interleave")
def repeat_interleave(op: Op, x: ShardedTensor, repeats: Any = None, dim: Any = None, **_: Any) -> Tensor:
    require(type(x) is ShardedTensor and type(repeats) is int)
    (dim,), ownership = read_dims(x, dim), x.ownership
    if dim == x.axis:
        ownership = from_spans(ownership.grid, ((rank, size * repeats) for rank, size in ownership.spans))
    return x.like(x.local.repeat_interleave(repeats, dim), x.axis, ownership)


@rule("chunk split split_with_sizes tensor_split")
def split(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    require(type(x) is ShardedTensor and not any(isinstance(value, Tensor) for value in args))
    (dim,) = read_dims(x, args[1] if len(args) > 1 else kwargs.get("dim", 0))
    if dim != x.axis:
        return tuple([x.like(part, x.axis, buffer=x.buffer) for part in op(x.local, *args, **kwargs)])
    sizes = [part.shape[dim] for part in op(torch.empty(x.shape, device="meta"), *args, **kwargs)]
    require(sum(sizes) == x.ownership.length)  # those of tensor_split may overlap
    return tuple([_narrow(x, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))])


@rule("unbind")
def unbind(op: Op, x: ShardedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    (dim,) = read_dims(x, dim)
    require(dim != x.axis)
    return tuple([x.like(part, x.axis - (dim < x.axis), buffer=x.buffer) for part in x.local.unbind(dim)])
