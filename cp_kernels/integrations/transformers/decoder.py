"""Where a sharded call's tokens enter the decoder, and where they leave it."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from cp_kernels.integrations.transformers import support
from cp_kernels.integrations.transformers.architecture import by_name
from cp_kernels.integrations.transformers.batch import KEYWORD
from cp_kernels.integrations.transformers.generation import caching
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES, cache_in, length_of, ownership_of
from cp_kernels.integrations.transformers.generation.decoding import Decoding
from cp_kernels.integrations.transformers.inputs import plan_batch, read_tokens, split_inputs, tokens_in
from cp_kernels.integrations.transformers.outputs import decoder_output
from cp_kernels.integrations.transformers.state import Caching, CallState
from cp_kernels.integrations.transformers.whole_length import share_rotary_tables
from cp_kernels.model.call import Arguments
from cp_kernels.model.inputs import require_same_inputs


def enter(call: CallState, decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return the decoder's arguments for this rank."""
    adapter, grid = call.adapter, call.parallelism.grid
    names, is_composite = adapter.decoder_names, adapter.architecture.is_composite
    inputs = by_name(names, args, kwargs)
    support.check_direct_call(call.root, call.parallelism)
    support.check_call(decoder, inputs, names if is_composite else None)
    is_compared = not call.starts_outside or is_composite or torch.compiler.is_compiling()
    if not (is_compared or any(tokens_in(inputs) is given for given in call.given_tokens)):  # a subclass made them
        require_same_inputs(grid, inputs, adapter.advice)
    if adapter.has_dynamic_rope:
        share_rotary_tables(call.parallelism, decoder)
    if "logits_to_keep" in inputs:  # a decoder that drops tokens early would drop them from this rank's
        inputs["logits_to_keep"] = 0
    cache = cache_in(inputs)
    inputs = {name: value for name, value in inputs.items() if name not in CACHE_NAMES}
    call.batch, call.ownership = None, ownership_of(cache)
    if call.ownership is None:
        inputs, cache = _split(call, decoder, inputs, cache)
    else:
        caching.check_continuation(call.ownership, grid)
    if call.ownership is not None:
        inputs[adapter.cache_name], call.ownership.is_open = cache, True
        if call.batch is None:
            call.decoding = Decoding(call.ownership, length_of(cache) + tokens_in(inputs).shape[1])
    if adapter.cache_name is not None or "use_cache" in names:
        inputs["use_cache"] = call.ownership is not None
    if call.fused is not None:
        call.fused.fill(call.batch)
    return (), {**inputs, "return_dict": True}


def leave(call: CallState, decoder: nn.Module, output: Any) -> Any:
    """Return the decoder's output, whole but for the hidden states of a head that runs on this rank's tokens."""
    close(call)
    fields = dict(output.items())
    if call.batch is not None:
        if not call.local_head:
            call.use_shared_stream(fields)
        if call.adapter.architecture.splits_at_layers:
            support.check_split(decoder, fields, call.batch)
    return type(output)(**{name: decoder_output(name, value, call) for name, value in fields.items()})


def close(call: CallState) -> None:
    if call.ownership is not None:
        call.ownership.is_open = False
    call.is_split, call.decoding = False, None


def _split(call: CallState, decoder: PreTrainedModel, inputs: dict[str, Any], cache: Any) -> tuple[dict[str, Any], Any]:
    """The inputs for this rank, and the cache to fill. With fewer tokens than ranks, each runs them all."""
    caching.check_given(cache)
    architecture, grid, tokens = call.adapter.architecture, call.parallelism.layer_grid, read_tokens(inputs)
    if architecture.has_mixers:
        support.check_documents(inputs, tokens)
    if call.caching is Caching.KEPT:
        can_cache = call.adapter.cache_name is not None and architecture.is_causal
        cache = caching.cache_to_fill(cache, decoder, tokens, call, can_cache)
    if tokens.length >= grid.world:
        call.batch = plan_batch(tokens, call.parallelism, architecture, decoder.config, cache is not None)
    if cache is not None:
        call.ownership = caching.start(cache, grid, call.batch)
    if call.batch is None:
        return inputs, cache
    call.use_own_stream(decoder)
    call.is_split = True
    if not architecture.splits_at_layers:
        inputs = split_inputs(inputs, tokens, call.batch, call.zero)
    elif torch.compiler.is_compiling():
        inputs["inputs_embeds" if inputs.get("input_ids") is None else "input_ids"] = tokens_in(inputs) + call.zero
    if architecture.splits_at_layers or architecture.has_mixers:
        inputs[KEYWORD] = call.batch
    return inputs, cache
