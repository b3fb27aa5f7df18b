"""Matrix products. One that sums over the tokens, as linear attention does, adds up the ranks' partial results."""

from typing import Any

from torch import Tensor

from cp_kernels.sharded_tensor.dispatch import NoRule, Op, name_of, require, rule
from cp_kernels.sharded_tensor.rules.along_dims import sum_parts
from cp_kernels.sharded_tensor.rules.pointwise import broadcast_rows, longest_shard
from cp_kernels.sharded_tensor.tensor import ShardedTensor, cut, whole


@rule("matmul __matmul__ bmm mm")
def matmul(op: Op, *operands: Tensor, **kwargs: Any) -> Tensor:
    require(len(operands) == 2 and not kwargs and all(operand.ndim > 1 for operand in operands))
    (a, b), name = operands, name_of(op)
    x = a if type(a) is ShardedTensor else longest_shard(b)
    back, ownership = x.axis - x.ndim, x.ownership
    if back < -2:
        require(ownership.length > 1)
        return x.like(op(broadcast_rows(a, back, ownership, op), broadcast_rows(b, back, ownership, op)), back)
    if back == (-1 if x is a else -2):
        require(a.shape[-1] == b.shape[-2] and x.dtype.is_floating_point)
        return sum_parts(op(cut(a, -1, ownership, name), cut(b, -2, ownership, name)), x)
    return x.like(op(x.local, whole(b, name)) if x is a else op(a, x.local), back)


@rule("outer")
def outer(op: Op, *operands: Tensor, **kwargs: Any) -> Tensor:
    """Positions times frequencies, for rotary tables."""
    require(len(operands) == 2 and all(operand.ndim == 1 for operand in operands))
    return operands[0][:, None] * operands[1]


@rule("addmm")
def addmm(op: Op, *operands: Tensor, **kwargs: Any) -> Tensor:
    """GPT-2's linear layers."""
    require(len(operands) == 3)
    bias, x, weight = operands
    if type(x) is not ShardedTensor or x.axis != 0:
        raise NoRule
    return x.like(op(broadcast_rows(bias, -2, x.ownership, op), x.local, whole(weight, "addmm"), **kwargs), 0)


@rule("baddbmm")
def baddbmm(op: Op, *operands: Tensor, **kwargs: Any) -> Tensor:
    """Attention scores, in processors that do not use SDPA."""
    require(len(operands) == 3)
    bias, x, keys = operands
    if type(x) is not ShardedTensor or x.axis != 1 or x.ownership.length == 1:
        raise NoRule
    rows = op(broadcast_rows(bias, -2, x.ownership, op), x.local, whole(keys, "baddbmm"), **kwargs)
    return x.like(rows, 1)


@rule("einsum")
def einsum(op: Op, equation: Any, *operands: Any) -> Tensor:
    require(isinstance(equation, str) and "->" in equation and "." not in equation)
    sources, result = equation.replace(" ", "").split("->")
    terms, x = sources.split(","), longest_shard(*operands)
    require([len(term) for term in terms] == [operand.ndim for operand in operands])
    label = next(term[x.axis] for term, operand in zip(terms, operands, strict=True) if operand is x)
    require(x.ownership.length > 1 and x.dtype.is_floating_point and all(term.count(label) <= 1 for term in terms))
    rows = [
        broadcast_rows(y, term.index(label) - len(term), x.ownership, op) if label in term else whole(y, "einsum")
        for term, y in zip(terms, operands, strict=True)
    ]
    require(len(rows) > 1)  # of one operand it may return a view
    part = op(equation, *rows)
    return x.like(part, result.index(label)) if label in result else sum_parts(part, x)
