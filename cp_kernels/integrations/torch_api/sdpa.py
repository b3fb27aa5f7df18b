"""`scaled_dot_product_attention` on a rank's tokens, in the layouts that torch's context parallelism uses."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.torch_api.compat import HEAD_TAIL
from cp_kernels.parallel.mesh import Grid


def sharded_sdpa(
    grid: Grid,
    balancer: str | None,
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
    """`balancer` names the class of torch's load balancer that laid the tokens out, if one did."""
    _check(query, key, value, attn_mask, dropout_p, enable_gqa)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    sharding = kv_sharding = None  # consecutive shards, which may be uneven: `attention` asks the ranks
    if balancer and is_causal:  # only causality depends on the order
        sharding, kv_sharding = (_head_tail(x.shape[1], grid, balancer) for x in (query, key))
    attend = partial(
        attention,
        query,
        key,
        value,
        mesh=grid,
        sharding=sharding,
        kv_sharding=kv_sharding,
        causal=is_causal,
        scale=scale,
    )
    *preferred, last = _allowed_blocks(query.is_cuda)
    for block in preferred:
        with suppress(ValueError):  # a kernel declines on every rank, before anything is sent
            return attend(block=block).transpose(1, 2)
    return attend(block=last).transpose(1, 2)


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, enable_gqa: bool) -> None:
    if mask is not None:
        raise NotImplementedError(
            "attn_mask has no defined layout under torch's context parallelism; pass is_causal, or call "
            "cp_kernels.attention with key_mask, window, cu_seqlens or bias"
        )
    if dropout:
        raise NotImplementedError(f'attention dropout is {dropout}, and "cp_triton" has none; pass dropout_p=0')
    for name, x in (("query", query), ("key", key), ("value", value)):
        if isinstance(x, DTensor):
            raise TypeError(f"{name} is a DTensor; pass this rank's part, {name}.to_local()")
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (batch, heads, tokens, head_dim)")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")


def _head_tail(tokens: int, grid: Grid, balancer: str) -> Sharding:
    if balancer != HEAD_TAIL:
        raise NotImplementedError(f"the buffers were laid out by {balancer}; causal SDPA needs {HEAD_TAIL} or none")
    if tokens % 2:
        raise ValueError(
            f"this rank has {tokens} tokens, but head-tail load balancing gives each an even number; for consecutive "
            "shards, set _cp_options.enable_load_balance = False"
        )
    # Of 2 x world equal chunks, rank r holds the r-th from the start and the r-th from the end.
    chunk, length = tokens // 2, tokens * grid.world
    heads = [(rank * chunk, (rank + 1) * chunk) for rank in range(grid.world)]
    return Sharding._from_layout(
        tuple([((start, stop), (length - stop, length - start)) for start, stop in heads]), grid
    )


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
