"""SDPA, as `attention` across the ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sdpa_mask import translate
from cp_kernels.sharded_tensor.dispatch import Op, require, rule
from cp_kernels.sharded_tensor.ownership import Ownership, even
from cp_kernels.sharded_tensor.rules.pointwise import broadcast_rows, longest_shard
from cp_kernels.sharded_tensor.tensor import ShardedTensor, cut, shard, whole

_NAME = "scaled_dot_product_attention"
FEW = 8  # a sequence this many times shorter than another is cheaper to hold whole


@rule(_NAME)
def sdpa(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    x = query if type(query) is ShardedTensor else longest_shard(key, value)
    require(x.domain.is_open)
    back, options = x.axis - x.ndim, {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    require(query.ndim == key.ndim == value.ndim and back != -1)
    if back < -2:  # the tokens were folded into the batch or the heads
        require(query.shape[back] == key.shape[back] == value.shape[back] and x.ownership.shortest and not dropout_p)
        operands = [broadcast_rows(operand, back, x.ownership, op) for operand in (query, key, value, attn_mask)]
        return x.like(op(*operands, **options), back)
    if query.ndim == 3:  # (batch x heads, tokens, head_dim)
        return op(query[None], key[None], value[None], attn_mask, dropout_p, **options)[0]
    if attn_mask is None and not dropout_p and _is_on_one_rank(query, key, value):  # a window of a vision tower
        return x.like(op(*[cut(operand, -2, x.ownership, _NAME) for operand in (query, key, value)], **options), back)
    if min(query.shape[-2], key.shape[-2] if is_causal or dropout_p else query.shape[-2]) < x.domain.grid.world:
        require(not _is_compiling_a_backward())
    fits = query.ndim == 4 and query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3]
    if fits and not (attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()):
        return attend(query, key, value, attn_mask, dropout=dropout_p, causal=is_causal, scale=scale)
    require(x is query and x.ownership.shortest and not is_causal and not dropout_p)
    mask = broadcast_rows(attn_mask, -2, x.ownership, op)
    return x.like(op(x.local, whole(key, _NAME), whole(value, _NAME), mask, **options), back)


def _is_on_one_rank(query: Tensor, key: Tensor, value: Tensor) -> bool:
    held = _ownership(query)
    is_short = held is not None and len(held.spans) == 1 < held.grid.world
    return is_short and _ownership(key) is held and _ownership(value) is held


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """`attention` on (batch, heads, tokens, head_dim), of which at least one is sharded. The result is as the query."""
    domain = longest_shard(query, key, value).domain
    options = domain.options | options
    queries = _ownership(query) or even(domain.grid, query.shape[2])
    keys = _ownership(key)
    if options.get("causal") or options.get("dropout") or not queries.shortest:  # these go by global positions
        keys = keys or even(domain.grid, key.shape[2])
    elif keys is not None and keys.length * FEW <= queries.length:
        key, value, keys = whole(key), whole(value), None  # far less to send than the queries

    query = cut(query, 2, queries, _NAME)
    if keys is None:
        key, value = whole(key, _NAME), whole(value, _NAME)
    else:
        key, value = cut(key, 2, keys, _NAME), cut(value, 2, keys, _NAME)
        options |= {"sharding": queries.sharding, "kv_sharding": keys.sharding}
    if mask is not None:
        options |= _mask_options(mask, queries, keys, key.shape[2] if keys is None else keys.length)
    result = attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options)
    if isinstance(result, Tensor):
        return shard(result.transpose(1, 2), 2, queries, domain)
    return tuple([shard(part.transpose(1, 2), 2, queries, domain) for part in result])


def _ownership(x: Tensor) -> Ownership | None:
    """None for tokens that are whole, or must be dealt out anew: a graph drops the backward of a rank with none."""
    if type(x) is not ShardedTensor or x.axis != 2:
        return None
    return x.ownership if x.ownership.shortest or not _is_compiling_a_backward() else None


def _is_compiling_a_backward() -> bool:
    return torch.compiler.is_compiling() and torch.is_grad_enabled()


class _Owned(NamedTuple):
    """An ownership, as `translate` takes it. The mask may be whole or sharded."""

    ownership: Ownership | None  # None for a whole sequence
    length: int

    @property
    def local_length(self) -> int:
        return self.length  # a sharded mask reports its whole shape too

    def split(self, x: Tensor, dim: int) -> Tensor:
        return whole(x, _NAME) if self.ownership is None else cut(x, dim, self.ownership, _NAME)


def _mask_options(mask: Tensor, queries: Ownership, keys: Ownership | None, length: int) -> dict[str, Tensor]:
    is_one_row = mask.ndim < 2 or mask.shape[-2] == 1 or not mask.stride(-2)
    if mask.shape[-1:] == (1,):
        mask = mask.expand(*mask.shape[:-1], length)
    return translate(mask, _Owned(queries, queries.length), _Owned(keys, length), is_one_row)
