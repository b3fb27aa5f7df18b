"""What cannot be exact when each rank holds only some of the tokens."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cp_kernels.integrations.transformers import architecture, compat, surveyed
from cp_kernels.integrations.transformers.architecture import Architecture
from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.hybrid import mixers
from cp_kernels.integrations.transformers.inputs import PER_TOKEN, Tokens
from cp_kernels.model.state import BACKEND, Parallelism, parallelism_of

_MIX_TOKENS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)
_WITHOUT_MIXERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "mlp", "moe"}
_WITH_MIXERS = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")  # for other kernels. position_ids say the same.
_KNOWN_TENSORS = (
    *PER_TOKEN,
    *_BOUNDARIES,
    "attention_mask",
    "position_ids",
    # For the head and the loss, which pass their arguments through the decoder.
    "logits_to_keep",
    "num_items_in_batch",
    "shift_labels",
)


def check_model(model: PreTrainedModel, decoder: PreTrainedModel) -> None:
    if reason := _why_not(model, decoder):
        raise NotImplementedError(f"{type(model).__name__} cannot be split over ranks exactly: {reason}")
    is_stock = all(type(each).__module__.startswith("transformers.") for each in (model, decoder))
    if not is_stock or not surveyed.is_exact(model.config.model_type, model.config is not decoder.config):
        warnings.warn(
            f"{type(model).__name__} is not among the models that cp_kernels was tested with. Check it once with "
            "cp_kernels.verify(model, **inputs), on inputs longer than its windows and thresholds",
            stacklevel=7,
        )


def check_call(decoder: PreTrainedModel, inputs: dict[str, Any], parameters: list[str] | None) -> None:
    """A composite model hands the decoder its towers' keywords too, so only the decoder's `parameters` count there."""
    config = decoder.config
    if (implementation := compat.attention_implementation(config)) != BACKEND:
        raise ValueError(
            f"the attention implementation was changed to {implementation!r} after parallelize; set it "
            f'back to "{BACKEND}", or call the model inside cp_kernels.unsharded(model)'
        )
    if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
        raise ValueError("the model needs exactly one of input_ids and inputs_embeds")
    for name, value in inputs.items():
        if isinstance(value, Tensor) and name not in _KNOWN_TENSORS and (parameters is None or name in parameters):
            raise NotImplementedError(
                f"{name} cannot be split over ranks; leave it out, or call the model inside cp_kernels.unsharded(model)"
            )
    if inputs.get("cu_seq_lens_q") is not None and inputs.get("position_ids") is None:
        raise ValueError("cu_seq_lens_q came without position_ids; mark packed documents with position_ids")


def check_documents(inputs: dict[str, Any], tokens: Tokens) -> None:
    """For a model with mixers, whose stock kernels would keep these documents apart."""
    for name in _BOUNDARIES:
        if inputs.get(name) is not None and tokens.documents is None:
            raise ValueError(f"{name} alone marks no documents here; pass position_ids, and no attention_mask")


def check_split(decoder: nn.Module, outputs: dict[str, Any], batch: Batch) -> None:
    """Of a decoder whose layers were to split the tokens."""
    if outputs["last_hidden_state"].shape[:2] != (batch.rows, batch.sharding.local_length):
        raise NotImplementedError(
            f"{type(decoder).__name__} does not hand its keyword arguments and its tokens, as they are, to its layers, "
            "so they were not split; run it without parallelize"
        )


def check_direct_call(called: nn.Module, parallelism: Parallelism) -> None:
    """A head that runs after a direct call gets whole gradients on every rank, which must not be summed."""
    if parallelism.grad_reduction == "sum" and torch.is_grad_enabled() and parallelism_of(called) is None:
        raise NotImplementedError(
            'with grad_reduction="sum" the model must be called as model(...), not through its decoder or its '
            'forward method; use grad_reduction="mean"'
        )


def _why_not(model: PreTrainedModel, decoder: PreTrainedModel) -> str | None:
    if model.config.is_encoder_decoder:
        return "it has an encoder and a decoder. Load one of them alone"
    if decoder.config.get_text_config() is not decoder.config:
        return "no part of it is a text decoder. Load that alone, with AutoModelForCausalLM"
    found = architecture.mixers(decoder)
    if others := architecture.layer_types(decoder.config) - _WITHOUT_MIXERS - (_WITH_MIXERS if found else set()):
        return f"its {' and '.join(sorted(others))} layers mix tokens outside the attention that can be split"
    convolutions = {each for mixer in found for each in mixer.modules() if isinstance(each, nn.Conv1d)}
    for name, module in decoder.named_modules():
        if module in found and (reason := mixers.why_not(module)):
            return f"{name or 'it'} mixes tokens outside attention, and {reason}"
        if isinstance(module, _MIX_TOKENS) and module not in convolutions:
            return f"{name} is a {type(module).__name__}, which mixes tokens outside attention"
    rotaries = architecture.rotary_embeddings(decoder, in_layers=True)
    if any(getattr(rotary, "rope_type", "default") != "default" for rotary in rotaries):
        return "its layers scale their own rotary embeddings, and would see only this rank's positions"
    if not compat.uses_attention_interface(decoder) or not architecture.attentions(decoder):
        return "it does not attend through transformers' AttentionInterface"
    if Architecture.of(model, decoder).splits_at_layers and not architecture.layers(decoder):
        return "it makes its own positions or masks, and its layers are not transformers' GradientCheckpointingLayer"
    return None
