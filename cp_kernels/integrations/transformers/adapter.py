"""The adapter of a transformers model: its entries, and the hooks inside its decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from cp_kernels.compat import assume_constant_result
from cp_kernels.integrations.transformers import architecture, compat, guard, support, whole_length
from cp_kernels.integrations.transformers.architecture import Architecture, parameter_names
from cp_kernels.integrations.transformers.call import ModelCall
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES
from cp_kernels.integrations.transformers.generation.caching import FollowUp
from cp_kernels.integrations.transformers.generation.generate import generate
from cp_kernels.integrations.transformers.head.fused_heads import is_liger
from cp_kernels.integrations.transformers.head.loss import causal_lm_loss
from cp_kernels.integrations.transformers.hybrid.mixers import place_mixers
from cp_kernels.integrations.transformers.layers import enter_layer
from cp_kernels.model.adapter import Adapter, attach, detach
from cp_kernels.model.hosts import Settings
from cp_kernels.model.inputs import ALONE
from cp_kernels.model.parallelize import plan
from cp_kernels.model.state import BACKEND, Parallelism, parallelism_of, parallelized_in
from cp_kernels.patches import Patches, Ref

_MARK = "_cp_is_split"  # on the decoder, which several models may share


def parallelize_model(model: PreTrainedModel, settings: Settings) -> None:
    parallelism, _ = plan(settings, *architecture.fewest_heads(model.config))
    compat.MODELS.require()
    decoder = architecture.decoder_of(model)
    if parallelism_of(model) is None:
        if any(map(parallelism_of, model.modules())) or _MARK in vars(decoder):
            raise ValueError(
                "this model shares its decoder with one that is parallelized; parallelize only one of them"
            )
        support.check_model(model, decoder)
    detach(model)
    adapter, patches = TransformersAdapter(model, decoder, parallelism), parallelism.patches
    adapter.attending(model).set_attn_implementation(BACKEND)
    attach(model, parallelism, adapter)
    patches.set(decoder, _MARK, True)
    if isinstance(model, GenerationMixin):
        patches.set(model, "generate", partial(generate, parallelism, vars(model).get("generate")))
        if "loss_function" in architecture.names_used_by(model) and model.loss_function is ForCausalLMLoss:
            compat.set_loss_function(model, patches, causal_lm_loss)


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
        self._implementation = compat.attention_implementation(self.attending(model).config)
        self.wants_logits = self.generating = False
        self.follow_up = FollowUp()
        if hasattr(decoder.config, "use_cache"):  # as in a sharded run; with a cache, transformers ignores packing
            self.verified_with = (("use_cache", False),)

    def attending(self, model: Any) -> Any:
        """The part whose attention becomes ours."""
        return self._decoder() if self.architecture.is_composite else model

    def is_decoder(self, entry: nn.Module) -> bool:
        return isinstance(entry, self._decoder_type)

    def names_of(self, entry: nn.Module) -> list[str]:
        """Those of its forward's positional arguments."""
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
        whole_length.place(decoder, self.architecture.splits_at_layers, placed)
        if self.architecture.has_mixers:
            place_mixers(decoder, placed)
        for layer in architecture.layers(decoder) if self.architecture.splits_at_layers else ():
            placed.add_hooks(layer.register_forward_pre_hook(enter_layer, with_kwargs=True))

    def place_around_hooks(self, model: nn.Module, placed: Patches) -> None:
        if not self.architecture.splits_at_layers:
            whole_length.place_around_embedding(self._decoder(), placed)

    def remove(self, model: nn.Module) -> None:
        if compat.attention_implementation(self.attending(model).config) == BACKEND:
            self.attending(model).set_attn_implementation(self._implementation)

    def is_known(self, module: nn.Module) -> bool:
        """LayerDrop and stochastic depth draw for a whole layer or row."""
        drops_paths = getattr(module, "layerdrop", 0) or "DropPath" in type(module).__name__
        return not drops_paths and super().is_known(module)

    @assume_constant_result
    def is_liger(self) -> bool:
        """Trainer patches the forward only when training starts."""
        model = self.parallelism.model()
        return model is not None and is_liger(model)


@contextmanager
def returning_logits(model: nn.Module) -> Iterator[None]:
    """Inside, a call with labels returns whole logits too, as the unsharded model does."""
    with Patches() as patches:
        for _, parallelism in parallelized_in(model, "parallelize"):
            patches.set(parallelism.adapter, "wants_logits", True)
        yield
