"""Checks of the public calls' tensors. Each error names the argument, what it got and what it needs."""

import torch
from torch import Tensor

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.runner import Inputs
from cp_kernels.peers import agreement
from cp_kernels.runtime import compat
from cp_kernels.runtime.library import refuse_tangent

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def share_refusal(grid: Grid, error: Exception) -> None:
    """The other ranks are waiting in their check of this call. Make it raise."""
    if not torch.compiler.is_compiling() and agreement.checks(grid):
        agreement.report_failure(grid, error)


def read_inputs(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, key_mask: Tensor | None, bias: Tensor | None
) -> Inputs:
    query, key, value = _read_query_key_value(query, key, value)
    return Inputs(
        query=query,
        key=key,
        value=value,
        sinks=None if sinks is None else _read_sinks(sinks, query),
        key_mask=None if key_mask is None else _read_key_mask(key_mask, query, key.shape[1]),
        bias=None if bias is None else _read_bias(bias, query),
    )


def _read_query_key_value(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast they are cast, as `scaled_dot_product_attention` casts them."""
    check_tensor("query", query, query)
    check_tensor("key", key, query)
    check_tensor("value", value, query)
    if (dtype := compat.autocast_dtype(query)) is not None:
        query, key, value = (x.to(dtype) if x.dtype in DTYPES else x for x in (query, key, value))
    batch, _, heads, head_dim = _read_shape("query", query, query.dtype)
    key_batch, keys, kv_heads, key_dim = _read_shape("key", key, query.dtype)
    value_batch, values, value_heads, _ = _read_shape("value", value, query.dtype)
    if not torch.compiler.is_compiling() and batch * max(query.shape[1] * heads, keys * kv_heads) >= 2**31:
        raise ValueError(f"query is {describe(query)}, key {describe(key)}; batch x tokens x heads must be below 2^31")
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


def _read_key_mask(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """(batch, 1 or heads, keys)."""
    batch, _, heads, _ = query.shape
    _check_constant("key_mask", mask, mask if isinstance(mask, Tensor) and mask.is_cpu else query)
    if mask.is_complex():
        raise TypeError(f"key_mask is {mask.dtype}; it must be bool (True attends) or a floating, additive mask")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        mask = mask != 0
    if mask.ndim == 4 and mask.shape[2] == 1:
        mask = mask.squeeze(2)
    per_head = mask.unsqueeze(1) if mask.ndim == 2 else mask
    if not _broadcasts(per_head, batch, heads, keys):
        raise ValueError(
            f"key_mask is {describe(mask)}; it must be (batch, local keys) = {(batch, keys)} "
            f"or (batch, heads, local keys) = {(batch, heads, keys)}"
        )
    return per_head.detach().expand(batch, -1, -1)


def _read_bias(bias: Tensor, query: Tensor) -> Tensor:
    """Its last size is checked once the number of keys is known."""
    batch, queries, heads, _ = query.shape
    _check_constant("bias", bias, query)
    if bias.dtype == torch.bool:
        bias = torch.zeros_like(bias, dtype=query.dtype).masked_fill(~bias, -torch.inf)
    if 2 <= bias.ndim < 4:
        bias = bias[(None,) * (4 - bias.ndim)]
    if bias.ndim == 4 and bias.shape[2] == 1:
        bias = bias.expand(-1, -1, queries, -1)
    if bias.dtype not in DTYPES:
        raise TypeError(
            f"bias is {bias.dtype}; it must be bool (True attends) or additive, in float32, float16 or bfloat16"
        )
    if bias.ndim != 4 or not _broadcasts(bias, batch, heads, queries, bias.shape[3]):
        raise ValueError(
            f"bias is {describe(bias)}; it must be (batch or 1, heads or 1, local queries, all keys) "
            f"= ({batch}, {heads}, {queries}, all keys)"
        )
    return bias.detach()


def _read_sinks(sinks: Tensor, query: Tensor) -> Tensor:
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
