"""The two functions that transformers calls: one builds a forward's masks, the other attends in each layer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.lost_sharding import refuse_torch_context_parallel
from cp_kernels.integrations.transformers.guard import guard_of
from cp_kernels.integrations.transformers.options import options_of
from cp_kernels.runtime.padding import PaddedMask

# Tensors with which some models steer their attention, and that `attention` has no argument for.
_UNSUPPORTED = ("position_bias", "indices", "block_indices", "sinks", "head_mask")


@dataclass(frozen=True, eq=False)
class LayerMask:
    """Who sees whom, in place of a (queries x keys) tensor.

    Every layer hands its mask to its attention, so this is also how the sharding gets there. As an argument of the
    layer, it is still the right one when checkpointing recomputes the layer after another forward.
    """

    shape: tuple[int, int, int, int]  # of the tensor that it stands for
    key_mask: Tensor | PaddedMask | None = None
    causal: bool | None = None  # None until `build_mask` has learnt the layer's kind
    window: tuple[int, int] | None = None
    cu_seqlens: Tensor | None = None
    sharding: Sharding | None = None
    options: dict[str, Any] | None = None  # as given to `parallelize`

    ndim = 4  # so transformers takes it for a prepared mask, and hands it to `build_mask` as it is


def build_mask(**request: Any) -> LayerMask | Tensor:
    """A `LayerMask` for causal, windowed and full attention, and the tensor that SDPA would get for anything else."""
    given, config, size = request.get("attention_mask"), request.get("config"), request.get("local_size")
    # transformers allows SDPA to skip a mask only when nothing has been laid over the plain pattern.
    causal = request.get("allow_is_causal_skip", True)
    chunked = size is not None and size == getattr(config, "attention_chunk_size", None)
    plain = (causal or request.get("allow_is_bidirectional_skip", False)) and not chunked
    window = None if size is None else (size - 1, 0) if causal else (size, size)

    if isinstance(given, LayerMask):
        if given.causal is not None:  # generate() builds some masks ahead of the forward
            return given
        if not (plain and causal):
            raise NotImplementedError(
                "this model asks for a mask that is not causal or a causal sliding window (it is chunked, "
                "bidirectional or has an overlay), which cannot be split over ranks; run it without parallelize"
            )
        return replace(given, causal=True, window=window)

    length, offsets = request["q_length"], (request.get("q_offset", 0), request.get("kv_offset", 0))
    aligned = length == request["kv_length"] and all(not isinstance(at, Tensor) and at == 0 for at in offsets)
    if plain and aligned and (given is None or given.shape[1:] == (length,)):
        return LayerMask((request["batch_size"], 1, length, length), given, causal, window)

    from transformers.masking_utils import sdpa_mask

    return sdpa_mask(**{**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, tokens, head_dim) to (batch, tokens, heads, head_dim), and no attention weights."""
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} gives its attention {name}, which "cp_triton" cannot apply; '
                "use another attn_implementation, without parallelize"
            )
    is_sharded = isinstance(attention_mask, LayerMask) and attention_mask.sharding is not None
    if (guard := guard_of(module)) is not None:
        guard.attending(module, is_sharded)
    if not is_sharded:
        refuse_torch_context_parallel()
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options: dict[str, Any]
    if isinstance(attention_mask, LayerMask):
        options = _options(attention_mask, module)
    elif attention_mask is not None:
        options = _dense_options(attention_mask[..., : key.shape[1]], query)
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = {"causal": bool(causal and query.shape[1] > 1)}  # one query is a decoding step, and sees its cache
    options = {**options_of(module), **options}
    return attention(query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout, **options), None


def _options(mask: LayerMask, module: nn.Module) -> dict[str, Any]:
    if mask.causal is None:
        raise NotImplementedError(
            f"{type(module).__name__} got a mask that did not go through transformers' mask interface, so its "
            "pattern is unknown; run this model without parallelize"
        )
    return {
        "sharding": mask.sharding,
        "causal": mask.causal,
        "window": mask.window,
        "cu_seqlens": mask.cu_seqlens,
        "key_mask": mask.key_mask,
        **(mask.options or {}),
    }


def _dense_options(mask: Tensor, query: Tensor) -> dict[str, Any]:
    """From a bool or additive (batch, 1 or heads, 1 or queries, keys)."""
    if mask.shape[2] == 1:
        return {"key_mask": mask[:, :, 0]}
    return {"bias": torch.where(mask, query.new_zeros(()), -torch.inf) if mask.dtype == torch.bool else mask}
