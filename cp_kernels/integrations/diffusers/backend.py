"""The function that diffusers calls for "cp_triton"."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.diffusers import as_sdpa, masks
from cp_kernels.integrations.diffusers.call import Context
from cp_kernels.integrations.diffusers.models import Route
from cp_kernels.integrations.diffusers.standalone import attend_without_a_model
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.model.lost_sharding import refuse_torch_context_parallel, take_keys
from cp_kernels.model.state import THREAD
from cp_kernels.sharded_tensor import Wrapper
from cp_kernels.sharded_tensor.compat import has_function_modes, shares_memory
from cp_kernels.sharded_tensor.rules.flex import attend_by_blocks


@dataclass(frozen=True, eq=False)
class Site:
    """An attention module's place in a parallel model. Its processor passes it on as the parallel configuration."""

    context: Context
    route: Route | None  # what `models.py` says; None for whole keys


def cp_triton_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """diffusers reads these names. `enable_gqa` is implied by the numbers of heads."""
    given: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        with_mask: dict[str, Any] = {
            "causal": is_causal,
            "scale": scale,
            "dropout": dropout_p,
            "return_lse": return_lse,
        }
        return _with_block_mask(query, key, value, attn_mask, _parallel_config, with_mask)
    call = THREAD.running.call
    # The compiler cannot tell which tensors are sharded.
    is_traced = torch.compiler.is_compiling() and call is not None and call.sharded and call.tracked
    if is_traced or as_sdpa.has_shards(query, key, value, attn_mask):
        return as_sdpa.call_sdpa(query, key, value, attn_mask, return_lse, **given)
    if has_function_modes() and not return_lse:
        backend = partial(cp_triton_attention, _parallel_config=_parallel_config)
        out = as_sdpa.call_past_modes(backend, query, key, value, attn_mask, **given)
        if isinstance(_parallel_config, Site) and shares_memory(out, value):  # skipped scores need no other rank
            take_keys()
        return out
    options: dict[str, Any] = {"causal": is_causal, "scale": scale, "dropout": dropout_p, "return_lse": return_lse}
    if call is not None:  # processors drop the parallel configuration for whole keys
        options.update(call.parallelism.options)
    queries = keys = None
    masks_only_text = False
    if isinstance(_parallel_config, Site):
        take_keys()
        options.update(_parallel_config.context.parallelism.options)
        queries, keys = _tokens_at(_parallel_config)
        call = _parallel_config.context.sharded_call()
        masks_only_text = call is not None and call.has_text_mask
        # Whole queries must give one result on all ranks, and a shard's own positions are not the global ones.
        if call is not None and not call.tracked and (is_causal or dropout_p) and (queries is None or keys is None):
            kind = "causal attention" if is_causal else "attention with dropout"
            raise ValueError(f"{kind} in a parallel model needs both its queries and its keys split")
    elif _parallel_config is not None:
        return attend_without_a_model(query, key, value, attn_mask, _parallel_config, options)
    if keys is not None:
        return _across_ranks(query, key, value, attn_mask, queries, keys, options, masks_only_text)
    if _parallel_config is None:
        refuse_torch_context_parallel()
    if attn_mask is not None:
        options.update(masks.whole_mask(attn_mask, query, key))
    return attention(query, key, value, **options)


def _with_block_mask(query: Tensor, key: Tensor, value: Tensor, mask: Any, config: Any, options: dict[str, Any]) -> Any:
    if shards := [x for x in (query, key, value) if isinstance(x, Wrapper)]:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        result = attend_by_blocks(q, k, v, mask, shards[0].domain, **options)
        return tree_map_only(Tensor, lambda x: x.transpose(1, 2), result)
    if not isinstance(config, Site) and config is not None:
        return attend_without_a_model(query, key, value, None, config, options | {"mask": mask})
    if config is not None and _tokens_at(config) != (None, None):
        raise TypeError(
            f"a {type(mask).__name__} was made from this rank's tokens alone; build it in a processor of your own, "
            "which sees the whole sequence"
        )
    refuse_torch_context_parallel()
    return attention(query, key, value, mask=mask, **options)


def _tokens_at(site: Site) -> tuple[LocalTokens | None, LocalTokens | None]:
    context, route = site.context, site.route
    call = context.sharded_call()
    if call is None or call.tracked or route is None:
        return None, None
    return call.tokens(route.queries) if route.queries else None, call.tokens(route.keys)


def _across_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    queries: LocalTokens | None,
    keys: LocalTokens,
    options: dict[str, Any],
    masks_only_text: bool,
) -> Any:
    if mask is not None:
        options.update(masks.sharded_mask(mask, query, queries, keys))
        if masks_only_text and mask.dtype == torch.bool and "key_mask" in options:
            options["key_mask"] = masks.hiding_only_text(mask, options["key_mask"], keys)
    key, value, kv_sharding = keys.drop_dummy_rows(key), keys.drop_dummy_rows(value), keys.sharding()
    if queries is None:  # each rank's copy of the whole queries counts as its share of a longer sequence
        sharding = Sharding.contiguous(query.shape[1] * keys.grid.world, keys.grid)
        return attention(query, key, value, sharding=sharding, kv_sharding=kv_sharding, **options)
    sharding = kv_sharding if queries.lengths == keys.lengths else queries.sharding()
    result = attention(
        queries.drop_dummy_rows(query), key, value, sharding=sharding, kv_sharding=kv_sharding, **options
    )
    if options["return_lse"]:
        return queries.restore_dummy_rows(result[0]), queries.restore_dummy_rows(result[1])
    return queries.restore_dummy_rows(result)
