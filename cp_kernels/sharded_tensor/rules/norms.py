"""Norms whose statistics span the positions of an image."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from cp_kernels.runtime.adjoints import sum_ranks
from cp_kernels.sharded_tensor.dispatch import Op, name_of, require, rule
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper


@rule("group_norm")
def group_norm(
    op: Op,
    x: ShardedTensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """One sum over the ranks gives each group's mean and variance. No tensor as large as the rows is made in fp32."""
    require(type(x) is ShardedTensor and x.axis != 1 and x.ownership.shortest)
    require(not isinstance(weight, Wrapper) and not isinstance(bias, Wrapper))
    rows = x.local
    if x.axis == 0:
        return x.like(op(rows, num_groups, weight, bias, eps), 0)
    require(x.shape[1] % num_groups == 0)
    sums = _sums(rows).unflatten(2, (num_groups, -1)).sum(3)
    mean, mean_square = sum_ranks(sums, x.ownership.grid) / (prod(x.shape[1:]) // num_groups)  # (batch, groups)
    scale = ((mean_square - mean.square()).clamp(min=0) + eps).rsqrt()
    scale, mean = (each.repeat_interleave(x.shape[1] // num_groups, 1) for each in (scale, mean))
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    exact, shape = torch.promote_types(x.dtype, torch.float32), (*x.shape[:2], *[1] * (x.ndim - 2))
    scale, shift = scale.to(exact).view(shape), shift.to(exact).view(shape)
    dtype = op(rows.new_ones(1, 1, 2), 1).dtype if torch.is_autocast_enabled(x.device.type) else x.dtype
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return x.like(torch.addcmul(shift, rows, scale).to(dtype), x.axis)
    return x.like(torch.addcmul(shift, rows, scale, out=torch.empty_like(rows, dtype=dtype)), x.axis)


def _sums(rows: Tensor) -> Tensor:
    """Return (2, batch, channels) in fp64: the sums of the values and of their squares."""
    dims, count = list(range(2, rows.ndim)), prod(rows.shape[2:])
    if rows.dtype.itemsize < 4:  # fp32 has enough digits to spare for their difference
        total, norm = rows.sum(dims, dtype=torch.float32), torch.linalg.vector_norm(rows, dim=dims, dtype=torch.float32)
        return torch.stack([total.double(), norm.double().square()])
    variance, mean = (each.double() for each in torch.var_mean(rows, dims, correction=0))
    return torch.stack([mean, variance + mean.square()]) * count


@rule("batch_norm instance_norm")
def running_norm(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """With stored statistics, batch norm is pointwise. Otherwise these gather."""
    # Running statistics are written without a change of version, so `run_whole` would not notice.
    if any(isinstance(value, Wrapper) for value in (*args, *kwargs.values())):
        raise RuntimeError(f"{name_of(op)} cannot take a sharded tensor as its statistics or weights; pass whole ones")
    require(name_of(op) == "batch_norm" and kwargs.get("training") is False and x.axis != 1 and x.ownership.shortest)
    return x.like(op(x.local, *args, **kwargs), x.axis)
