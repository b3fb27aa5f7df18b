"""What cannot be exact when each rank holds only some of the tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from cp_kernels.integrations.state import BACKEND, Parallelism, parallelism_of
from cp_kernels.integrations.transformers import compat
from cp_kernels.integrations.transformers.batch import PER_TOKEN

_MIXERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_CACHES = ("cache", "past_key_values")
_KNOWN_TENSORS = (
    *PER_TOKEN,
    "attention_mask",
    "position_ids",
    # For the loss, which passes its arguments through the decoder.
    "num_items_in_batch",
    "shift_labels",
    # What the flattening collator adds for other kernels. position_ids say the same.
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
)


def decoder_of(model: nn.Module) -> PreTrainedModel:
    """The stack of layers under the model's head, or the model itself if it has no head."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)][-1]


def rotary_embeddings(model: nn.Module, *, in_layers: bool) -> list[nn.Module]:
    """Those inside the layers, which checkpointing may recompute, or those that run once before them."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    inside = {module for layer in layers for module in layer.modules()}
    rotaries = [module for module in model.modules() if "RotaryEmbedding" in type(module).__name__]
    return [rotary for rotary in rotaries if (rotary in inside) == in_layers]


def check_model(model: PreTrainedModel) -> None:
    if reason := _why_not(model):
        raise NotImplementedError(f"{type(model).__name__} cannot be split over ranks exactly: {reason}")


def check_call(decoder: PreTrainedModel, inputs: dict[str, Any]) -> None:
    config = decoder.config
    if (implementation := compat.attention_implementation(config)) != BACKEND:
        raise ValueError(
            f"the attention implementation was changed to {implementation!r} after parallelize; set it "
            f'back to "{BACKEND}", or call the model inside cp_kernels.unsharded(model)'
        )
    if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
        raise ValueError("the model needs exactly one of input_ids and inputs_embeds")
    for name, value in inputs.items():
        if (name in _CACHES and value is not None) or (isinstance(value, Tensor) and name not in _KNOWN_TENSORS):
            raise NotImplementedError(
                f"{name} cannot be split over ranks; leave it out, or call the model inside cp_kernels.unsharded(model)"
            )
    if inputs.get("cu_seq_lens_q") is not None and inputs.get("position_ids") is None:
        raise ValueError("cu_seq_lens_q came without position_ids; mark packed documents with position_ids")
    if decoder.training and getattr(config, "layerdrop", 0):
        raise NotImplementedError("layerdrop would make the ranks skip different layers; set the config's to 0")


def check_direct_call(decoder: nn.Module, parallelism: Parallelism) -> None:
    """A head that runs after a direct call gets whole gradients on every rank, which must not be summed."""
    if parallelism.grad_reduction == "sum" and torch.is_grad_enabled() and parallelism_of(decoder) is None:
        raise NotImplementedError(
            'with grad_reduction="sum" the model must be called as model(...), not through its decoder or its '
            'forward method; use grad_reduction="mean"'
        )


def _why_not(model: PreTrainedModel) -> str | None:
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return "it has an encoder or another modality. Load its text decoder alone, with AutoModelForCausalLM"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"its {' and '.join(sorted(others))} layers mix tokens outside plain causal attention"
    for name, module in model.named_modules():
        if isinstance(module, _MIXERS):
            return f"{name} is a {type(module).__name__}, which mixes tokens outside attention"
        if "PositionalEmbedding" in type(module).__name__ or hasattr(module, "create_position_ids_from_input_ids"):
            return f"{name} counts positions in its own way, and would count only this rank's tokens"
    if any(getattr(rotary, "rope_type", "default") != "default" for rotary in rotary_embeddings(model, in_layers=True)):
        return "its layers scale their own rotary embeddings, and would see only this rank's positions"
    has_attention = any(hasattr(module, "is_causal") for module in model.modules())
    if not compat.uses_attention_interface(model) or not has_attention:
        return "it does not attend through transformers' AttentionInterface"
    return None
