"""Layers that work on some dims with whole weights, and treat the others as a batch."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.dispatch import NoRule, Op, require, rule
from cp_kernels.sharded_tensor.rules.along_dims import sum_parts
from cp_kernels.sharded_tensor.rules.quantized import quantized_linear, treats_tokens_alike
from cp_kernels.sharded_tensor.tensor import ShardedTensor, cut, shard

_without_dispatch = cache(compat.without_dispatch)


def _on_rows(op: Op, x: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any], mixed: int) -> Tensor:
    """The layer mixes the last `mixed` dims."""
    if (
        type(x) is not ShardedTensor
        or x.axis >= x.ndim - mixed
        or ShardedTensor in map(type, (*args, *kwargs.values()))
    ):
        raise NoRule
    local = x._local if x._buffer is None and x.domain.is_open else x.local
    return shard(op(local, *args, **kwargs), x.axis, x.ownership, x.domain)


@rule("linear")
def linear(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    weight = args[0] if args else kwargs.get("weight")
    if type(weight) is not nn.Parameter and not treats_tokens_alike(weight):
        return quantized_linear(op, x, *args, **kwargs)
    return _on_rows(op, x, args, kwargs, 1)


@rule("embedding")
def embedding(op: Op, x: ShardedTensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`max_norm` writes the rows that are looked up, and `scale_grad_by_freq` counts them."""
    require(not args and kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq"))
    return _on_rows(op, x, (weight,), kwargs, 0)


@rule("layer_norm rms_norm")
def norm(op: Op, x: ShardedTensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    mixed = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    return _on_rows(op, x, (normalized_shape, *args), kwargs, mixed)


@rule("cross_entropy")
def cross_entropy(op: Op, x: ShardedTensor, target: Tensor, **options: Any) -> Tensor:
    """For class indices, with no weights. The logits are (tokens, classes) or (batch, classes, tokens)."""
    require(type(x) is ShardedTensor and x.ndim > 1 and x.axis != 1 and not target.is_floating_point())
    require(all(options.get(name) is None for name in ("weight", "size_average", "reduce")))
    axis, reduction, rows = x.axis - (x.axis > 1), options.get("reduction", "mean"), x.local
    labels = cut(target, axis, x.ownership, "cross_entropy")
    losses = op(rows, labels, **options | {"reduction": "none"})
    if reduction == "none":
        return x.like(losses, axis)
    total = sum_parts(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)), x)
    if reduction == "mean":  # with no label the loss is 0 / 0, and its gradients are zero
        count = sum_parts((labels != options.get("ignore_index", -100)).sum(), x)
        total = total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0)
    return total.to(losses.dtype)


@rule("multi_head_attention_forward")
def multi_head_attention(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Its body is made of ops that have rules."""
    return _without_dispatch(op)(*args, **kwargs)
