"""The hooks around a decoder, which compare the ranks, split its inputs and gather its outputs."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.call_check import check_forward, end_forward
from cp_kernels.integrations.fsdp import reduce_the_same_parameters
from cp_kernels.integrations.generators import fork_generators, join_generators
from cp_kernels.integrations.gradients import model_input, model_output, warn_if_averaged
from cp_kernels.integrations.state import Parallelism, parallelism_of
from cp_kernels.integrations.transformers import support
from cp_kernels.integrations.transformers.architecture import Architecture, by_name, parameter_names
from cp_kernels.integrations.transformers.batch import KEYWORD
from cp_kernels.integrations.transformers.call import Arguments, Caching, ModelCall
from cp_kernels.integrations.transformers.generation import caching
from cp_kernels.integrations.transformers.generation.cache import (
    CACHE_NAMES,
    WITHHELD,
    cache_in,
    length_of,
    ownership_of,
)
from cp_kernels.integrations.transformers.generation.decoding import Decoding
from cp_kernels.integrations.transformers.guard import Guard
from cp_kernels.integrations.transformers.hybrid.mixers import place_mixers
from cp_kernels.integrations.transformers.inputs import plan_batch, read_tokens, split_inputs, tokens_in
from cp_kernels.integrations.transformers.outputs import decoder_output
from cp_kernels.integrations.transformers.whole_length import WholeLength
from cp_kernels.integrations.weights import synchronize_weights


class _WeakModule:
    """In a model's deep copy it refers to the copy."""

    def __init__(self, module: nn.Module | None) -> None:
        self._reference = None if module is None else weakref.ref(module)

    def __call__(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeakModule, (self(),)


class DecoderHooks:
    """Keeps no module alive, and a deep copy of the model gets hooks that serve the copy."""

    def __init__(self, parallelism: Parallelism, model: nn.Module, decoder: nn.Module) -> None:
        self.parallelism = parallelism
        self.architecture = Architecture.of(model, decoder)
        self.names = parameter_names(decoder)
        self.cache_name = next((name for name in CACHE_NAMES if name in self.names), None)
        self.model, self.decoder = _WeakModule(model), _WeakModule(decoder)
        self.guard, self.whole_length = Guard(), WholeLength()
        self.guard.place(decoder)
        # Set only while the decoder runs. No layer reads it, since a layer may be recomputed later.
        self.call: ModelCall | None = None
        self.outermost = False

    def enter(self, decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._close()  # after an interrupt
        if not self.parallelism.active:
            if (call := kwargs.get("cp_call")) is None:
                return None
            call.reached_decoder = True  # for `log_probs`
            return args, {name: value for name, value in kwargs.items() if name != "cp_call"}
        inputs = by_name(self.names, args, kwargs)
        call = inputs.pop("cp_call", None)
        self.outermost = call is None
        if call is None:
            support.check_direct_call(decoder, self.parallelism)
            call = ModelCall(decoder, inputs, None, is_root=parallelism_of(decoder) is not None)
        self.join(call, ())  # in case the model calls its decoder twice
        if call.checked is None or not self.architecture.is_composite:
            inputs = self.check(decoder, inputs, call)  # first, so that what follows refuses on every rank or on none
        support.check_call(decoder, inputs, self.names if self.architecture.is_composite else None)
        warn_if_averaged(decoder, self.parallelism)
        if "logits_to_keep" in inputs:  # a decoder that drops tokens early would drop them from this rank's
            inputs["logits_to_keep"] = 0
        cache = cache_in(inputs)
        inputs = {name: value for name, value in inputs.items() if name not in CACHE_NAMES}
        if (ownership := ownership_of(cache)) is None:
            inputs, cache = self._split(decoder, inputs, cache, call)
        else:
            caching.check_continuation(ownership, self.parallelism.grid)
            call.ownership = ownership
        if call.ownership is not None:
            inputs[str(self.cache_name)], call.ownership.is_open = cache, True
            if call.batch is None:
                self.guard.decoding = Decoding(call.ownership, length_of(cache) + tokens_in(inputs).shape[1])
        if self.cache_name is not None or "use_cache" in self.names:
            inputs["use_cache"] = call.ownership is not None
        if call.fused is not None:
            call.fused.fill(call.batch)
        call.reached_decoder = True
        self.guard.keys.take()  # left by a call that raised
        self.call = self.whole_length.call = call
        return (), {**inputs, "return_dict": True}

    def leave(self, decoder: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call = self.call
        self._close()
        if self.parallelism.active and (call is None or call.batch is None or output is None):
            end_forward(self.parallelism.grid)  # there is no join to do it
        if call is not None and not call.local_head:  # a head on all tokens must draw alike on all ranks
            self.join(call, output)
        if call is None or output is None:  # unsharded, or the forward raised
            return None
        fields = dict(output.items())
        if call.batch is not None and self.architecture.splits_at_layers:
            support.check_split(decoder, fields, call.batch)
        fields = {name: decoder_output(name, value, call) for name, value in fields.items()}
        return self.finish(type(output), fields, call) if self.outermost else type(output)(**fields)

    def check(self, module: nn.Module, inputs: dict[str, Any], call: ModelCall) -> dict[str, Any]:
        """Compare the ranks. The inputs that it returns get whole gradients."""
        id(module)  # makes the compiler trace each model anew, so that the constant method runs for it
        self.prepare()
        compared = {**inputs, "labels": call.labels, "whether the loss is computed on shards": call.local_head}
        compared |= {"logits_to_keep": call.kept, "whether log_probs is called": call.wants_log_probs}
        compared |= {"whether a cache is kept": call.caching is Caching.KEPT}
        compared |= {"the cache's length": 0 if cache_in(inputs) is None else length_of(cache_in(inputs))}
        compared |= {} if call.fused is None else call.fused.whole
        call.checked = check_forward(self.parallelism, "transformers", module, compared)
        return {name: model_input(x, self.parallelism) if isinstance(x, Tensor) else x for name, x in inputs.items()}

    @torch.compiler.assume_constant_result
    def prepare(self) -> None:
        """The compiler runs this on the real model, rather than tracing it."""
        model, decoder = self.model(), self.decoder()
        assert decoder is not None, "it is running"
        model = decoder if model is None else model  # a user may keep only the decoder
        if self.parallelism.grid.world > 1:
            synchronize_weights(model, self.parallelism)
            reduce_the_same_parameters(model)
            self.guard.place(decoder)
        if self.architecture.has_mixers:
            place_mixers(decoder, self.guard)
        if not self.architecture.splits_at_layers:
            self.whole_length.follow_embedding_hooks(decoder)

    def join(self, call: ModelCall, output: Any) -> None:
        if call.forked:
            call.forked = False
            join_generators(self.parallelism, dict(output.items()) if isinstance(output, dict) else output)

    def finish(self, output_type: Any, fields: dict[str, Any], call: ModelCall) -> Any:
        if self.parallelism.active:
            fields = tree_map_only(Tensor, lambda x: model_output(x, self.parallelism), fields)
        if self.parallelism.active and call.caching is Caching.WITHHELD and self.cache_name is not None:
            fields = {**fields, self.cache_name: WITHHELD}
        output = output_type(**fields)
        return output.to_tuple() if call.as_tuple else output

    def _split(
        self, decoder: PreTrainedModel, inputs: dict[str, Any], cache: Any, call: ModelCall
    ) -> tuple[dict[str, Any], Any]:
        """The inputs for this rank, and the cache to fill. With fewer tokens than ranks, each runs them all."""
        assert call.checked is not None
        caching.check_given(cache)
        (zero, identity), grid, tokens = call.checked, self.parallelism.layer_grid, read_tokens(inputs)
        if self.architecture.has_mixers:
            support.check_documents(inputs, tokens)
        if call.caching is Caching.KEPT:
            can_cache = self.cache_name is not None and self.architecture.is_causal
            cache = caching.cache_to_fill(cache, decoder, tokens, call, can_cache)
        if tokens.length >= grid.world:
            call.batch = plan_batch(
                tokens, identity, self.parallelism, self.architecture, decoder.config, cache is not None
            )
        if cache is not None:
            call.ownership = caching.start(cache, grid, call.batch)
        if call.batch is None:
            return inputs, cache
        zero = zero + fork_generators(self.parallelism, tokens.device, decoder.training)
        call.forked = self.guard.sharded = True
        if not self.architecture.splits_at_layers:
            inputs = split_inputs(inputs, tokens, call.batch, zero)
        elif torch.compiler.is_compiling():  # so that it checks and forks first
            inputs["inputs_embeds" if inputs.get("input_ids") is None else "input_ids"] = tokens_in(inputs) + zero
        if self.architecture.splits_at_layers or self.architecture.has_mixers:
            inputs[KEYWORD] = call.batch
        return inputs, cache

    def _close(self) -> None:
        if self.call is not None and self.call.ownership is not None:
            self.call.ownership.is_open = False
        self.call = self.whole_length.call = self.guard.decoding = None
        self.guard.sharded = False
