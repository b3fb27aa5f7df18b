"""Whether a call fills a sharded cache or continues one, and what is refused."""

from typing import Any, NoReturn

import torch
from transformers import DynamicCache

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.generation.cache import (
    CacheOwnership,
    WithheldCache,
    cache_in,
    shard_cache,
    why_not_shardable,
)
from cp_kernels.integrations.transformers.inputs import Tokens
from cp_kernels.integrations.transformers.state import Caching, CallState
from cp_kernels.ops.graphs import refuse_capture
from cp_kernels.parallel.mesh import Grid


def caching_of(inputs: dict[str, Any], use_cache: bool, is_training: bool) -> Caching:
    """`use_cache` is whether the stock model would return a cache."""
    if cache_in(inputs) is not None:
        return Caching.KEPT
    if not use_cache or inputs.get("cp_score"):
        return Caching.NONE
    return Caching.WITHHELD if torch.compiler.is_compiling() or is_training else Caching.KEPT


def check_given(cache: Any) -> None:
    if isinstance(cache, WithheldCache):
        cache.refuse()
    if cache is not None and (reason := why_not_shardable(cache)):
        _refuse(reason)


def cache_to_fill(given: Any, decoder: Any, tokens: Tokens, call: CallState, can_cache: bool) -> DynamicCache | None:
    """The caller's empty one, or a new one. A call that only asked for one still runs where none can be kept."""
    cache = DynamicCache(config=decoder.config) if given is None and can_cache else given
    if not can_cache:
        reason = "the model is not a causal decoder"
    elif torch.compiler.is_compiling():
        reason = "the model is compiled"
    elif decoder.training and torch.is_grad_enabled():
        reason = "the model is training with gradients"
    else:
        reason = "the input has packed documents" if tokens.is_packed else why_not_shardable(cache) or ""
    if not reason:
        return cache
    if given is not None:
        _refuse(reason)
    call.caching = Caching.WITHHELD if can_cache else Caching.NONE
    return None


def start(cache: DynamicCache, grid: Grid, batch: Batch | None) -> CacheOwnership:
    refuse_capture("a call that fills a sharded cache", "pass use_cache=False")
    ownership = CacheOwnership(grid, batch)
    shard_cache(cache, ownership)
    return ownership


def check_continuation(ownership: CacheOwnership, grid: Grid) -> None:
    if torch.compiler.is_compiling():
        raise NotImplementedError("a compiled model cannot use a sharded cache; decode with the uncompiled one")
    refuse_capture("a step on a sharded cache, which grows", "decode without a graph")
    if not ownership.grid.is_same_mesh(grid):
        raise ValueError("this cache was filled on another mesh, or another rank; fill it again with this model")


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(
        f"the cache cannot be split over ranks: {reason}. Leave it out, or call the model inside "
        "cp_kernels.unsharded(model)"
    )
