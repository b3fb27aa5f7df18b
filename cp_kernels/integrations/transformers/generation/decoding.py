"""Attending to a sharded cache. Every rank has all of the new tokens' queries, and its own share of the keys."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from cp_kernels.integrations.transformers.generation.cache import CacheOwnership
from cp_kernels.integrations.transformers.generation.own_keys import attend_own_keys
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.runtime.merge_ranks import merge_ranks


class Decoding:
    """One call in which every rank has all of the new tokens' queries. After it the sequence has `length` tokens."""

    def __init__(self, ownership: CacheOwnership, length: int) -> None:
        self._ownership, self._length = ownership, length
        self._columns: dict[int, tuple[Any, Tensor]] = {}  # by the id of a mask, which is kept alive

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: LayerMask | Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        """On (batch, tokens, heads, head_dim)."""
        own = None if mask is None else self._own_columns(mask, query.device)
        if own is None or own.shape[3] != key.shape[1]:
            _refuse_model()
        if torch.is_autocast_enabled(query.device.type):
            query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
        partial = attend_own_keys(query, key, value, own, {**options, "sinks": None})
        like = query[..., :1].expand(-1, -1, -1, value.shape[3])
        return merge_ranks(partial, like, options["sinks"], self._ownership.grid, options.get("ops"))

    def _own_columns(self, mask: LayerMask | Tensor, device: torch.device) -> Tensor:
        """A mask covers the last keys: all of them, or a sliding window's."""
        if id(mask) not in self._columns:
            dense = mask.dense() if isinstance(mask, LayerMask) else mask
            first = self._length - dense.shape[3]
            own = dense.index_select(3, self._ownership.columns(first, self._length, dense.device))
            if not own.shape[3]:  # the cache gives one key then, to be hidden
                own = torch.zeros_like(dense[..., :1], dtype=torch.bool)
            self._columns[id(mask)] = mask, own
        return self._columns[id(mask)][1].to(device)


def _refuse_model() -> NoReturn:
    raise NotImplementedError(
        "this model's attention does not take its keys from the cache and its mask from transformers' mask "
        "interface, so it cannot use a sharded cache; call it inside cp_kernels.unsharded(model)"
    )
