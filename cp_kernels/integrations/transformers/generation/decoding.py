"""Attending to a sharded cache: a few new tokens, which every rank runs, or another prompt, which is split.

A decoding step attends to this rank's keys, all-gathers the outputs and lses, and merges them. Another prompt is split
if it is long enough. It runs as a decoding step instead with gradients on, in a hybrid, with chunked attention, and
where the model around the decoder builds the masks, as Gemma 3's does.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.transformers.generation.cache import CacheOwnership, length_of, oldest_in
from cp_kernels.integrations.transformers.generation.own_keys import attend_own_keys
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.runtime.merge_ranks import merge_ranks
from cp_kernels.runtime.padding import PaddedMask, read_states
from cp_kernels.sharded_tensor.steps import from_rows, to_rows

_FEWEST_TOKENS = 16  # a rank, of a prompt that is split
# Splitting sends the cache around. For Llama-8B on H100s, sending this many of its tokens takes as long as running one.
_CACHED_FOR_EACH = 64

Shape = tuple[int, int, int, int]  # of a mask: (rows, 1, queries, keys)
Window = tuple[int, int] | None


def is_worth_splitting(tokens: int, cached: int, world: int) -> bool:
    return world > 1 and tokens >= _FEWEST_TOKENS * world and tokens * _CACHED_FOR_EACH >= cached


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

    def causal_mask(self, shape: Shape, window: Window, padding: Tensor | None, device: torch.device) -> Tensor | None:
        """Return the mask of one token that sees all keys but the padding. None leaves the mask to transformers."""
        (_, _, queries, keys), is_whole = shape, padding is None or padding.shape[1] == self._length
        if queries > 1 or not is_whole or (window is not None and keys > window[0] + 1):
            return None
        seen = torch.ones((), dtype=torch.bool, device=device) if padding is None else padding[:, None, None, -keys:]
        return seen.expand(shape)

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


class _Keys(NamedTuple):
    """Those from some position on, which count from there."""

    sharding: Sharding
    mask: PaddedMask | None


class NextPrompt:
    """One call that splits its tokens, as the first prompt was.

    `padding` is the whole sequence's: bool, (rows, cached and new tokens).
    """

    def __init__(self, ownership: CacheOwnership, cache: Any, padding: Tensor | None) -> None:
        self._ownership, self._cached, self._padding = ownership, length_of(cache), padding
        self._oldest = oldest_in(cache)
        self._keys: dict[int, _Keys] = {}  # by their first position

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: LayerMask | Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        """On (batch, this rank's tokens, heads, head_dim). The query may be a sharded tensor."""
        if not isinstance(mask, LayerMask) or mask.sharding is None or not mask.causal:
            _refuse_model()
        first = max(0 if mask.window is None else self._cached - mask.window[0], self._oldest)
        sharding, key_mask = self._keys.get(first) or self._keys.setdefault(first, self._from(first, mask.sharding))
        if key.shape[1] not in (sharding.local_length, self._ownership.held_before(first + sharding.length)):
            _refuse_model()
        # The queries count from 0 too, so the band of the keys that they see lies that much to the right.
        shift, seen = self._cached - first, slice(key.shape[1] - sharding.local_length, None)
        placed: dict[str, Any] = {"sharding": mask.sharding, "kv_sharding": sharding, "key_mask": key_mask}
        window = None if mask.window is None else mask.window[0] - shift, shift
        rows = to_rows(query, 1, mask.like, mask.sharding.local_length) if mask.takes_shards else query
        out = attention(rows, key[:, seen], value[:, seen], window=window, **placed, **options)
        return from_rows(out, 1, mask.like) if mask.takes_shards else out

    def causal_mask(self, shape: Shape, window: Window, padding: Tensor | None, device: torch.device) -> LayerMask:
        """For a decoder on sharded tensors, whose layers split it as the mask of the new tokens alone."""
        return LayerMask((*shape[:3], shape[2]), device, causal=True, window=window)

    def _from(self, first: int, queries: Sharding) -> _Keys:
        sharding = Sharding._from_layout(self._ownership.layout_from(first), queries.grid)
        if self._padding is None:
            return _Keys(sharding, None)
        padding = self._padding[:, first:]
        return _Keys(sharding, PaddedMask(sharding.split(padding), read_states(padding)))


def _refuse_model() -> NoReturn:
    raise NotImplementedError(
        "this model's attention does not take its keys from the cache and its mask from transformers' mask "
        "interface, so it cannot use a sharded cache; call it inside cp_kernels.unsharded(model)"
    )
