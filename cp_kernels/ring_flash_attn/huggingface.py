"""transformers' flash attention, replaced for the whole process. The user gives each rank its run of the tokens."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cp_kernels import patches
from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.compat import uncompiled
from cp_kernels.integrations.transformers import compat
from cp_kernels.model.state import THREAD
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.peers.differences import CALL
from cp_kernels.ring_flash_attn.functions import as_tensor, read_options, refusing_together
from cp_kernels.ring_flash_attn.layouts import grid_of
from cp_kernels.ring_flash_attn.llama3 import check_heads_k_stride, evenly_split

_UNSUPPORTED = ("block_table", "k_cache", "v_cache")  # of paged attention


@dataclass(eq=False)
class _Settings:
    grid: Grid | None = None
    documents: Tensor | None = None
    shard_length: int | None = None  # of those documents, on more than one rank
    is_on: bool = True


_SETTINGS = _Settings()


def substitute_hf_flash_attn(process_group: dist.ProcessGroup | None, heads_k_stride: int) -> None:
    """Make every causal model that uses transformers' flash attention attend across this group.

    From then on a model loads with `attn_implementation="flash_attention_2"` even if flash-attn is not installed.
    A model with other attention raises if it gets a shard's number of tokens.
    """
    check_heads_k_stride(heads_k_stride)
    _SETTINGS.grid = grid_of(process_group)
    patches.install(_install, _SETTINGS)


def update_ring_flash_attn_params(cu_seqlens: Tensor, process_group: dist.ProcessGroup | None) -> None:
    """Set the whole sequence's document boundaries, for the forwards and recomputations that follow."""
    world = grid_of(process_group).world
    documents = evenly_split(cu_seqlens, world)
    _SETTINGS.documents, _SETTINGS.shard_length = as_tensor(documents), documents[-1] // world if world > 1 else None


def use_ring_attn(flag: bool) -> None:
    """With False, transformers' own flash attention runs again, as for generation."""
    _SETTINGS.is_on = flag


def _install(installed: patches.Patches) -> None:
    compat.replace_flash_attention(installed, _flash_attention)
    compat.before_masks(installed, _require_flash_attention)


def _require_flash_attention(implementation: str | None, tokens: int) -> None:
    """Raise for a shard that would attend only to itself. Another model may still run on whole sequences."""
    is_shard = _SETTINGS.is_on and tokens == _SETTINGS.shard_length and THREAD.running.call is None
    if is_shard and "flash" not in (implementation or ""):
        raise ValueError(
            f"this model has attn_implementation={implementation!r}, so its {tokens} tokens would see only this rank's "
            'keys; load it with attn_implementation="flash_attention_2". If they are a whole sequence, and not a '
            "shard, call use_ring_attn(False) around this model"
        )


def _flash_attention(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return (_across_ranks if _SETTINGS.is_on else stock)(*args, **kwargs)


def _across_ranks(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    is_causal: bool,
    dropout: float = 0.0,
    position_ids: Tensor | None = None,
    softmax_scale: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    use_top_left_mask: bool = False,
    softcap: float | None = None,
    deterministic: bool | None = None,
    *,
    target_dtype: torch.dtype | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The positions and lengths given describe one shard. The documents that were set replace them."""
    grid, documents = _SETTINGS.grid, _SETTINGS.documents
    assert grid is not None
    q, k, v = (x.to(target_dtype or x.dtype) for x in (query_states, key_states, value_states))
    with refusing_together(grid):
        if documents is None:
            raise RuntimeError("call update_ring_flash_attn_params(cu_seqlens, group) before the model's forward")
        if not is_causal or any(kwargs.get(name) is not None for name in _UNSUPPORTED):
            raise NotImplementedError(
                "substitute_hf_flash_attn takes only causal attention with no paged cache; call use_ring_attn(False) "
                "around this model, or use cp_kernels.parallelize"
            )
        if deterministic is None:
            deterministic = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
        window = (sliding_window - 1, 0) if isinstance(sliding_window, int) else sliding_window or (-1, -1)
        options = read_options(q, k, dropout, softmax_scale, True, window, None, deterministic)
    key_mask = uncompiled(_key_mask)(attention_mask, k, grid)
    sharding = Sharding.contiguous(q.shape[1] * grid.world, grid)
    options |= {"cu_seqlens": documents, "key_mask": key_mask, "softcap": softcap, "sinks": s_aux}
    return attention(q, k, v, sharding=sharding, **options)


def _key_mask(padding: Tensor | None, key: Tensor, grid: Grid) -> Tensor | None:
    """transformers drops the mask of a shard that has no padding, and all ranks must pass one if any does."""
    transport.use_gpu(grid, key.device)
    facts, remedy = {CALL: "transformers' flash attention"}, "Every rank of the group must run the model"
    if not any(has_one for (has_one,) in require_agreement(grid, facts, remedy, (padding is not None,))):
        return None
    return key.new_ones(key.shape[:2], dtype=torch.bool) if padding is None else padding.bool()
