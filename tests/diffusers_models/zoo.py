"""A tiny random instance of every model that has a `_cp_plan`, and inputs of any length for it."""

import inspect
from math import prod

import diffusers
import torch

HEADS = {"num_attention_heads": 3, "attention_head_dim": 16}
BATCH = 2


def build(name, **overrides):
    """The same weights on every call and rank. None is left at zero or one, where it would hide a fault."""
    config, _ = ZOO[name]
    kind = getattr(diffusers, name)
    torch.manual_seed(0)
    model = kind(**{key: value for key, value in (config | overrides).items() if _takes(kind.__init__, key)})
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def inputs_for(name, grid=(1, 3, 5), text=7, batch=BATCH, seed=1):
    """For frames x height x width image tokens, and `text` text tokens."""
    torch.manual_seed(seed)
    inputs = ZOO[name][1](batch, grid, text)
    return {key: value for key, value in inputs.items() if _takes(getattr(diffusers, name).forward, key)}


def padding_mask(batch, text, valid=2):
    """The first sample has only `valid` tokens, so some ranks hold nothing but padding."""
    mask = torch.ones(batch, text, dtype=torch.bool)
    mask[0, valid:] = False
    return mask


def _takes(function, name):
    """An older diffusers lacks some options."""
    return name in inspect.signature(function).parameters


def _qwen(batch, grid, text):
    return {
        "hidden_states": torch.randn(batch, prod(grid), 16),
        "encoder_hidden_states": torch.randn(batch, text, 12),
        "encoder_hidden_states_mask": padding_mask(batch, text),
        "timestep": torch.rand(batch),
        "img_shapes": [[grid]] * batch,
    }


def _flux(batch, grid, text):
    return {
        "hidden_states": torch.randn(batch, prod(grid), 16),
        "encoder_hidden_states": torch.randn(batch, text, 12),
        "pooled_projections": torch.randn(batch, 8),
        "timestep": torch.rand(batch) / 100,
        "img_ids": torch.randint(9, (prod(grid), 3)).float(),
        "txt_ids": torch.randint(9, (text, 3)).float(),
    }


def _flux2(batch, grid, text):
    ids = {"img_ids": torch.randint(9, (batch, prod(grid), 4)), "txt_ids": torch.randint(9, (batch, text, 4))}
    return _flux(batch, grid, text) | ids | {"guidance": torch.rand(batch) / 100}


def _video(batch, grid, text):
    return {
        "hidden_states": torch.randn(batch, 4, grid[0], 2 * grid[1], 2 * grid[2]),
        "encoder_hidden_states": torch.randn(batch, text, 12),
        "timestep": torch.rand(batch) * 10,
    }


def _wan(batch, grid, text):
    return _video(batch, grid, text) | {"timestep": torch.rand(batch, prod(grid)) * 10}


def _helios(batch, grid, text):
    history = torch.randn(batch, 4, 2, 2 * grid[1], 2 * grid[2])
    indices = torch.arange(2).expand(batch, -1)
    return _video(batch, grid, text) | {"latents_history_short": history, "indices_latents_history_short": indices}


def _ltx(batch, grid, text):
    return {
        "hidden_states": torch.randn(batch, prod(grid), 16),
        "encoder_hidden_states": torch.randn(batch, text, 12),
        "encoder_attention_mask": padding_mask(batch, text),
        "timestep": torch.rand(batch, prod(grid)) * 10,
        **dict(zip(("num_frames", "height", "width"), grid, strict=True)),
    }


def _ltx2(batch, grid, text):
    return _ltx(batch, grid, text) | {
        "audio_hidden_states": torch.randn(batch, 5, 8),
        "audio_encoder_hidden_states": torch.randn(batch, text, 12),
        "audio_encoder_attention_mask": padding_mask(batch, text),
        "audio_timestep": torch.rand(batch) * 10,
        "audio_num_frames": 5,
        "video_keyframes_mask": torch.randint(2, (batch, prod(grid), 1)),
    }


def _minimax(batch, grid, text, audio=3):
    sizes = [text, prod(grid), audio]
    text_rows, video_rows, audio_rows = torch.randperm(sum(sizes)).split(sizes)
    return {
        "hidden_states": torch.randn(batch, prod(grid), 16),
        "audio_hidden_states": torch.randn(batch, audio, 8),
        "encoder_hidden_states": torch.randn(batch, text, 12),
        "timestep": torch.rand(2),
        "timestep_indices": torch.randint(2, (sum(sizes),)),
        "token_tags": torch.randint(3, (sum(sizes),)),
        "position_ids": torch.randint(9, (sum(sizes), 3)),
        "text_indices": text_rows,
        "video_indices": video_rows,
        "image_indices": video_rows,
        "audio_indices": audio_rows,
        "pdd_step_index": 1,
    }


_IMAGE = HEADS | {"num_layers": 2, "in_channels": 16, "joint_attention_dim": 12, "axes_dims_rope": (4, 6, 6)}
_FLUX = _IMAGE | {"num_single_layers": 1, "pooled_projection_dim": 8}
_VIDEO = HEADS | {"num_layers": 2, "in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 16, "ffn_dim": 32}
_LTX = HEADS | {"num_layers": 2, "in_channels": 16, "out_channels": 16, "cross_attention_dim": 48}
_LTX |= {"caption_channels": 12}
_LTX2 = _LTX | {"audio_in_channels": 8, "audio_out_channels": 8, "audio_cross_attention_dim": 24}
_LTX2 |= {"audio_num_attention_heads": 3, "audio_attention_head_dim": 8, "use_keyframes_abs_pos_embedding": True}
_MINIMAX = _VIDEO | {"hidden_size": 24, "num_refiner_layers": 1, "audio_in_channels": 8, "rope_freq_dim": 2}
_MINIMAX |= {"time_embed_hidden_dim": 16, "time_embed_dim": 16, "num_pdd_heads": 2}
_PAN2 = _VIDEO | {"num_refiner_layers": 1, "text_embed_dim": 12, "rope_axes_dim": (4, 6, 6), "mlp_ratio": 2.0}

QWEN = "QwenImageTransformer2DModel"
FLUX = "FluxTransformer2DModel"
FLUX2 = "Flux2Transformer2DModel"
WAN = "WanTransformer3DModel"
LTX = "LTXVideoTransformer3DModel"
LTX2 = "LTX2VideoTransformer3DModel"
HELIOS = "HeliosTransformer3DModel"

ZOO = {
    QWEN: (_IMAGE | {"out_channels": 4}, _qwen),
    FLUX: (_FLUX, _flux),
    FLUX2: (_FLUX | {"axes_dims_rope": (4, 4, 4, 4), "timestep_guidance_channels": 16}, _flux2),
    WAN: (_VIDEO, _wan),
    "ChronoEditTransformer3DModel": (_VIDEO, _wan),
    LTX: (_LTX, _ltx),
    LTX2: (_LTX2, _ltx2),
    HELIOS: (_VIDEO | {"rope_dim": (4, 6, 6)}, _helios),
    "PAN2Transformer3DModel": (_PAN2, _video),
    "MiniMaxH3Transformer3DModel": (_MINIMAX, _minimax),
    "MiniMaxH3ImageTransformer2DModel": (_MINIMAX, lambda *sizes: _minimax(*sizes, audio=0)),
}
