"""Checks of the public calls' arguments. Each error names the argument, what it got and what it needs."""

import math
import operator
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from cp_kernels import ops
from cp_kernels.blocks import registry
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.runtime.library import refuse_tangent

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def read_block(name: str | None) -> str:
    return _read_name("block", name, "CP_KERNELS_BLOCK", registry.NAMES)


def read_ops(name: str | None) -> str:
    return _read_name("ops", name, "CP_KERNELS_OPS", ops.NAMES)


def always_check_agreement() -> bool:
    value = os.environ.get("CP_KERNELS_CHECK") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"CP_KERNELS_CHECK is {value!r}; it must be 0 or 1")
    return value == "1"


def _read_name(argument: str, name: str | None, variable: str, names: Sequence[str]) -> str:
    if name is None:
        argument, name = variable, os.environ.get(variable) or "auto"
    if name != "auto" and name not in names:
        raise ValueError(f"{argument} is {name!r}; it must be one of auto, {', '.join(names)}")
    return name


def read_window(window: tuple[int | None, int | None] | None, causal: bool) -> tuple[int, int]:
    """(left, right), with `UNBOUNDED` for None."""
    if window is None:
        return UNBOUNDED, 0 if causal else UNBOUNDED
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(side is None or (isinstance(side, int) and side >= 0) for side in window):
        raise ValueError(f"window is {window!r}; it must be (left, right), each an int from 0 up, or None for no bound")
    left, right = (UNBOUNDED if side is None else min(side, UNBOUNDED) for side in window)
    return left, 0 if causal else right


def read_documents(cu_seqlens: Sequence[int] | Tensor | None) -> Tensor | None:
    """The boundaries as a CPU tensor of our own, so that the caller may reuse theirs before backward."""
    if cu_seqlens is None:
        return None
    needed = "it must be a list or a 1-D tensor of integers"
    if isinstance(cu_seqlens, Tensor):
        if cu_seqlens.ndim != 1 or cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"cu_seqlens is {describe(cu_seqlens)}; {needed}")
        return cu_seqlens.to("cpu", torch.int64, copy=True)
    try:
        return torch.tensor([operator.index(boundary) for boundary in cu_seqlens], dtype=torch.int64, device="cpu")
    except TypeError:
        raise ValueError(f"cu_seqlens is {cu_seqlens!r}; {needed}") from None


def read_positive(name: str, number: float | None) -> float | None:
    if number is not None and not (isinstance(number, (int, float)) and 0 < number < math.inf):
        raise ValueError(f"{name} is {number!r}; it must be a positive, finite Python number, or None")
    return None if number is None else float(number)


def read_query_key_value(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast they are cast, as `scaled_dot_product_attention` casts them."""
    check_tensor("query", query, query)
    check_tensor("key", key, query)
    check_tensor("value", value, query)
    if torch._C._is_any_autocast_enabled() and not query.is_meta and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (x.to(dtype) if x.dtype in DTYPES else x for x in (query, key, value))
    batch, _, heads, head_dim = _read_shape("query", query, query.dtype)
    key_batch, keys, kv_heads, key_dim = _read_shape("key", key, query.dtype)
    value_batch, values, value_heads, _ = _read_shape("value", value, query.dtype)
    if key_batch != batch or key_dim != head_dim:
        raise ValueError(f"key is {describe(key)}; it must have query's batch, {batch}, and head_dim, {head_dim}")
    if heads % kv_heads:
        raise ValueError(
            f"key has {kv_heads} heads; that must divide query's {heads}, "
            "in the layout (batch, tokens, heads, head_dim)"
        )
    if value_batch != batch or values != keys or value_heads != kv_heads:
        raise ValueError(f"value is {describe(value)}; it must start with key's sizes, {(batch, keys, kv_heads)}")
    return query, key, value


def _read_shape(name: str, tensor: Tensor, query_dtype: torch.dtype) -> torch.Size:
    shape, dtype = tensor.shape, tensor.dtype
    if len(shape) != 4 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{name} is {describe(tensor)}; it must be (batch, tokens, heads >= 1, head_dim >= 1)")
    if dtype not in DTYPES:
        raise TypeError(f"{name} is {dtype}; it must be float32, float16 or bfloat16")
    if dtype != query_dtype:
        raise TypeError(f"{name} is {dtype}; it must have query's dtype, {query_dtype}")
    return shape


def read_key_mask(mask: Tensor | None, query: Tensor, keys: int) -> Tensor | None:
    """(batch, 1 or heads, keys)."""
    if mask is None:
        return None
    batch, _, heads, _ = query.shape
    _check_constant("key_mask", mask, query)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"key_mask is {mask.dtype}; it must be bool (True attends) or a floating, additive mask")
    per_head = mask.unsqueeze(1) if mask.ndim == 2 else mask
    if not _broadcasts(per_head, batch, heads, keys):
        raise ValueError(
            f"key_mask is {describe(mask)}; it must be (batch, local keys) = {(batch, keys)} "
            f"or (batch, heads, local keys) = {(batch, heads, keys)}"
        )
    return per_head.detach().expand(batch, -1, -1)


def read_bias(bias: Tensor | None, query: Tensor) -> Tensor | None:
    """Its last size is checked once the number of keys is known."""
    if bias is None:
        return None
    batch, queries, heads, _ = query.shape
    _check_constant("bias", bias, query)
    if bias.dtype not in DTYPES:
        raise TypeError(f"bias is {bias.dtype}; it must be additive, in float32, float16 or bfloat16")
    if bias.ndim != 4 or not _broadcasts(bias, batch, heads, queries, bias.shape[3]):
        raise ValueError(
            f"bias is {describe(bias)}; it must be (batch or 1, heads or 1, local queries, all keys) "
            f"= ({batch}, {heads}, {queries}, all keys)"
        )
    return bias.detach()


def read_sinks(sinks: Tensor | None, query: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    check_tensor("sinks", sinks, query)
    if sinks.shape != (query.shape[2],) or not sinks.is_floating_point():
        raise ValueError(f"sinks is {describe(sinks)}; it must be floating, of shape (heads,) = ({query.shape[2]},)")
    return sinks.float()


def check_tensor(name: str, tensor: Tensor, beside: Tensor) -> None:
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if hasattr(tensor, "device_mesh"):
            raise TypeError(f"{name} is a DTensor; pass this rank's part, {name}.to_local()")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {beside.device}, with the other tensors")
    refuse_tangent(name, tensor)


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _check_constant(name: str, tensor: Tensor, query: Tensor) -> None:
    check_tensor(name, tensor, query)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which is not computed; pass {name}.detach()")


def _broadcasts(tensor: Tensor, batch: int, heads: int, *rest: int) -> bool:
    shape = tensor.shape
    return (
        len(shape) == 2 + len(rest)
        and shape[2:] == rest
        and all(a == b or a == 1 for a, b in zip(shape[:2], (batch, heads), strict=True))
    )
