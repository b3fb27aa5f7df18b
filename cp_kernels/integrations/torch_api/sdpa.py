"""`scaled_dot_product_attention` on a rank's tokens, in the layouts that torch's context parallelism uses.

Only causal attention or dropout with load balancing knows every rank's length. Any other call exchanges the lengths,
which costs a small collective and a host sync, and breaks a compiled graph. There is no `attn_mask`, so the
per-document balancer does not keep documents apart.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cp_kernels.api.attention import attention
from cp_kernels.integrations.torch_api.layout import BufferLayout
from cp_kernels.parallel.mesh import Grid


def sharded_sdpa(
    grid: Grid,
    layout: BufferLayout | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`layout` is that of torch's load balancer, if one is on."""
    _check(query, key, value, attn_mask, enable_gqa)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    attend = partial(_attend, mesh=grid, causal=is_causal, scale=scale, dropout=dropout_p)
    if layout is None or not (is_causal or dropout_p):  # nothing else depends on the order
        return attend(query, key, value)  # consecutive shards, which may be uneven: `attention` asks the ranks
    shardings, kv_shardings = layout.shardings_of(query, grid), layout.shardings_of(key, grid)
    if len(shardings) == 1:
        return attend(query, key, value, sharding=shardings[0], kv_sharding=kv_shardings[0])
    rows = zip(query.split(1), key.split(1), value.split(1), shardings, strict=True)
    return torch.cat([attend(*tensors, sharding=sharding) for *tensors, sharding in rows])


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    *preferred, last = _allowed_blocks(query.is_cuda)
    for block in preferred:
        with suppress(ValueError):  # a kernel declines on every rank, before anything is sent
            return attention(query, key, value, block=block, **options).transpose(1, 2)
    return attention(query, key, value, block=last, **options).transpose(1, 2)


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> None:
    if mask is not None:
        raise NotImplementedError(
            "attn_mask has no defined layout under torch's context parallelism; pass is_causal, or call "
            "cp_kernels.attention with mask, key_mask or bias"
        )
    for name, x in (("query", query), ("key", key), ("value", value)):
        if isinstance(x, DTensor):
            raise TypeError(f"{name} is a DTensor; pass this rank's part, {name}.to_local()")
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (batch, heads, tokens, head_dim)")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")


@torch.compiler.assume_constant_result
def _allowed_blocks(on_gpu: bool) -> tuple[str | None, ...]:
    """The block kernels that `sdpa_kernel` leaves, fastest first. None is the default choice."""
    flags = torch.backends.cuda
    cudnn, flash = flags.cudnn_sdp_enabled(), flags.flash_sdp_enabled()
    native = flags.mem_efficient_sdp_enabled() or flags.math_sdp_enabled()
    if cudnn and flash and native:
        return (None,)
    if not on_gpu:
        flash, native = False, native or flash  # torch's flash kernel for CPUs is the first of "native"
    blocks = tuple(name for name, on in (("cudnn", cudnn), ("flash", flash), ("native", native)) if on)
    if not blocks:
        raise ValueError("sdpa_kernel has switched every backend off; allow at least one")
    return blocks
