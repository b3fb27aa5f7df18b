"""A `DynamicCache` in which each rank keeps only its share of the keys and values."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.generation.room import Room
from cp_kernels.integrations.transformers.state import split_batch
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.ops.indices import indices
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.runs import Layout

CACHE_NAMES = ("cache", "past_key_values")  # of the argument and of the output, now and in older releases

_ATTENTION_LAYERS = (DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID_LAYERS = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
_WITHOUT_KEYS = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None))


class CacheOwnership:
    """Which positions each rank keeps, in every layer: of a split prompt those that it computed, else every `world`-th.

    Attributes:
        prompt_length: Where the last split prompt ends.
        is_open: Whether a sharded call is running on the cache.
    """

    def __init__(self, grid: Grid, batch: Batch | None) -> None:
        self.grid, self.prompt_length, self.is_open = grid, 0, False
        self._owners = np.zeros(0, dtype=np.int32)  # the rank of each position before `prompt_length`
        self._own = np.zeros(0, dtype=np.int64)  # and this rank's positions among those, ascending
        if batch is not None:
            self.add_prompt(batch, 0)

    def add_prompt(self, batch: Batch, start: int) -> None:
        """Note a split prompt, whose first token has that position."""
        owners = np.arange(start + batch.length, dtype=np.int32) % self.grid.world
        owners[: self.prompt_length] = self._owners[: self.prompt_length]
        for rank, runs in enumerate(batch.layout):
            owners[start + indices(runs).host.numpy()] = rank
        self._owners, self._own, self.prompt_length = owners, np.flatnonzero(owners == self.grid.rank), len(owners)

    def layout_from(self, first: int) -> Layout:
        """Return the ranks' runs from that position to `prompt_length`, which count from there."""
        owners = self._owners[first : self.prompt_length]
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        runs = np.stack([starts, np.append(starts[1:], len(owners))], axis=1)
        return tuple(tuple(map(tuple, runs[owners[starts] == rank].tolist())) for rank in range(self.grid.world))

    def held_before(self, position: int) -> int:
        in_prompts = int(np.searchsorted(self._own, min(position, self.prompt_length)))
        return in_prompts + len(self.decoded(0, position))

    def decoded(self, start: int, stop: int) -> range:
        """This rank's positions in that range, past the prompts."""
        start = max(start, self.prompt_length)
        return range(start + (self.grid.rank - start) % self.grid.world, stop, self.grid.world)

    def columns(self, start: int, stop: int, device: torch.device) -> Tensor:
        """Return this rank's positions in that range, counted from its start, without waiting for the device."""
        first, last = np.searchsorted(self._own, np.minimum([start, stop], self.prompt_length))
        decoded = self.decoded(start, stop)
        own = np.concatenate([self._own[first:last], np.arange(decoded.start, stop, decoded.step)])
        return DeviceConstant(torch.from_numpy(own - start)).on(device)


class ShardedLayer(DynamicLayer):
    """`keys` and `values` are this rank's of the positions from `start` on. All lengths are the whole sequence's."""

    keys: Any
    values: Any
    is_initialized: bool

    def __init__(self, ownership: CacheOwnership, sliding_window: int | None = None) -> None:
        DynamicLayer.__init__(self)
        self.ownership, self.sliding_window, self.is_sliding = ownership, sliding_window, sliding_window is not None
        self.start = self.cumulative_length = 0
        self.record_past, self._rooms = False, (Room(), Room())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Takes this rank's tokens of a split prompt, or else all new ones. Gives this rank's that those may see."""
        ownership, before = self.ownership, self.cumulative_length
        if not ownership.is_open:
            raise RuntimeError(
                "this cache holds only this rank's keys, so only the parallelized model that filled it can use it, "
                "outside cp_kernels.unsharded. For generate, pass shard_generation=True to parallelize"
            )
        new, batch = [key_states, value_states], split_batch()
        if batch is not None and batch.like is not None:  # a layer with unknown code gives tensors of the whole shape
            new = [batch.to_rows(x, 2) if x.shape[2] == batch.length else x for x in new]
        is_prompt = before < ownership.prompt_length
        self.cumulative_length = ownership.prompt_length if is_prompt else before + key_states.shape[-2]
        if not is_prompt:
            own = ownership.decoded(before, self.cumulative_length)
            new = [x[..., own.start - before :: own.step, :] for x in new]
        if not self.is_initialized:  # copies, since views would keep whole projections alive
            self.keys, self.values = (x.clone(memory_format=torch.contiguous_format) for x in new)
            self.device, self.is_initialized = self.keys.device, True
        elif new[0].shape[-2]:
            self.keys, self.values = map(Room.append, self._rooms, (self.keys, self.values), new)
        if is_prompt and not before:
            visible = key_states, value_states
        else:
            rows = self._rows(self._first_visible(before), None)
            visible = self.keys[..., rows, :], self.values[..., rows, :]
        if not visible[0].shape[-2]:  # models cannot reshape an empty tensor, so they get a key that the mask hides
            visible = torch.zeros_like(key_states[..., :1, :]), torch.zeros_like(value_states[..., :1, :])
        if not self.record_past:
            self._forget_past(compact=is_prompt)
        return visible

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible(self.cumulative_length)
        return self.cumulative_length + query_length - first, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of tokens to remove; or, as older releases have it, a length to keep."""
        length = self.cumulative_length
        length = min(tokens_to_remove, length) if tokens_to_remove > 0 else max(length + tokens_to_remove, 0)
        if self._first_visible(length) < self.start:
            raise RuntimeError("this layer has dropped the keys that crop needs; call activate_past_recording first")
        if self.is_initialized:
            self._keep(self.start, length)
            self.cumulative_length = length
            self._forget_past(compact=False)

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized, self.start, self.cumulative_length = False, 0, 0

    def _first_visible(self, position: int) -> int:
        return 0 if self.sliding_window is None else max(position - self.sliding_window + 1, 0)

    def _rows(self, start: int, stop: int | None) -> slice:
        dropped = self.ownership.held_before(self.start)
        return slice(*(None if at is None else self.ownership.held_before(at) - dropped for at in (start, stop)))

    def _keep(self, start: int, stop: int | None) -> None:
        rows = self._rows(start, stop)
        self.keys, self.values = map(Room.narrow, self._rooms, (self.keys, self.values), (rows, rows))
        self.start = start

    def _forget_past(self, compact: bool) -> None:
        if (first := self._first_visible(self.cumulative_length)) > self.start:
            self._keep(first, None)
            if compact:
                self.keys, self.values = self.keys.clone(), self.values.clone()


class ShardedHybridLayer(ShardedLayer, LinearAttentionLayer):
    """For a layer that has both a mixer, whose states are whole, and an attention."""

    is_compileable = False
    lazy_initialization = LinearAttentionLayer.lazy_initialization

    def activate_past_recording(self, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, **kwargs)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        ShardedLayer.reorder_cache(self, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        ShardedLayer.crop(self, tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        ShardedLayer.reset(self)


class WithheldCache(DynamicCache):
    """Returned where a cache was asked for and none was kept. With None, the next call would have no context."""

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "this cache is empty: a sharded call keeps none when it is compiled, has packed documents, or belongs to a "
            "model whose cache cannot be split; and one from a call that trained serves only that model's next tokens. "
            "Call the model under torch.no_grad(), uncompiled, or inside cp_kernels.unsharded(model)"
        )

    update = get_seq_length = get_mask_sizes = refuse


WITHHELD = WithheldCache()


def cache_in(inputs: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if inputs.get(name) is not None:
            return inputs[name]
    return None


def ownership_of(cache: Any) -> CacheOwnership | None:
    """That of a sharded cache that holds tokens."""
    layer = next((layer for layer in _with_keys(cache) if isinstance(layer, ShardedLayer)), None)
    return layer.ownership if layer is not None and length_of(cache) else None


def renew_ownership(cache: DynamicCache, old: CacheOwnership) -> CacheOwnership:
    """Give the cache an ownership that none of its copies shares, for a call to change, and return that."""
    ownership = copy.copy(old)
    # The cache may have been cropped, and a call that raised may have added its prompt.
    ownership.prompt_length = min(old.prompt_length, length_of(cache))
    _own_new_layers(cache, ownership)
    for layer in cache.layers:
        if isinstance(layer, ShardedLayer):
            layer.ownership = ownership
    return ownership


def length_of(cache: Any) -> int:
    """In older releases, a layer without keys does not know it."""
    return max((int(layer.get_seq_length()) for layer in _with_keys(cache)), default=0)


def oldest_in(cache: Any) -> int:
    """Return the first position that any layer still gives a new token."""
    return min(layer.get_mask_sizes(0)[1] for layer in _with_keys(cache) if layer.get_seq_length())


def why_not_shardable(cache: Any) -> str | None:
    if type(cache) is not DynamicCache:
        return f"it is a {type(cache).__name__}, and only a DynamicCache can be"
    if cache.offloading:
        return "it is offloaded"
    for layer in cache.layers:
        if type(layer) not in (*_ATTENTION_LAYERS, *_HYBRID_LAYERS, *_WITHOUT_KEYS, ShardedLayer, ShardedHybridLayer):
            return f"it has a {type(layer).__name__}"
        if isinstance(layer, LinearAttentionLayer) and layer.record_past:
            return "it records a hybrid's past states, as for prompt lookup or an assistant, and a prefill keeps none"
    return "it was filled by an unsharded call" if length_of(cache) else None


def shard_cache(cache: DynamicCache, ownership: CacheOwnership) -> None:
    """An empty one, in place, since the caller may hold on to it."""
    _own_new_layers(cache, ownership)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            kind = ShardedHybridLayer if isinstance(layer, LinearAttentionLayer) else ShardedLayer
            sharded = cache.layers[index] = kind(ownership, getattr(layer, "sliding_window", None))
            sharded.__dict__.update(vars(layer) | vars(sharded), record_past=getattr(layer, "record_past", False))


def _own_new_layers(cache: DynamicCache, ownership: CacheOwnership) -> None:
    if cache.layer_class_to_replicate is not None:
        cache.layer_class_to_replicate = partial(ShardedLayer, ownership)


def _with_keys(cache: Any) -> Iterator[Any]:
    return (layer for layer in getattr(cache, "layers", ()) if isinstance(layer, cache_utils.CacheLayerMixin))
