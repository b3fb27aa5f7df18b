"""Additions and corrections to each model's `_cp_plan`.

A split sequence is named after the argument that holds it, or "module[index]" after a module's output. Where there is
a choice, an entry names one that is split outside the blocks, since a compiled checkpoint may change no state.
"""

from dataclasses import dataclass, field
from typing import Any

from cp_kernels.integrations.diffusers import compat

ContextParallelInput, ContextParallelOutput = compat.plan_entry_types()


@dataclass(frozen=True)
class Route:
    """The split sequences that make up an attention's queries and keys, in order. None of them means whole."""

    queries: tuple[str, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Model:
    processors: tuple[str, ...]  # those known to follow `routes`
    routes: dict[str, Route]  # by attention module; the others have whole keys, and need no other rank
    output: str  # the sequence that is gathered
    splits: dict[str, dict[Any, Any]] = field(default_factory=dict)  # laid over the plan's; None takes one out
    gathers: dict[str, Any] | None = None  # instead of the plan's
    by_position: tuple[str, ...] = ()  # arguments and configuration fields that pick tokens, which needs shards
    # The argument that its key masks are made from, if they then hide only keys of a route's first sequence.
    text_mask: str | None = None
    replicated: tuple[str, ...] = ()  # the modules whose sequences every rank holds whole, and keeps so


def _among(*sequences: str) -> Route:
    return Route(sequences, sequences)


_TOKENS = ContextParallelInput(split_dim=1)
_ROWS = ContextParallelInput(split_dim=-2)  # with or without leading batch and head dims
_ROPE = dict.fromkeys((0, 1), ContextParallelInput(split_dim=-2, split_output=True))
_JOINT = _among("encoder_hidden_states", "hidden_states")
_FLUX_ROUTES = {"transformer_blocks.*.attn": _JOINT, "single_transformer_blocks.*.attn": _JOINT}
_FLUX_IDS = {"img_ids": _ROWS, "txt_ids": _ROWS}
# LTX's text is short and only ever a key. Left whole, its attention sends nothing and takes masks of every form.
_LTX_INPUTS = {"timestep": _TOKENS, "encoder_hidden_states": None, "encoder_attention_mask": None}
_WAN_TEXT = (
    *(f"condition_embedder.{name}_embedder" for name in ("text", "image")),
    *(f"blocks.*.attn2.{name}" for name in ("to_k", "to_v", "to_kv", "add_k_proj", "add_v_proj", "to_added_kv")),
)
_WAN = Model(
    ("WanAttnProcessor",),
    {"blocks.*.attn1": _among("rope[0]")},
    "rope[0]",
    {"": {"timestep": _TOKENS}},
    replicated=_WAN_TEXT,
)
_LTX_TEXT = ("caption_projection", "transformer_blocks.*.attn2.to_k", "transformer_blocks.*.attn2.to_v")
_LTX2_AUDIO = (
    *(f"audio_{name}" for name in ("caption_projection", "proj_in", "proj_out")),
    *(f"transformer_blocks.*.audio_{name}" for name in ("attn1", "attn2", "ff")),
    *(f"transformer_blocks.*.audio_to_video_attn.to_{name}" for name in ("k", "v")),
    *(f"transformer_blocks.*.video_to_audio_attn.to_{name}" for name in ("q", "out", "gate_logits")),
)
_MINIMAX: dict[str, Any] = {
    "routes": {"transformer_blocks.*.attn": _among("rope[0]")},
    "output": "rope[0]",
    "replicated": ("context_embedder", "token_refiner"),
}

MODELS = {
    "QwenImageTransformer2DModel": Model(
        ("QwenDoubleStreamAttnProcessor2_0",),
        {"transformer_blocks.*.attn": _among("pos_embed[1]", "pos_embed[0]")},
        "pos_embed[0]",
        {"": {"controlnet_block_samples": _TOKENS}},
        text_mask="encoder_hidden_states_mask",
    ),
    "FluxTransformer2DModel": Model(
        ("FluxAttnProcessor",),
        _FLUX_ROUTES,
        "hidden_states",
        {"": {**_FLUX_IDS, "controlnet_block_samples": _TOKENS, "controlnet_single_block_samples": _TOKENS}},
    ),
    "Flux2Transformer2DModel": Model(
        (
            "Flux2AttnProcessor",
            "Flux2ParallelSelfAttnProcessor",
            "Flux2KVAttnProcessor",
            "Flux2KVParallelSelfAttnProcessor",
        ),
        _FLUX_ROUTES,
        "hidden_states",
        {"": _FLUX_IDS},
        by_position=("kv_cache_mode",),
    ),
    "WanTransformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "LTXVideoTransformer3DModel": Model(
        ("LTXVideoAttnProcessor",),
        {"transformer_blocks.*.attn1": _among("hidden_states")},
        "hidden_states",
        {"": _LTX_INPUTS},
        replicated=_LTX_TEXT,
    ),
    "LTX2VideoTransformer3DModel": Model(
        ("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"),
        {
            "transformer_blocks.*.attn1": _among("hidden_states"),
            "transformer_blocks.*.video_to_audio_attn": Route((), ("hidden_states",)),
        },
        "hidden_states",
        {
            "": {**_LTX_INPUTS, "video_keyframes_mask": _TOKENS, "video_self_attention_mask": _ROWS},
            "rope": _ROPE,
            "cross_attn_rope": _ROPE,
        },
        replicated=(*_LTX_TEXT, *_LTX2_AUDIO),
    ),
    "HeliosTransformer3DModel": Model(
        ("HeliosAttnProcessor",),
        {"blocks.*.attn1": _among("hidden_states")},
        "hidden_states",
        gathers={f"blocks.*.{name}": ContextParallelOutput(gather_dim=1) for name in ("attn1", "attn2", "ffn")},
        by_position=("is_amplify_history",),
        replicated=(
            "condition_embedder",
            *_WAN_TEXT,
            "patch_embedding",
            "patch_short",
            "patch_mid",
            "patch_long",
            "proj_out",
        ),
    ),
    "PAN2Transformer3DModel": Model(
        ("PAN2AttnProcessor",),
        {
            "context_refiner.*.attn": _among("encoder_hidden_states"),
            "transformer_blocks.*.attn": _among("rope[0]", "encoder_hidden_states"),
        },
        "rope[0]",
    ),
    "MiniMaxH3Transformer3DModel": Model(("MiniMaxH3AttnProcessor",), **_MINIMAX),
    "MiniMaxH3ImageTransformer2DModel": Model(("MiniMaxH3ImageAttnProcessor",), **_MINIMAX),
}
