"""What cannot be exact when each rank holds only some of the tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cp_kernels.integrations.transformers import architecture, compat
from cp_kernels.integrations.transformers.architecture import Architecture
from cp_kernels.integrations.transformers.hybrid import mixers
from cp_kernels.integrations.transformers.inputs import PER_TOKEN, Tokens
from cp_kernels.integrations.transformers.interface import UNSUPPORTED
from cp_kernels.integrations.transformers.surveyed import ON_ROWS
from cp_kernels.model.blocks import attends, is_attention, names_in_methods
from cp_kernels.model.known import is_known_code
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


def check_call(adapter: Any, decoder: PreTrainedModel, inputs: dict[str, Any], parameters: list[str] | None) -> None:
    """Raise if the call cannot be split. In a composite model, only the `inputs` named in `parameters` count."""
    config = decoder.config
    if (implementation := compat.attention_implementation(config)) != BACKEND:
        raise ValueError(
            f"the attention implementation was changed to {implementation!r} after parallelize; call "
            f'cp_kernels.parallelize again, or set it back to "{BACKEND}"'
        )
    if adapter.has_replaced_attention():
        raise ValueError(
            f"a function was registered for the attention implementation {adapter.implementation!r} after "
            "parallelize, and would not run; call cp_kernels.parallelize again"
        )
    if (
        getattr(config, "output_attentions", False)
        if inputs.get("output_attentions") is None
        else inputs["output_attentions"]
    ):
        raise NotImplementedError(
            "output_attentions needs the weights of all queries and keys, which no rank computes; leave it out, or "
            'call cp_kernels.unparallelize and use attn_implementation="eager"'
        )
    if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
        raise ValueError("the model needs exactly one of input_ids and inputs_embeds")
    for name, value in inputs.items():
        if isinstance(value, Tensor) and name not in _KNOWN_TENSORS and (parameters is None or name in parameters):
            raise NotImplementedError(
                f"{name} cannot be split over ranks; leave it out, or call the model inside cp_kernels.unsharded(model)"
            )


def check_documents(inputs: dict[str, Any], tokens: Tokens) -> None:
    """Raise if documents are marked in a way that only a stock mixer's kernels would read."""
    for name in _BOUNDARIES:
        if inputs.get(name) is not None and tokens.documents is None:
            raise ValueError(f"{name} alone marks no documents here; pass position_ids, and no attention_mask")


def check_direct_call(called: nn.Module, parallelism: Parallelism) -> None:
    """Raise if the model is bypassed while gradients are summed: a head after it would get whole ones on all ranks."""
    if parallelism.grad_reduction == "sum" and torch.is_grad_enabled() and parallelism_of(called) is None:
        raise NotImplementedError(
            'with grad_reduction="sum" the model must be called as model(...), not through its decoder or its '
            'forward method; use grad_reduction="mean"'
        )


def is_own_attention(implementation: str | None) -> bool:
    """Return whether the function of that name is the user's, which must go on running."""
    function = ALL_ATTENTION_FUNCTIONS.get(implementation) if implementation in ALL_ATTENTION_FUNCTIONS else None
    return function is not None and not is_known_code(function, "transformers")


def is_surveyed(model: PreTrainedModel, decoder: PreTrainedModel) -> bool:
    """Return whether the model's own code is known to be exact on plain rows."""
    return model.config.model_type in ON_ROWS or decoder.config.model_type in ON_ROWS


def why_not_a_decoder(model: PreTrainedModel, decoder: PreTrainedModel) -> str | None:
    """Return why the model must be split as any other module, with its own attention."""
    if is_own_attention(compat.attention_implementation(decoder.config)):
        return "its attention function is the user's"
    if model.main_input_name not in ("input_ids", "inputs_embeds") and not model.config.sub_configs:
        return "its tokens are not text"
    if model.config.sub_configs and not isinstance(model, GenerationMixin) and not _fuses_inputs(model, decoder):
        return "its text and its images go through separate models"
    if model.config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if decoder.config.get_text_config() is not decoder.config:
        return "no part of it is a text decoder"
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
    if not is_surveyed(model, decoder):
        passed = set().union(*map(architecture.keywords_passed_by, architecture.attentions(decoder)))
        if unsupported := sorted(passed.intersection(UNSUPPORTED)):
            return f'it gives its attention {unsupported[0]}, which "{BACKEND}" cannot apply'
        if not Architecture.of(model, decoder).is_causal:
            return "it is an encoder that has not been run on plain rows"
    if not any(isinstance(module, GradientCheckpointingLayer) for module in decoder.modules()):
        return (
            "its layers are not transformers' GradientCheckpointingLayer"
            if Architecture.of(model, decoder).needs_whole
            else None
        )
    return None


def why_not_a_module(model: PreTrainedModel, reason: str) -> str | None:
    """Return why it cannot run on sharded tensors either. `reason` is that of `why_not_a_decoder`."""
    has_heads = model.config.sub_configs or any("head" in name for name in model.config.to_dict())
    if not (has_heads and attends(model)):
        return reason
    attentions = filter(is_attention, model.modules())
    if reader := next((each for each in attentions if "as_strided" in names_in_methods(type(each))), None):
        return f"{type(reader).__name__} reads its tokens by their place in memory, with as_strided"
    return None


def _fuses_inputs(model: PreTrainedModel, decoder: PreTrainedModel) -> bool:
    """Return whether the decoder gets the other parts' results among its tokens, unlike CLIP's."""
    return model is decoder or "inputs_embeds" in architecture.parameter_names(decoder)
