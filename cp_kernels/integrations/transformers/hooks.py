"""Placing the hooks that split a language model's tokens over the ranks.

The decoder's hooks split its inputs and gather its outputs, so any head on top computes what it would unsharded.
The exceptions are the language-modelling loss and log-probabilities: there the head runs on this rank's tokens.
What comes before the decoder, such as a vision tower, runs whole on every rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from cp_kernels.integrations.state import BACKEND, Parallelism, attach, parallelism_of
from cp_kernels.integrations.transformers import architecture, compat, support
from cp_kernels.integrations.transformers.decoder_hooks import DecoderHooks
from cp_kernels.integrations.transformers.generation.generate import generate
from cp_kernels.integrations.transformers.head.loss import causal_lm_loss
from cp_kernels.integrations.transformers.layers import MaskBuilders, enter_layer
from cp_kernels.integrations.transformers.model_hooks import ModelHooks
from cp_kernels.integrations.transformers.options import share_options
from cp_kernels.integrations.turns import Turns


def install(model: PreTrainedModel, parallelism: Parallelism) -> None:
    if existing := parallelism_of(model):
        vars(existing).update(vars(parallelism))  # the hooks are in place, and read it at each call
        share_options(model, existing)
        return
    compat.MODELS.require()
    compat.HOOKS.require()
    decoder = architecture.decoder_of(model)
    if any(parallelism_of(module) for module in model.modules()) or hasattr(decoder, "_cp_hooks"):
        raise ValueError("this model shares its decoder with one that is parallelized; parallelize only one of them")
    support.check_model(model, decoder)
    hooks = DecoderHooks(parallelism, model, decoder)
    outer = decoder._cp_hooks = ModelHooks(hooks, model)
    parts = hooks.architecture
    (decoder if parts.is_composite else model).set_attn_implementation(BACKEND)
    attach(model, parallelism)
    share_options(model, parallelism)

    turns = Turns()
    with turns.around(decoder):
        decoder.register_forward_pre_hook(hooks.enter, with_kwargs=True)
        decoder.register_forward_hook(hooks.leave, always_call=True)
    if model is not decoder:
        with turns.around(model):
            model.register_forward_pre_hook(outer.enter, with_kwargs=True)
            # Before FSDP's hook, which must see the outputs that backward will start from.
            model.register_forward_hook(outer.leave, with_kwargs=True, always_call=True, prepend=True)
    hooks.whole_length.place(decoder, parts.splits_at_layers)
    builders = architecture.models_around(model, decoder) if parts.is_composite else []
    if parts.splits_at_layers:
        builders.append(decoder)
        for layer in architecture.layers(decoder):
            layer.register_forward_pre_hook(enter_layer, with_kwargs=True)
    MaskBuilders(parallelism, decoder.config).place(builders)
    if isinstance(model, GenerationMixin):
        compat.wrap_generate(model, partial(generate, outer))
        if "loss_function" in architecture.names_used_by(model) and model.loss_function is ForCausalLMLoss:
            model.loss_function = causal_lm_loss


@contextmanager
def returning_logits(model: nn.Module) -> Iterator[None]:
    """Inside, a call with labels returns whole logits too, as the unsharded model does."""
    found = [(hooks, hooks.wants_logits) for module in model.modules() if (hooks := vars(module).get("_cp_hooks"))]
    try:
        for hooks, _ in found:
            hooks.wants_logits = True
        yield
    finally:
        for hooks, wanted in found:
            hooks.wants_logits = wanted
