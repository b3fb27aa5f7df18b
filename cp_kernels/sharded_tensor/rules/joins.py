"""Ops that join tensors. Along the tokens, a rank holds its share of the first part, then of the next."""

from collections.abc import Sequence

from torch import Tensor

from cp_kernels.sharded_tensor.dispatch import Op, name_of, require, rule
from cp_kernels.sharded_tensor.ownership import even, joined
from cp_kernels.sharded_tensor.rules.along_dims import read_dims
from cp_kernels.sharded_tensor.rules.pointwise import longest_shard
from cp_kernels.sharded_tensor.tensor import ShardedTensor, cut


def _rows(op: Op, tensors: Sequence[Tensor], x: ShardedTensor) -> list[Tensor]:
    require(all(part.ndim == x.ndim and part.shape[x.axis] == x.ownership.length for part in tensors))
    return [cut(part, x.axis, x.ownership, name_of(op)) for part in tensors]


@rule("cat concat concatenate")
def cat(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    x = longest_shard(*tensors)
    tensors = [part for part in tensors if part is x or part.shape != (0,)]  # an empty cache, of any ndim to `cat`
    if read_dims(x, dim) != [x.axis]:
        return x.like(op(_rows(op, tensors, x), dim), x.axis)
    require(all(part.ndim == x.ndim for part in tensors))
    ownerships = [
        part.ownership if type(part) is ShardedTensor and part.axis == x.axis else even(x.domain.grid, part.shape[dim])
        for part in tensors
    ]
    rows = [cut(part, dim, ownership, name_of(op)) for part, ownership in zip(tensors, ownerships, strict=True)]
    return x.like(op(rows, dim), dim, joined(*ownerships))


@rule("stack")
def stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    x = longest_shard(*tensors)
    return x.like(op(_rows(op, tensors, x), dim), x.axis + (dim % (x.ndim + 1) <= x.axis))
