"""The two functions that transformers calls: one builds a forward's masks, the other attends in each layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.api.attention import attention
from cp_kernels.api.sdpa_mask import Whole, translate
from cp_kernels.integrations.transformers import guard
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.integrations.transformers.state import current_call
from cp_kernels.model.lost_sharding import refuse_torch_context_parallel
from cp_kernels.model.state import BACKEND
from cp_kernels.runtime.padding import PaddedMask, read_states
from cp_kernels.sharded_tensor import Wrapper
from cp_kernels.sharded_tensor.rules import attention as rules
from cp_kernels.sharded_tensor.steps import from_rows, to_rows

# Tensors with which some models steer their attention, and that `attention` has no argument for.
UNSUPPORTED = ("position_bias", "indices", "block_indices", "sinks", "head_mask")


def build_mask(**request: Any) -> LayerMask | Tensor:
    """A `LayerMask` for causal, windowed and full attention, and for any mask that will be split.

    Anything else is the tensor that SDPA would get.
    """
    given, config, size = request.get("attention_mask"), request.get("config"), request.get("local_size")
    # transformers allows SDPA to skip a mask only when nothing has been laid over the plain pattern.
    causal = request.get("allow_is_causal_skip", True)
    chunked = size is not None and size == getattr(config, "attention_chunk_size", None)
    plain = (causal or request.get("allow_is_bidirectional_skip", False)) and not chunked
    window = None if size is None else (size - 1, 0) if causal else (size, size)

    if isinstance(given, LayerMask):
        if given.causal is not None:  # generate() builds some masks ahead of the forward
            return given
        if not plain:
            raise NotImplementedError(
                "this model asks for a mask that is not causal, bidirectional or a sliding window, and builds it from "
                "only this rank's tokens; run it without parallelize"
            )
        return replace(given, causal=causal, window=window)

    length, offsets = request["q_length"], (request.get("q_offset", 0), request.get("kv_offset", 0))
    aligned = length == request["kv_length"] and all(not isinstance(at, Tensor) and at == 0 for at in offsets)
    if plain and causal and not aligned and (call := current_call()) is not None and call.decoding is not None:
        shape = request["batch_size"], 1, length, request["kv_length"]
        if (known := call.decoding.causal_mask(shape, window, given, request.get("device", "cpu"))) is not None:
            return known
    will_be_split = _is_for_splitting(config)
    if (plain or will_be_split) and aligned and (given is None or given.shape[1:] == (length,)):
        rows = request["batch_size"]
        key_mask = PaddedMask(given, read_states(given)) if will_be_split and given is not None else given
        mask = LayerMask((rows, 1, length, length), request.get("device", "cpu"), key_mask, causal=False)
        if plain:
            return replace(mask, causal=causal, window=window)
        from cp_kernels.integrations.transformers.patterns import patterns_of  # imports the compiler

        return replace(mask, patterns=patterns_of(request["mask_function"], rows, length))

    from transformers.masking_utils import sdpa_mask

    return sdpa_mask(**{**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _is_for_splitting(config: Any) -> bool:
    """Whether a mask for this configuration is made for the whole sequence, and then split."""
    call = current_call()
    if call is None or not call.sharded or config is not call.adapter.decoder_config:
        return False
    return call.tracked or (call.starts_outside and call.adapter.architecture.is_composite)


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
    for name in UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} gives its attention {name}, which "cp_triton" cannot apply; '
                "use another attn_implementation, without parallelize"
            )
    is_sharded = isinstance(attention_mask, LayerMask) and attention_mask.sharding is not None
    guard.attending(module, is_sharded)
    if not is_sharded:
        refuse_torch_context_parallel()
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    if (call := current_call()) is not None:
        options |= call.parallelism.options
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not causal and isinstance(attention_mask, LayerMask) and attention_mask.causal:
        attention_mask = _as_encoders(attention_mask, "sdpa" if call is None else call.adapter.implementation)
    if not is_sharded and (isinstance(query, Wrapper) or isinstance(key, Wrapper) or isinstance(value, Wrapper)):
        return _attend_on_shards(query, key, value, attention_mask, causal, options).transpose(1, 2), None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if call is not None and call.decoding is not None:
        return call.decoding.attend(query, key, value, attention_mask, options), None
    if isinstance(attention_mask, LayerMask):
        if attention_mask.like is not None:
            return _attend_between_shards(attention_mask, module, query, key, value, options), None
        return _attend_by(attention_mask, module, query, key, value, options), None
    if attention_mask is not None:
        options |= translate(attention_mask[..., : key.shape[1]], Whole(query.shape[1]), Whole(key.shape[1]))
    else:
        options["causal"] = bool(causal and query.shape[1] > 1)  # one query is a decoding step, and sees its cache
    return attention(query, key, value, **options), None


def _as_encoders(mask: LayerMask, implementation: str | None) -> LayerMask:
    """Return a causal mask as that stock implementation applies it in an attention whose `is_causal` is off.

    flash-attn follows the flag. SDPA does where transformers builds it no mask. The others follow the mask.
    """
    length = mask.shape[3] if mask.sharding is None else mask.sharding.length
    if "flash" in (implementation or ""):
        return replace(mask, causal=False, window=mask.window and (mask.window[0], mask.window[0]))
    has_documents = mask.patterns or (mask.cu_seqlens is not None and len(mask.cu_seqlens) > mask.rows + 1)
    has_window = mask.window is not None and length > mask.window[0]
    if implementation not in ("sdpa", BACKEND) or has_documents or has_window:
        return mask
    padding = mask.padding if mask.sharding is None else mask.whole_padding
    return mask if padding is not None and not padding.all() else replace(mask, causal=False, window=None)


def _attend_on_shards(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, options: dict[str, Any]
) -> Any:
    """For sharded tensors that no layer has split a mask for: in a tower, or after a hook has replaced the mask."""
    if not isinstance(mask, LayerMask):
        return rules.attend(query, key, value, mask, causal=causal and mask is None, **options)
    if len(mask.patterns) > 1:
        return rules.attend(query, key, value, mask.dense(), **options)
    padding = None if mask.padding is None else mask.padding[:, None, None]
    pattern = {"causal": mask.causal, "window": mask.window, "mask": next(iter(mask.patterns), None)}
    return rules.attend(query, key, value, padding, **options, **pattern)


def _attend_between_shards(
    mask: LayerMask, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    """In a decoder on sharded tensors. Keys that another layer made may be plain rows here, or the reverse."""
    assert mask.sharding is not None
    length, rows = mask.sharding.length, mask.sharding.local_length
    query, key, value = [to_rows(x, 1, mask.like, rows) if x.shape[1] == length else x for x in (query, key, value)]
    out = _attend_by(mask, module, query, key, value, options)
    return from_rows(out, 1, mask.like) if mask.takes_shards else out


def _attend_by(
    mask: LayerMask, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    if mask.causal is None:
        raise NotImplementedError(
            f"{type(module).__name__} got a mask that did not go through transformers' mask interface, so its "
            "pattern is unknown; run this model without parallelize"
        )
    options = {**options, **(mask.options or {}), "sharding": mask.sharding, "cu_seqlens": mask.cu_seqlens}
    options |= {"causal": mask.causal, "window": mask.window}
    key_mask: Any = mask.key_mask
    if len(mask.patterns) <= 1:
        return attention(
            query, key, value, mask=mask.patterns[0] if mask.patterns else None, key_mask=key_mask, **options
        )
    # A `Mask` serves all rows of a call, so rows with their images or padding in other places go one by one.
    rows = zip(query.split(1), key.split(1), value.split(1), mask.patterns, strict=True)
    return torch.cat(
        [
            attention(q, k, v, mask=own, key_mask=_row(key_mask, row), **options)
            for row, (q, k, v, own) in enumerate(rows)
        ]
    )


def _row(key_mask: PaddedMask | None, row: int) -> Any:
    return None if key_mask is None else PaddedMask(*(x[row : row + 1] if len(x) > 1 else x for x in key_mask))
