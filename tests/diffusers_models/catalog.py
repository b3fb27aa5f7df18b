"""A tiny random instance of each of diffusers' transformers and of their ControlNets, with inputs.

The sizes in tiny_models.json are those of diffusers' own tests. The models that it lacks are below.
"""

import inspect
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models import transformers

from tests.diffusers_models import zoo

TRANSFORMERS = sorted(
    name
    for name, kind in vars(transformers).items()
    if inspect.isclass(kind) and issubclass(kind, diffusers.ModelMixin)
)
_FILE = json.loads(Path(__file__).with_name("tiny_models.json").read_text())


# Cosmos uses torchvision for one resize of a whole mask, and that package must be built for the very torch installed.
_TRANSFORMS = SimpleNamespace(
    InterpolationMode=SimpleNamespace(NEAREST="nearest"),
    functional=SimpleNamespace(resize=lambda x, size, interpolation: F.interpolate(x, size, mode=interpolation)),
)


def kind_of(name):
    kind = getattr(diffusers.models, name)
    if name.startswith("Cosmos"):
        vars(sys.modules[kind.__module__]).setdefault("transforms", _TRANSFORMS)
    return kind


def build(name):
    """The same weights on every call and rank. None is left at zero, where a gate would hide a wrong attention."""
    if name in zoo.ZOO and name not in _FILE:
        return zoo.build(name).eval()
    torch.manual_seed(0)
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # torch.empty then gives NaN, and not what each rank's memory held
    try:
        model = kind_of(name)(**_read(_entry(name)["config"]))
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.isfinite().all():
                parameter.zero_()
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    if name == "ZImageControlNetModel":  # it borrows its embedders
        model = model.from_transformer(model, build(CONTROLNETS[name]))
        model.gradient_checkpointing = False  # its forward reads this, and nothing sets it
    return model.eval()


def inputs_for(name, model=None):
    torch.manual_seed(1)
    inputs = _entry(name)["inputs"]
    return inputs(model) if callable(inputs) else _read(inputs)


def long_inputs_for(name, model):
    """With enough tokens that they are most of the work, as in real use. With 16, the timestep's layers are."""
    return inputs_for(name, model) | _read(_LONGER.get(name, {}))


def _entry(name):
    if name in _FILE:
        return _FILE[name]
    if name in zoo.ZOO:
        return {"inputs": lambda _: zoo.inputs_for(name, grid=(2, 5, 7))}
    return dict(zip(("config", "inputs"), _OTHERS[name], strict=True))


def _read(value):
    """{"randn": shape}, {"tensor": values, "shape", "dtype"}, {"tuple": items} and {"pairs": a dict's items}."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_read, value))
    if not isinstance(value, dict):
        return value
    if "randn" in value:
        return torch.randn(value["randn"])
    if "tensor" in value:
        x = torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
        return x.reshape(value["shape"]) if x.ndim else x.expand(value["shape"]).clone()
    if "tuple" in value:
        return tuple(_read(value["tuple"]))
    if "pairs" in value:
        return dict(_read(value["pairs"]))
    return {key: _read(part) for key, part in value.items()}


def _randn(*shape):
    return {"randn": shape}


def _controlnet(transformer, config=None, **inputs):
    """Its transformer's sizes and inputs, as far as it takes them."""
    name = next(key for key, base in CONTROLNETS.items() if base == transformer)
    if not hasattr(diffusers.models, name):
        return {}
    kind, base = kind_of(name), _FILE[transformer]
    taken = [inspect.signature(method).parameters for method in (kind.__init__, kind.forward)]
    shared = [{key: value for key, value in base[part].items() if key in keys} for part, keys in zip(base, taken)]  # noqa: B905
    return {name: (shared[0] | (config or {}), shared[1] | inputs)}


def _latents(transformer):
    return _FILE[transformer]["inputs"]["hidden_states"]


def _grid(*sizes):
    return tuple(torch.arange(size) for size in sizes)


def _refiner_inputs(model):
    rope = model.build_rotary_emb_for_absolute_positions(
        batch_size=1, frame_positions=list(range(10)), height=5, width=7, device=torch.device("cpu"), fps=24.0
    )
    return {
        "hidden_states": torch.randn(1, 350, 8),
        "encoder_hidden_states": torch.randn(1, 5, 12),
        "timestep": torch.rand(1, 350),
        "video_rotary_emb": rope,
    }


def _animation_inputs(model):
    """Those of its second pass. The first runs here, and fills the cache."""

    def clip(frames):
        latents = {name: [torch.randn(4, frames, 16, 16)] for name in ("hidden_states", "condition_latents")}
        return latents | {"seq_len": 64 * frames}

    cache, grid = sys.modules[type(model).__module__].WanAnimate2KVCache(2), torch.tensor([[2, 8, 8]])
    shared = {"timestep": _TIME, "encoder_hidden_states": [torch.randn(5, 12)], "kv_cache": cache}
    with torch.no_grad():
        model(**clip(2), **shared, kv_cache_mode="extract", offset_grid_sizes=grid)
    sizes = {"reference_grid_sizes": grid, "origin_len": 5, "origin_area": [128, 128]}
    return clip(3) | shared | sizes | {"kv_cache_mode": "cached"}


CONTROLNETS = {
    "CosmosControlNetModel": "CosmosTransformer3DModel",
    "FluxControlNetModel": "FluxTransformer2DModel",
    "HunyuanDiT2DControlNetModel": "HunyuanDiT2DModel",
    "QwenImageControlNetModel": "QwenImageTransformer2DModel",
    "SanaControlNetModel": "SanaTransformer2DModel",
    "SD3ControlNetModel": "SD3Transformer2DModel",
    "ZImageControlNetModel": "ZImageTransformer2DModel",
}

_TIME = torch.tensor([0.4])
_TEXT = {"encoder_hidden_states": _randn(1, 7, 12)}
_TEXT_MASK = torch.arange(7)[None] < 5
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
_SPATIAL = _HEADS | {"in_channels": 16, "norm_num_groups": 4, "cross_attention_dim": 12}
_KANDINSKY = {"in_visual_dim": 4, "out_visual_dim": 4, "time_dim": 16, "model_dim": 32, "ff_dim": 64}
_KANDINSKY |= {"num_visual_blocks": 2, "axes_dims": (4, 6, 6)}
_KANDINSKY_TEXT = _KANDINSKY | {"in_text_dim": 12, "in_text_dim2": 8, "num_text_blocks": 1}
_KANDINSKY_INPUTS = _TEXT | {"hidden_states": _randn(1, 2, 10, 14, 4), "timestep": _TIME}
_KANDINSKY_INPUTS |= {"pooled_projections": _randn(1, 8), "visual_rope_pos": _grid(2, 5, 7)}

# fmt: off
_OTHERS = {
    "AnyFlowFARTransformer3DModel": (
        _FILE["AnyFlowTransformer3DModel"]["config"] | {"full_chunk_limit": 2},
        {"hidden_states": _randn(1, 5, 4, 16, 16), "timestep": torch.full((1, 5), 500.0), "chunk_partition": [1, 2, 2],
         "r_timestep": torch.full((1, 5), 200.0), "encoder_hidden_states": _randn(1, 7, 16)},
    ),
    "BriaFibo2Transformer2DModel": (
        {"in_channels": 4, "dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "cap_feat_dim": 12,
         "injection_layer_ids": (1,), "perceiver_num_layers": 1, "min_num_gist_tokens": 4, "max_num_gist_tokens": 8,
         "gist_step": 2, "gist_min_text_len": 4, "gist_max_text_len": 16, "axes_dims": (4, 6, 6),
         "axes_lens": (64, 32, 32)},
        {"hidden_states": _randn(1, 4, 20, 28), "timestep": _TIME, "encoder_hidden_states": _randn(1, 2, 7, 12),
         "encoder_attention_mask": _TEXT_MASK},
    ),
    "DreamLiteTransformer2DModel": (_SPATIAL, _TEXT | {"hidden_states": _randn(1, 16, 10, 7)}),
    "Flux3Transformer2DModel": (
        _HEADS | {"in_channels": 8, "cond_in_channels": 8, "num_single_layers": 2, "joint_attention_dim": 12,
                  "timestep_channels": 16, "axes_dims_rope": (2, 2, 2, 2)},
        _TEXT | {"hidden_states": _randn(1, 70, 8), "timestep": _TIME, "img_ids": _randn(70, 4),
                 "txt_ids": _randn(7, 4), "image_cond_hidden_states": _randn(1, 11, 8),
                 "image_cond_ids": _randn(11, 4)},
    ),
    "HunyuanImageTransformer2DModel": (
        _HEADS | {"in_channels": 4, "out_channels": 4, "num_single_layers": 2, "num_refiner_layers": 1,
                  "text_embed_dim": 12, "rope_axes_dim": (4, 4)},
        _TEXT | {"hidden_states": _randn(1, 4, 10, 14), "timestep": _TIME, "encoder_attention_mask": _TEXT_MASK},
    ),
    "Kandinsky5Transformer3DModel": (_KANDINSKY_TEXT, _KANDINSKY_INPUTS | {"text_rope_pos": torch.arange(7)}),
    "Kandinsky6SRTransformer3DModel": (
        _KANDINSKY | {"nabla_window": (1, 1, 1), "nabla_threshold": 0.4},
        {"hidden_states": _randn(1, 3, 8, 16, 9), "timestep": _TIME},
    ),
    "Kandinsky6Transformer3DModel": (
        _KANDINSKY_TEXT | {"visual_cond": False, "in_audio_dim": 6, "out_audio_dim": 6},
        _KANDINSKY_INPUTS | {"audio_hidden_states": _randn(1, 11, 6)},
    ),
    "KandinskyS2VTransformer3DModel": (
        _KANDINSKY_TEXT | {"in_audio_dim": 6, "num_audio_blocks": 1, "audio_inject_layers": (0,)},
        _KANDINSKY_INPUTS | {
            "audio_hidden_states": _randn(1, 8, 6), "reference_hidden_states": _randn(1, 1, 10, 14, 4),
            "memory_hidden_states": [_randn(1, 4, 8, 8, 4), _randn(1, 2, 8, 8, 4), _randn(1, 1, 8, 8, 4)],
            "reference_rope_pos": _grid(1, 5, 7), "memory_rope_pos": [_grid(1, 1, 1), _grid(1, 2, 2), _grid(1, 4, 4)],
            "text_rope_pos": torch.arange(7), "audio_rope_pos": torch.arange(8) // 4},
    ),
    "MiniMaxMusic3RVQDepthDecoder": (
        {"hidden_size": 16, "num_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "audio_vocab_size": 8},
        {"inputs_embeds": _randn(2, 11, 16)},
    ),
    "PRXTransformer2DModel": (
        {"in_channels": 4, "context_in_dim": 12, "hidden_size": 32, "num_heads": 2, "depth": 2, "axes_dim": [8, 8]},
        _TEXT | {"hidden_states": _randn(1, 4, 20, 28), "timestep": _TIME, "attention_mask": _TEXT_MASK},
    ),
    "QwenImage21Transformer2DModel": (
        _HEADS | {"in_channels": 4, "out_channels": 4, "context_in_dim": 12, "axes_dims_rope": (2, 2, 4)},
        _TEXT | {"hidden_states": _randn(1, 80, 4), "timestep": _TIME, "img_shapes": [[(1, 8, 10)]],
                 "img_mask": torch.arange(27)[None] >= 7},
    ),
    "RFD4ProteinaTransformer": (
        {"nlayers": 2, "token_dim": 16, "nheads": 2, "dim_cond": 8, "pair_repr_dim": 8, "latent_dim": 4,
         "t_emb_dim": 8, "tri_mult_c": 8, "update_pair_repr_every_n": 1,
         "feats_seq": ("xt_bb_ca", "xt_local_latents"), "feats_cond_seq": ("time_emb_bb_ca",),
         "feats_pair_repr": ("xt_bb_ca_pair_dists",), "feats_pair_cond": ("time_emb_bb_ca",)},
        {"bb_ca": _randn(1, 20, 3), "local_latents": _randn(1, 20, 4), "bb_ca_time": _TIME,
         "local_latents_time": _TIME, "padding_mask": torch.arange(20)[None] < 18,
         "conditioning": {"is_in_context_conditioning": torch.zeros(1, 20),
                          "supports_local_latent": torch.ones(1, 20)}},
    ),
    "SanaWMLTX2RefinerTransformer3DModel": (
        _HEADS | {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 16, "caption_channels": 12,
                  "audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2,
                  "audio_attention_head_dim": 4, "audio_cross_attention_dim": 8},
        _refiner_inputs,
    ),
    "SanaWMTransformer3DModel": (
        {"in_channels": 4, "num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "softmax_every_n": 2,
         "linear_head_dim": 16, "caption_channels": 12, "use_chunk_plucker_post_attn": False},
        {"hidden_states": _randn(1, 4, 2, 5, 7), "timestep": torch.full((1, 1, 2), 0.4),
         "encoder_hidden_states": _randn(1, 1, 7, 12), "encoder_attention_mask": _TEXT_MASK},
    ),
    "StableAudioDiTModel": (
        _HEADS | {"in_channels": 4, "out_channels": 4, "num_key_value_attention_heads": 1, "cross_attention_dim": 8,
                  "time_proj_dim": 8, "global_states_input_dim": 6, "cross_attention_input_dim": 12},
        _TEXT | {"hidden_states": _randn(1, 4, 70), "timestep": _TIME, "global_hidden_states": _randn(1, 1, 6),
                 "rotary_embedding": (_randn(71, 4), _randn(71, 4))},
    ),
    "T5FilmDecoder": (
        {"input_dims": 8, "targets_length": 70, "d_model": 16, "num_layers": 2, "num_heads": 2, "d_kv": 8, "d_ff": 32},
        {"encodings_and_masks": [(_randn(1, 7, 16), _TEXT_MASK.float())], "decoder_input_tokens": _randn(1, 70, 8),
         "decoder_noise_time": _TIME},
    ),
    "Transformer2DModel": (_SPATIAL, _TEXT | {"hidden_states": _randn(1, 16, 10, 7)}),
    "WanAnimate2Transformer3DModel": (
        {"text_len": 8, "in_dim": 8, "dim": 32, "ffn_dim": 32, "text_dim": 12, "num_heads": 2, "num_layers": 2,
         "out_dim": 4, "use_img_emb": False},
        _animation_inputs,
    ),
    **_controlnet(
        "CosmosTransformer3DModel",
        {"n_controlnet_blocks": 2, "in_channels": 6, "latent_channels": 6, "model_channels": 24},
        controls_latents=_randn(1, 4, 1, 16, 16), latents=_randn(1, 4, 1, 16, 16),
        condition_mask=torch.ones(1, 1, 1, 16, 16),
    ),
    **_controlnet("FluxTransformer2DModel", controlnet_cond=_latents("FluxTransformer2DModel")),
    **_controlnet("HunyuanDiT2DModel", {"transformer_num_layers": 6}, controlnet_cond=_latents("HunyuanDiT2DModel")),
    **_controlnet("QwenImageTransformer2DModel", controlnet_cond=_latents("QwenImageTransformer2DModel")),
    **_controlnet("SanaTransformer2DModel", controlnet_cond=_latents("SanaTransformer2DModel")),
    **_controlnet("SD3Transformer2DModel", controlnet_cond=_latents("SD3Transformer2DModel")),
    **_controlnet(
        "ZImageTransformer2DModel",
        {"control_layers_places": [0, 1], "control_refiner_layers_places": [0], "control_in_dim": 16},
        control_context=[_randn(16, 1, 16, 16)],
    ),
}

_IMAGE = {"hidden_states": _randn(4, 4, 24, 24)}
_QWEN = {"hidden_states": _randn(1, 144, 16), "img_shapes": [(1, 12, 12)]}
_HUNYUAN = {"hidden_states": _randn(2, 4, 48, 48), "image_rotary_emb": [_randn(576, 8), _randn(576, 8)]}
_Z_IMAGE = [_randn(16, 1, 32, 32)]
_LONGER = {
    "AceStepTransformer1DModel": {"hidden_states": _randn(2, 288, 8), "context_latents": _randn(2, 288, 16)},
    "Cosmos3OmniTransformer": {
        "position_ids": torch.arange(578).expand(3, -1), "sequence_length": 578,
        "vision_tokens": [_randn(1, 2, 1, 24, 24)], "vision_token_shapes": [(1, 24, 24)],
        "vision_sequence_indexes": torch.arange(2, 578), "vision_mse_loss_indexes": torch.arange(2, 578),
        "vision_timesteps": torch.ones(576)},
    "CosmosControlNetModel": {
        "controls_latents": _randn(1, 4, 3, 16, 16), "latents": _randn(1, 4, 3, 16, 16),
        "condition_mask": torch.ones(1, 1, 3, 16, 16)},
    "DiTTransformer2DModel": _IMAGE,
    "HunyuanDiT2DControlNetModel": _HUNYUAN | {"controlnet_cond": _HUNYUAN["hidden_states"]},
    "HunyuanDiT2DModel": _HUNYUAN,
    "HunyuanVideo15Transformer3DModel": {"hidden_states": _randn(1, 4, 1, 48, 48)},
    "Ideogram4Transformer2DModel": {
        "hidden_states": _randn(1, 96, 16), "encoder_hidden_states": _randn(1, 96, 24),
        "position_ids": torch.arange(288).view(1, 96, 3), "segment_ids": torch.ones(1, 96, dtype=torch.int64),
        "indicator": 2 + (torch.arange(96)[None] < 8)},
    "JoyImageEditTransformer3DModel": {"hidden_states": _randn(1, 16, 1, 24, 24)},
    "Krea2Transformer2DModel": {"hidden_states": _randn(1, 144, 16), "position_ids": _randn(148, 3)},
    "LatteTransformer3DModel": {"hidden_states": _randn(2, 4, 1, 24, 24)},
    "MiniMaxH3Transformer3DModel": {
        "hidden_states": _randn(2, 134, 16), "timestep_indices": torch.arange(144) % 2,
        "token_tags": torch.arange(144) % 3, "position_ids": _randn(144, 3), "video_indices": torch.arange(10, 144)},
    "NucleusMoEImageTransformer2DModel": _QWEN,
    "PixArtTransformer2DModel": _IMAGE,
    "QwenImageControlNetModel": _QWEN | {"controlnet_cond": _QWEN["hidden_states"]},
    "QwenImageTransformer2DModel": _QWEN,
    "ZImageControlNetModel": {"x": _Z_IMAGE, "control_context": _Z_IMAGE},
    "ZImageTransformer2DModel": {"x": _Z_IMAGE},
}
# fmt: on
