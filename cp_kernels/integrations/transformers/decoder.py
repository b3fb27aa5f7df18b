"""Where a sharded call's tokens enter the decoder, and where they leave it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers import support
from cp_kernels.integrations.transformers.architecture import by_name
from cp_kernels.integrations.transformers.batch import KEYWORD
from cp_kernels.integrations.transformers.generation import caching
from cp_kernels.integrations.transformers.generation.cache import (
    CACHE_NAMES,
    cache_in,
    length_of,
    ownership_of,
    renew_ownership,
)
from cp_kernels.integrations.transformers.generation.decoding import Decoding, NextPrompt, is_worth_splitting
from cp_kernels.integrations.transformers.generation.prefix import Prefix
from cp_kernels.integrations.transformers.inputs import Tokens, plan_batch, read_tokens, split_inputs, tokens_in
from cp_kernels.integrations.transformers.outputs import decoder_output
from cp_kernels.integrations.transformers.rotary import share_rotary_tables
from cp_kernels.integrations.transformers.state import Caching, CallState
from cp_kernels.model.call import Arguments
from cp_kernels.model.compat import all_tensors
from cp_kernels.model.inputs import require_same_inputs
from cp_kernels.sharded_tensor.steps import to_whole


def enter(call: CallState, decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return the decoder's arguments for this rank."""
    adapter, grid = call.adapter, call.parallelism.grid
    names, is_composite = adapter.decoder_names, adapter.architecture.is_composite
    inputs = by_name(names, args, kwargs)
    support.check_direct_call(call.root, call.parallelism)
    if call.has_shards and call.starts_outside:  # from a tower, or from code of the user's
        inputs = {name: _whole(value) for name, value in inputs.items()}
    support.check_call(adapter, decoder, inputs, names if is_composite else None)
    if not call.knows_head:
        call.read_cache_options(decoder, inputs)
    call.decoder_as_tuple = call.starts_outside and inputs.get("return_dict") is False and not call.knows_head
    is_compared = not call.starts_outside or is_composite or torch.compiler.is_compiling()
    if not (is_compared or any(tokens_in(inputs) is given for given in call.given_tokens)):  # a subclass made them
        require_same_inputs(grid, inputs, adapter.advice)
    if adapter.has_dynamic_rope:
        share_rotary_tables(call.parallelism, decoder)
    if "logits_to_keep" in inputs:  # a decoder that drops tokens early would drop them from this rank's
        inputs["logits_to_keep"] = 0
    cache = cache_in(inputs)
    inputs = {name: value for name, value in inputs.items() if name not in CACHE_NAMES}
    if isinstance(cache, Prefix) and call.score is None:
        call.prefix, call.repeated, call.caching = cache, cache.get_seq_length(), Caching.WITHHELD
        inputs, cache = cache.extend(inputs, decoder, all_tensors(call.parallelism.modules())), None
    given, call.batch, call.ownership = inputs, None, ownership_of(cache)
    if call.ownership is None:
        inputs, cache = _split(call, decoder, inputs, cache)
        if call.caching is Caching.WITHHELD and call.prefix is None and _can_repeat(call, given):
            call.prefix = Prefix(given, all_tensors(call.parallelism.modules()))
    else:
        caching.check_continuation(call.ownership, grid)
        call.ownership = renew_ownership(cache, call.ownership)
        inputs = _continue(call, decoder, inputs, cache)
    if call.ownership is not None:
        inputs[adapter.cache_name], call.ownership.is_open = cache, True
        if call.batch is None:
            call.decoding = Decoding(call.ownership, length_of(cache) + tokens_in(inputs).shape[1])
    if adapter.cache_name is not None or "use_cache" in names:
        inputs["use_cache"] = call.ownership is not None
    if call.fused is not None:
        call.fused.fill(call.batch)
    return (), {**inputs, "return_dict": True} if adapter.takes_keywords else inputs


def _can_repeat(call: CallState, inputs: dict[str, Any]) -> bool:
    architecture, batch = call.adapter.architecture, call.batch
    if torch.compiler.is_compiling() or architecture.is_composite or not (architecture.is_causal and call.knows_head):
        return False
    has_documents = batch is not None and batch.documents is not None and len(batch.documents) > 2
    return not has_documents and Prefix.can_hold(inputs)


def _whole(value: Any) -> Any:
    if type(value) is list:
        return [_whole(part) for part in value]
    return to_whole(value) if isinstance(value, Tensor) and value.is_floating_point() else value


def leave(call: CallState, decoder: nn.Module, output: Any) -> Any:
    """Return the decoder's output, whole but for the hidden states of a head that runs on this rank's tokens."""
    close(call)
    if not isinstance(output, ModelOutput):  # of a forward of the user's, which has run on sharded tensors
        return output
    fields = dict(output.items())
    if call.batch is not None and not (call.tracked or call.local_head):
        call.use_shared_stream(fields)
    fields = {name: decoder_output(name, value, call) for name, value in fields.items()}
    if call.repeated:
        fields = tree_map_only(Tensor, lambda x: x[..., call.repeated :, :], fields)
    output = type(output)(**fields)
    if call.batch is not None and call.tracked and call.local_head:
        call.use_own_stream()
    return output.to_tuple() if call.decoder_as_tuple else output


def close(call: CallState) -> None:
    if call.ownership is not None:
        call.ownership.is_open = False
    call.is_split, call.decoding = False, None


def _split(call: CallState, decoder: PreTrainedModel, inputs: dict[str, Any], cache: Any) -> tuple[dict[str, Any], Any]:
    """The inputs for this rank, and the cache to fill. With fewer tokens than ranks, each runs them all."""
    caching.check_given(cache)
    architecture, grid = call.adapter.architecture, call.parallelism.layer_grid
    tokens = read_tokens(inputs, call.may_jump)
    if architecture.has_mixers:
        support.check_documents(inputs, tokens)
    if call.caching is Caching.KEPT:
        can_cache = call.adapter.cache_name is not None and architecture.is_causal and call.adapter.can_cache
        cache = caching.cache_to_fill(cache, decoder, tokens, call, can_cache)
    if tokens.length >= grid.world:
        call.batch = plan_batch(tokens, call, decoder.config, cache is not None)
    if cache is not None:
        call.ownership = caching.start(cache, grid, call.batch)
    return inputs if call.batch is None else _on_this_rank(call, inputs, tokens), cache


def _continue(call: CallState, decoder: PreTrainedModel, inputs: dict[str, Any], cache: Any) -> dict[str, Any]:
    """The inputs of a call on a sharded cache. Another long prompt is split. Each rank runs all of a few tokens."""
    cached = length_of(cache)
    new, padding, adapter = tokens_in(inputs), inputs.get("attention_mask"), call.adapter
    (rows, length), world = new.shape[:2], call.parallelism.grid.world
    is_plain = padding is None or (isinstance(padding, Tensor) and padding.shape == (rows, cached + length))
    # Mixers would need their states, and a layer that attends within chunks its place in them.
    needs_past = adapter.architecture.has_mixers or getattr(decoder.config, "attention_chunk_size", None)
    can_split = is_plain and adapter.is_surveyed and not (needs_past or torch.is_grad_enabled())
    if not (can_split and is_worth_splitting(length, cached, world)):
        return inputs
    tokens = read_tokens({**inputs, "attention_mask": None, "position_ids": None, "cu_seq_lens_q": None}, False)
    call.batch = plan_batch(tokens, call, decoder.config, cached=True)
    call.ownership.add_prompt(call.batch, cached)
    call.decoding = NextPrompt(call.ownership, cache, None if padding is None else padding.to(new.device, torch.bool))
    if inputs.get("position_ids") is None and not call.tracked:
        inputs = {**inputs, "position_ids": torch.arange(cached, cached + length, device=new.device)[None]}
    return _on_this_rank(call, inputs, tokens)


def _on_this_rank(call: CallState, inputs: dict[str, Any], tokens: Tokens) -> dict[str, Any]:
    architecture, call.is_split = call.adapter.architecture, True
    if not call.tracked:
        call.use_own_stream()
        inputs = split_inputs(inputs, tokens, call.batch, call.zero)
    elif torch.compiler.is_compiling():
        inputs["inputs_embeds" if inputs.get("input_ids") is None else "input_ids"] = tokens_in(inputs) + call.zero
    if call.tracked and call.decoding is None and _would_look_for_documents(inputs, tokens, call):
        inputs["attention_mask"] = torch.ones(tokens.rows, tokens.length, dtype=torch.bool, device=tokens.device)
    if (call.tracked and call.adapter.takes_keywords) or architecture.has_mixers:
        inputs[KEYWORD] = call.batch
    return inputs


def _would_look_for_documents(inputs: dict[str, Any], tokens: Tokens, call: CallState) -> bool:
    """Whether the decoder, given no mask, would cut a text at its jumps, or break a graph to find that it has none."""
    positions = inputs.get("position_ids")
    if inputs.get("attention_mask") is not None or "attention_mask" not in call.adapter.decoder_names:
        return False
    if torch.compiler.is_compiling():
        return positions is None
    return call.may_jump and positions is not None and positions.ndim == 2 and bool((positions.diff() > 1).any())
