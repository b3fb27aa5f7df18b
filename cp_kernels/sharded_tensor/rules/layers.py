"""Layers that work on some dims with whole weights, and treat the others as a batch."""

from typing import Any

from torch import Tensor

from cp_kernels.sharded_tensor.dispatch import NoRule, Op, name_of, require, rule
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper


def _on_rows(op: Op, x: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any], mixed: int) -> Tensor:
    """The layer mixes the last `mixed` dims."""
    if (
        type(x) is not ShardedTensor
        or x.axis >= x.ndim - mixed
        or ShardedTensor in map(type, (*args, *kwargs.values()))
    ):
        raise NoRule
    return x.like(op(x.local, *args, **kwargs), x.axis)


@rule("linear")
def linear(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    return _on_rows(op, x, args, kwargs, 1)


@rule("layer_norm rms_norm")
def norm(op: Op, x: ShardedTensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    mixed = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    return _on_rows(op, x, (normalized_shape, *args), kwargs, mixed)


@rule("conv1d conv2d conv3d")
def convolution(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """For tokens that were folded into the batch."""
    require(type(x) is ShardedTensor and x.ownership.shortest)
    return _on_rows(op, x, args, kwargs, int(name_of(op)[4]) + 1)


@rule("pad")
def pad(op: Op, x: ShardedTensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    require(mode == "constant" and not any(pad[2 * (x.ndim - 1 - x.axis) :][:2]))
    return x.like(op(x.local, pad, mode, value), x.axis)


@rule("batch_norm instance_norm")
def running_norm(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Their running statistics are written without a change of version, so `run_whole` would not notice."""
    if any(isinstance(value, Wrapper) for value in (*args, *kwargs.values())):
        raise RuntimeError(f"{name_of(op)} cannot take a sharded tensor as its statistics or weights; pass whole ones")
    raise NoRule
