"""The function that diffusers calls for "cp_triton"."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.diffusers import masks, survey
from cp_kernels.integrations.diffusers.call import RUNNING, Context
from cp_kernels.integrations.diffusers.models import Route
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.integrations.lost_sharding import refuse_torch_context_parallel


@dataclass(frozen=True, eq=False)
class Site:
    """An attention module's place in a parallel model. Its processor passes it on as the parallel configuration."""

    context: Context
    route: Route | None  # what `models.py` says; None for whole keys
    surveyed_as: str | None = None  # the module's name, if `models.py` cannot be relied on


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
    if dropout_p:
        raise ValueError(f'"cp_triton" has no attention dropout, and got dropout_p={dropout_p}; set it to 0')
    options: dict[str, Any] = {"causal": is_causal, "scale": scale, "return_lse": return_lse}
    options.update(RUNNING.options)
    queries = keys = None
    masks_only_text = False
    if isinstance(_parallel_config, Site):
        _parallel_config.context.keys.take()
        options.update(_parallel_config.context.parallelism.options)
        queries, keys = _tokens_at(_parallel_config, query, key)
        masks_only_text = _parallel_config.surveyed_as is None and _parallel_config.context.masks_only_text
        if is_causal and _parallel_config.context.sharded_call() is not None:
            if queries is None or keys is None:
                raise ValueError("causal attention in a parallel model needs both its queries and its keys split")
            masks.require_order(queries, "causal attention")
            masks.require_order(keys, "causal attention")
    elif _parallel_config is not None:
        raise RuntimeError(
            '"cp_triton" was reached through diffusers\' own context-parallel hooks. '
            'Choose it for the whole model, with model.set_attention_backend("cp_triton")'
        )
    if keys is not None:
        return _across_ranks(query, key, value, attn_mask, queries, keys, options, masks_only_text)
    if _parallel_config is None:
        refuse_torch_context_parallel()
    if attn_mask is not None:
        options.update(masks.whole_mask(attn_mask, query, key))
    return attention(query, key, value, **options)


def _tokens_at(site: Site, query: Tensor, key: Tensor) -> tuple[LocalTokens | None, LocalTokens | None]:
    context, route = site.context, site.route
    call = context.sharded_call()
    if call is not None and site.surveyed_as is not None:
        return survey.attention_tokens(context, call, site.surveyed_as, query, key, route or Route((), ()))
    if call is None or route is None:
        return None, None
    return context.tokens(call, route.queries) if route.queries else None, context.tokens(call, route.keys)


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
            options["key_mask"] = masks.hiding_only_text(options["key_mask"], keys)
    key, value, kv_sharding = keys.drop_stand_ins(key), keys.drop_stand_ins(value), keys.sharding()
    if queries is None:  # each rank's copy of the whole queries counts as its share of a longer sequence
        sharding = Sharding.contiguous(query.shape[1] * keys.grid.world, keys.grid)
        return attention(query, key, value, sharding=sharding, kv_sharding=kv_sharding, **options)
    sharding = kv_sharding if queries.lengths == keys.lengths else queries.sharding()
    result = attention(queries.drop_stand_ins(query), key, value, sharding=sharding, kv_sharding=kv_sharding, **options)
    if options["return_lse"]:
        return queries.restore_stand_ins(result[0]), queries.restore_stand_ins(result[1])
    return queries.restore_stand_ins(result)
