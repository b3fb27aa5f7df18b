"""What a model is made of, and so where its tokens are split."""

import inspect
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from cp_kernels.model.blocks import attends, innermost_blocks

CONVOLUTIONS = ("causal_conv1d_forward", "causal_conv1d_fn")  # transformers' shared functions
_COUNTING = ("Llama4TextAttention", "MiniMaxM3VLAttention")


@dataclass(frozen=True)
class Architecture:
    is_causal: bool
    needs_whole: bool  # the decoder must see the whole sequence to make its positions and masks
    is_composite: bool  # the decoder's inputs come from other parts of the model, such as a vision tower
    has_mixers: bool
    takes_positions: bool

    @staticmethod
    def of(model: nn.Module, decoder: PreTrainedModel) -> "Architecture":
        is_causal = any(module.is_causal for module in attentions(decoder))
        takes_positions = "position_ids" in parameter_names(decoder)
        needs_whole = (
            not is_causal
            or getattr(decoder, "pooler", None) is not None
            or not takes_positions
            or "chunked_attention" in layer_types(decoder.config)
            or any(map(_makes_positions, decoder.modules()))
        )
        is_causal = is_causal or isinstance(model, GenerationMixin)  # its masks say so, if its attentions do not
        is_composite = model.config is not decoder.config
        return Architecture(is_causal, needs_whole, is_composite, bool(mixers(decoder)), takes_positions)


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The stack of layers that takes the text's tokens, or the model itself if it has no head."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not model.config.sub_configs:
        return models[-1]
    text = type(model.config.get_text_config())
    return [model, *(each for each in models if type(each.config) is text)][-1]


def models_around(model: nn.Module, decoder: nn.Module) -> list[nn.Module]:
    """Those whose forward calls the decoder's."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not decoder]
    return [each for each in models if decoder in each.modules()]


def fewest_heads(config: Any) -> tuple[int, int]:
    """Return the fewest query and K/V heads of any layer. Without either, 1: a ring suits any model."""
    config = config.get_text_config()
    per_layer = getattr(config, "per_layer_config", None) if hasattr(config, "num_hidden_layers") else None
    each = list(per_layer or [config])
    heads = [getattr(layer, "num_attention_heads", None) or 1 for layer in each]
    kv_heads = [getattr(layer, "num_key_value_heads", None) or own for layer, own in zip(each, heads, strict=True)]
    return min(zip(heads, kv_heads, strict=True), key=lambda pair: pair[1])


def layers(decoder: nn.Module) -> list[nn.Module]:
    """The outermost of transformers' layers, or else the blocks around its attentions."""
    return _checkpointed_layers(decoder) or innermost_blocks(decoder)


def _checkpointed_layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in _checkpointed_layers(child)]


def towers(model: nn.Module, decoder: nn.Module) -> list[nn.Module]:
    """The outermost parts beside the decoder that attend, such as a vision tower."""
    if model is decoder:
        return []
    if decoder not in model.modules():
        return [model] if attends(model) else []
    return [tower for child in model.children() for tower in towers(child, decoder)]


def layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def attentions(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if hasattr(module, "is_causal")]


def mixers(decoder: nn.Module) -> list[nn.Module]:
    """The modules that mix tokens by a causal convolution, and perhaps a recurrence after it."""
    return [module for module in decoder.modules() if not names_used_by(module).isdisjoint(CONVOLUTIONS)]


def token_embeddings(decoder: PreTrainedModel) -> list[nn.Module]:
    """The one for the tokens, if the decoder says which it is."""
    try:
        return [each for each in [decoder.get_input_embeddings()] if isinstance(each, nn.Module)]
    except NotImplementedError:
        return []


def keywords_passed_by(module: nn.Module) -> set[str]:
    """The names of the keyword arguments in the calls of its class's forward."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return {name for names in getattr(code, "co_consts", ()) if isinstance(names, tuple) for name in names}


def rotary_embeddings(decoder: nn.Module, *, in_layers: bool) -> list[nn.Module]:
    """Those inside the layers, which checkpointing may recompute, or those that run once before them."""
    inside = {module for layer in layers(decoder) for module in layer.modules()}
    rotaries = [module for module in decoder.modules() if "RotaryEmbedding" in type(module).__name__]
    return [rotary for rotary in rotaries if (rotary in inside) == in_layers]


def dynamic_rotaries(decoder: nn.Module) -> list[nn.Module]:
    """Those that keep a table for the longest sequence that they have seen."""
    return [
        each for each in rotary_embeddings(decoder, in_layers=False) if "dynamic" in f"{getattr(each, 'rope_type', '')}"
    ]


def counts_tokens(attention: nn.Module) -> bool:
    """Whether it numbers the tokens that it is given."""
    return type(attention).__name__ in _COUNTING


def names_used_by(module: nn.Module) -> frozenset[str]:
    """The globals and attributes that the forwards of its class and of that one's bases mention."""
    kind: type = type(module)
    return _names_used_by(kind)


@lru_cache(1024)
def _names_used_by(kind: type) -> frozenset[str]:
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]
    return frozenset(name for each in forwards if inspect.isfunction(each) for name in each.__code__.co_names)


def parameter_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}


def _makes_positions(module: nn.Module) -> bool:
    return "PositionalEmbedding" in type(module).__name__ or hasattr(module, "create_position_ids_from_input_ids")
