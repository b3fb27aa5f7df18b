"""Attending to a sharded cache. Every rank has all of the new tokens' queries, and its own share of the keys."""

from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sdpa_mask import Whole, translate
from cp_kernels.integrations.transformers.generation.cache import CacheOwnership
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.runtime.merge_ranks import merge_ranks


class Decoding:
    """One call, after which the sequence has `length` tokens."""

    def __init__(self, ownership: CacheOwnership, length: int) -> None:
        self._ownership, self._length = ownership, length
        self._columns: dict[int, tuple[Any, Tensor]] = {}  # by the id of a mask, which is kept alive

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: LayerMask | Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        """On (batch, tokens, heads, head_dim)."""
        grid = self._ownership.grid
        own = None if mask is None else self._own_columns(mask, query.device)
        if own is None or own.shape[3] != key.shape[1]:
            raise NotImplementedError(
                "this model's attention does not take its keys from the cache and its mask from transformers' mask "
                "interface, so it cannot use a sharded cache; call it inside cp_kernels.unsharded(model)"
            )
        options = {**options, **translate(own, Whole(query.shape[1]), Whole(key.shape[1])), "return_lse": True}
        if grid.rank:
            options["sinks"] = None  # they join the softmax once
        out, lse = attention(query, key, value, **options)
        return merge_ranks(out, lse, grid, options.get("ops"))

    def _own_columns(self, mask: LayerMask | Tensor, device: torch.device) -> Tensor:
        """A mask covers the last keys: all of them, or a sliding window's."""
        if id(mask) not in self._columns:
            dense = mask.dense() if isinstance(mask, LayerMask) else mask
            first = self._length - dense.shape[3]
            columns = self._ownership.positions(first, self._length) - first
            own = dense.index_select(3, columns.to(dense.device))
            if not len(columns):  # the cache gives one key then, to be hidden
                own = torch.zeros_like(dense[..., :1], dtype=torch.bool)
            self._columns[id(mask)] = mask, own
        return self._columns[id(mask)][1].to(device)
