"""The adapter of a transformers model: its entries, and the hooks inside its decoder."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from cp_kernels.compat import assume_constant_result
from cp_kernels.integrations.transformers import architecture, compat, guard, layers, rotary, support
from cp_kernels.integrations.transformers.architecture import Architecture, parameter_names
from cp_kernels.integrations.transformers.as_module import ModuleAdapter
from cp_kernels.integrations.transformers.call import ModelCall
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES
from cp_kernels.integrations.transformers.generation.generate import generate
from cp_kernels.integrations.transformers.head.fused_heads import is_liger
from cp_kernels.integrations.transformers.head.loss import causal_lm_loss
from cp_kernels.integrations.transformers.hybrid.mixers import place_mixers
from cp_kernels.model.adapter import Adapter, attach, detach
from cp_kernels.model.blocks import innermost_blocks
from cp_kernels.model.compat import global_hooks, hooks_on
from cp_kernels.model.generic import SplitFirst
from cp_kernels.model.hosts import Settings
from cp_kernels.model.inputs import ALONE
from cp_kernels.model.parallelize import parallelize_module, plan
from cp_kernels.model.state import BACKEND, Parallelism, parallelism_of, parallelized_in
from cp_kernels.patches import Patches, Ref
from cp_kernels.sharded_tensor.tensor import ACTIVATION

_MARK = "_cp_is_split"  # on the decoder, which several models may share


def parallelize_model(model: PreTrainedModel, settings: Settings) -> None:
    compat.MODELS.require()
    decoder = architecture.decoder_of(model)
    if parallelism_of(model) is None and (any(map(parallelism_of, model.modules())) or _MARK in vars(decoder)):
        raise ValueError("this model shares its decoder with one that is parallelized; parallelize only one of them")
    if reason := "tokens= was given" if settings.tokens else support.why_not_a_decoder(model, decoder):
        _parallelize_as_a_module(model, settings, reason)
        return
    parallelism, _ = plan(settings, *architecture.fewest_heads(model.config))
    detach(model)
    if support.why_not_a_decoder(model, decoder):  # a function has been registered for its stock attention
        parallelize_model(model, settings)
        return
    adapter, patches = TransformersAdapter(model, decoder, parallelism), parallelism.patches
    adapter.attend_with(model, BACKEND)
    attach(model, parallelism, adapter)
    patches.set(decoder, _MARK, True)
    _patch_generate(model, parallelism)
    uses_its_loss = isinstance(model, GenerationMixin) and "loss_function" in architecture.names_used_by(model)
    if uses_its_loss and model.loss_function is ForCausalLMLoss:
        compat.set_loss_function(model, patches, causal_lm_loss)


def _parallelize_as_a_module(model: PreTrainedModel, settings: Settings, reason: str) -> None:
    if settings.shard_generation:
        raise NotImplementedError(
            f"{type(model).__name__} cannot generate from a sharded cache: {reason}. Leave shard_generation out"
        )
    if refusal := None if settings.tokens else support.why_not_a_module(model, reason):
        raise NotImplementedError(
            f"{type(model).__name__} cannot be split over ranks: {refusal}. Run it without parallelize"
        )
    _patch_generate(model, parallelize_module(model, settings, ModuleAdapter))


def _patch_generate(model: PreTrainedModel, parallelism: Parallelism) -> None:
    if isinstance(model, GenerationMixin):
        parallelism.patches.set(model, "generate", partial(generate, parallelism, vars(model).get("generate")))


class TransformersAdapter(Adapter):
    package = "transformers"
    advice = (
        "All ranks of a context-parallel group must pass the same whole batch: give them one sampler (a "
        "DistributedSampler with the data-parallel rank and size), or use cp_kernels.broadcast. Trainer gives each its "
        f"own unless you call cp_kernels.parallelize(trainer). {ALONE}"
    )

    def __init__(self, model: PreTrainedModel, decoder: PreTrainedModel, parallelism: Parallelism) -> None:
        self.parallelism, self._decoder = parallelism, Ref(decoder)
        self.architecture = Architecture.of(model, decoder)
        self._names = [(type(entry), parameter_names(entry)) for entry in self.entries(model)]
        self.decoder_names = parameter_names(decoder)
        self.decoder_config, self._decoder_type = decoder.config, type(decoder)
        self.cache_name = next((name for name in CACHE_NAMES if name in self.decoder_names), None)
        self.has_dynamic_rope = bool(architecture.dynamic_rotaries(decoder))
        self.implementation = compat.attention_implementation(self.attending(model).config)  # the stock one
        self.is_flash = "flash" in (self.implementation or "")
        self.takes_keywords = _takes_keywords(decoder)
        self.is_surveyed = support.is_surveyed(model, decoder)
        self.has_towers = bool(architecture.towers(model, decoder))
        self.can_cache = self._knows_decoder = self._knows_head = True
        self._unknown_entries: list[type] = []
        self.placement = layers.Placement()
        self.wants_logits = self.generating = False

    def attending(self, model: Any) -> Any:
        """Return the part whose attention becomes ours."""
        return self._decoder() if self.architecture.is_composite else model

    def attend_with(self, model: nn.Module, implementation: str | None) -> None:
        """Set it, also in layers that were copied with their config, as by PEFT's `layer_replication`."""
        self.attending(model).set_attn_implementation(implementation)
        for module in architecture.attentions(self.attending(model)):
            if type(config := vars(module).get("config")) is type(self.decoder_config):
                compat.set_attention_implementation(config, implementation)

    def is_decoder(self, entry: nn.Module) -> bool:
        return isinstance(entry, self._decoder_type)

    def names_of(self, entry: nn.Module) -> list[str]:
        """Return the names of its forward's positional arguments."""
        return next(iter([names for kind, names in self._names if isinstance(entry, kind)]))

    def entries(self, model: nn.Module) -> list[nn.Module]:
        decoder: Any = self._decoder()
        with_towers = architecture.models_around(model, decoder) if self.architecture.is_composite else []
        return list(dict.fromkeys([model, *with_towers, decoder]))

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall:
        return ModelCall(self, root, sharded, args, kwargs)

    def place(self, model: nn.Module, placed: Patches) -> None:
        decoder = self._decoder()
        assert decoder is not None, "the model holds it"
        guard.place(decoder, placed)
        if self.architecture.has_mixers:
            place_mixers(decoder, placed)
        for tower in architecture.towers(model, decoder):
            for block in innermost_blocks(tower):
                placed.add_hooks(block.register_forward_pre_hook(SplitFirst(self.parallelism, None), with_kwargs=True))

    def place_around_hooks(self, model: nn.Module, touched: set[nn.Module], placed: Patches) -> None:
        decoder = self._decoder()
        assert decoder is not None, "the model holds it"
        inner = {part for each in (decoder, *architecture.towers(model, decoder)) for part in each.modules()}
        head = [module for module in model.modules() if module not in inner]
        hooks = (hook for module in (*head, decoder) if module is not model for hook in hooks_on(module))
        self._knows_head = all(map(self.is_known, head)) and all(map(self.is_known_hook, [*hooks, *global_hooks()]))
        self._knows_head &= self.is_known(decoder)
        self._knows_decoder = self._knows_head and decoder not in touched and not self.architecture.needs_whole
        self._unknown_entries = [type(entry) for entry in self.entries(model) if not self.is_known(entry)]
        self.placement = layers.Placement()
        self.can_cache = touched.isdisjoint(architecture.mixers(decoder))
        for embedding in architecture.token_embeddings(decoder) if touched else ():
            placed.add_hooks(embedding.register_forward_hook(_mark_activation))
        if self._knows_decoder:
            rotary.place(decoder, placed)
        else:
            layers.place(decoder, touched, self.placement, placed)

    def uses_sharded_tensors(self) -> bool:
        return self.has_towers or not self._knows_decoder

    @assume_constant_result
    def verdicts(self, root: type) -> tuple[bool, bool, bool]:
        """Return whether the decoder runs on sharded tensors, and whether the head and the root's forward are known."""
        return not self._knows_decoder, self._knows_head, root not in self._unknown_entries

    def verified_with(self, model: nn.Module) -> dict[str, Any]:
        """Return the arguments that switch the cache off, with which transformers would ignore packing."""
        return {"use_cache": False} if hasattr(self.decoder_config, "use_cache") and _takes_keywords(model) else {}

    def as_stock(self, model: nn.Module, patches: Patches) -> None:
        self.attend_with(model, "sdpa" if self.implementation == BACKEND else self.implementation)
        patches.on_undo(partial(self.attend_with, model, BACKEND))

    @assume_constant_result
    def has_replaced_attention(self) -> bool:
        return support.is_own_attention(self.implementation)

    @assume_constant_result
    def drops_its_cache(self) -> bool:
        decoder: Any = self._decoder()
        return decoder.training and getattr(decoder, "gradient_checkpointing", False)

    def remove(self, model: nn.Module) -> None:
        if compat.attention_implementation(self.attending(model).config) == BACKEND:
            self.attend_with(model, self.implementation)

    def is_known(self, module: nn.Module) -> bool:
        """Return whether it may run on plain rows. LayerDrop and stochastic depth may not: they draw for whole rows."""
        drops_paths = getattr(module, "layerdrop", 0) or "DropPath" in type(module).__name__
        package = type(module).__module__
        is_surveyed = self.is_surveyed or not package.startswith("transformers.models.")
        is_from_the_hub = hasattr(module, "kernel_layer_name") and package.startswith("transformers.")  # `use_kernels`
        is_known = super().is_known(module) or (is_from_the_hub and compat.is_hub_kernel(vars(module).get("forward")))
        return is_known and is_surveyed and not (drops_paths or architecture.counts_tokens(module))

    def is_known_hook(self, hook: Callable[..., Any]) -> bool:
        """Return whether it may run on plain rows. NEFTune's may not: it scales by the length."""
        return super().is_known_hook(hook) and "neftune" not in getattr(hook, "__name__", "")

    def mixes_tokens(self, module: nn.Module) -> bool:
        """Return whether it needs all tokens. A mixer's convolution does not count: it is split by its channels."""
        is_a_mixers = isinstance(module, nn.Conv1d) and self.architecture.has_mixers and module.groups > 1
        return super().mixes_tokens(module) and not is_a_mixers

    @assume_constant_result
    def is_liger(self) -> bool:
        """Return whether the forward is Liger's now. Trainer patches it only when training starts."""
        model = self.parallelism.model()
        return model is not None and is_liger(model)


def _mark_activation(embedding: nn.Module, args: Any, output: Any) -> None:
    """Mark the embedding's output as an activation, since `enable_input_require_grads` makes a leaf of it."""
    if not torch.compiler.is_compiling():
        vars(output)[ACTIVATION] = True


def _takes_keywords(module: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())


@contextmanager
def returning_logits(model: nn.Module) -> Iterator[None]:
    """Inside, a call with labels returns whole logits too, as the unsharded model does."""
    with Patches() as patches:
        for _, parallelism in parallelized_in(model, "parallelize"):
            patches.set(parallelism.adapter, "wants_logits", True)
        yield
