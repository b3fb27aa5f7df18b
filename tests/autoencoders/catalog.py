"""A narrow random instance of each of diffusers' autoencoders, with its real depth of resampling, and its inputs."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch
from diffusers.models import autoencoders

AUTOENCODERS = sorted(
    name
    for name, kind in vars(autoencoders).items()
    if inspect.isclass(kind) and issubclass(kind, diffusers.ModelMixin) and hasattr(kind, "decode")
)


class Entry(NamedTuple):
    config: dict
    ratio: int  # pixel rows to a latent row
    pixels: Callable | None  # from (batch, rows, columns) of pixels to the arguments of `encode`
    latents: Callable  # from those of latents to the arguments of `decode`


def build(name, **overrides):
    """The same weights on every call and rank. None is left at zero, where it would hide a wrong layer."""
    torch.manual_seed(0)
    model = getattr(autoencoders, name.partition(" ")[0])(**ENTRIES[name].config | overrides)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    for norm in model.modules():  # with one channel to a group, the gradient of the bias before it is only rounding
        if isinstance(norm, torch.nn.GroupNorm) and norm.num_groups == norm.num_channels == 32:
            norm.num_groups = 8
    if name == "AutoencoderKLAllegro":  # it has no other way to run
        model.enable_tiling()
    return model.eval()


def inputs_for(name, method, rows, columns=3, batch=1):
    """Return the positional arguments of "encode" or "decode", for `rows` x `columns` latents. None if it has none."""
    entry = ENTRIES[name]
    torch.manual_seed(1)
    if method == "decode":
        return entry.latents(batch, rows, columns)
    return entry.pixels and entry.pixels(batch, rows * entry.ratio, columns * entry.ratio)


def _tensor(*leading):
    return lambda batch, rows, columns: (torch.randn(batch, *leading, rows, columns),)


def _image(config, ratio=8, channels=3):
    return Entry(config, ratio, _tensor(channels), _tensor(4))


def _video(config, ratio=8, frames=5, latent_frames=2, channels=3):
    return Entry(config, ratio, _tensor(channels, frames), _tensor(4, latent_frames))


def _audio(config, ratio, channels=1):
    """Each row stands for four steps."""

    def signal(width):
        return lambda batch, rows, _: (torch.randn(batch, width, 4 * rows),)

    return Entry(config, ratio, signal(channels), signal(4))


def _protein(batch, rows, _):
    flags = {"is_in_context_conditioning": torch.zeros(batch, rows), "supports_local_latent": torch.ones(batch, rows)}
    padding, kinds = torch.ones(batch, rows, dtype=torch.bool), torch.zeros(batch, rows, dtype=torch.long)
    return padding, kinds, torch.ones(batch, rows, 37, dtype=torch.bool), flags


_WIDTHS = (8, 8, 16, 16)
_BLOCKS = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_SMALL = {"latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 4, "block_out_channels": _WIDTHS}
_WAN = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
_HUNYUAN = {"latent_channels": 4, "layers_per_block": 1, "block_out_channels": (8, 8, 16, 16, 16)}
_LTX = {"latent_channels": 4, "layers_per_block": (1,) * 5}
_LTX_1 = _LTX | {
    "block_out_channels": _WIDTHS,
    "decoder_block_out_channels": _WIDTHS,
    "decoder_layers_per_block": (1,) * 5,
}
_H3 = _SMALL | {"block_out_channels": (8,) * 6, "decoder_num_layers": 1, "decoder_num_attention_heads": 2}
_H3 |= {"decoder_attention_head_dim": 16, "latents_mean": (0.0,) * 4, "latents_std": (1.0,) * 4}

# A name may have a variant after a space.
ENTRIES = {
    "AsymmetricAutoencoderKL": Entry(
        _BLOCKS | {"down_block_out_channels": _WIDTHS, "up_block_out_channels": _WIDTHS, "norm_num_groups": 4},
        8,
        _tensor(3),
        _tensor(4),
    ),
    "AutoencoderDC": _image(
        {"latent_channels": 4, "attention_head_dim": 8, "encoder_block_out_channels": (8, 8, 8, 16, 16, 16),
         "decoder_block_out_channels": (8, 8, 8, 16, 16, 16), "encoder_layers_per_block": (1,) * 6,
         "decoder_layers_per_block": (1,) * 6, "encoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
         "decoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3},
        32,
    ),
    "AutoencoderKL": _image(_BLOCKS | _SMALL),
    "AutoencoderKLAllegro": Entry(
        _SMALL | {"sample_size": 128, "block_out_channels": (4,) * 4, "norm_num_groups": 1},
        8,
        lambda batch, *_: (torch.randn(batch, 3, 24, 128, 128),),
        lambda batch, *_: (torch.randn(batch, 4, 6, 16, 16),),
    ),
    "AutoencoderKLCogVideoX": _video(_SMALL, frames=17, latent_frames=5),
    "AutoencoderKLCosmos": _video(
        {"latent_channels": 4, "encoder_block_out_channels": _WIDTHS, "decode_block_out_channels": _WIDTHS,
         "num_layers": 1},
        frames=9,
    ),
    "AutoencoderKLFlux2": _image(_SMALL),
    "AutoencoderKLHunyuanImage": _image(
        {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": (32,) * 4,
         "layers_per_block": 1, "spatial_compression_ratio": 8, "sample_size": 128},
    ),
    "AutoencoderKLHunyuanImageRefiner": _video(_HUNYUAN, 16, frames=1, latent_frames=1),
    "AutoencoderKLHunyuanVideo": _video(_SMALL),
    "AutoencoderKLHunyuanVideo15": _video(_HUNYUAN, 16),
    "AutoencoderKLKVAE": _image(
        {"channels": 32, "num_enc_blocks": 1, "num_dec_blocks": 1, "z_channels": 4, "ch_mult": (1, 1, 1, 1)}
    ),
    "AutoencoderKLKVAEAudio": _audio(
        {"encoder_dim": 4, "encoder_rates": [2, 3], "latent_dim": 16, "codebook_dim": 4, "decoder_dim": 16,
         "decoder_rates": [3, 2], "attn_num_heads": 2},
        6,
    ),
    "AutoencoderKLKVAEVideo": _video({"ch": 32, "ch_mult": (1, 1, 1, 1), "num_res_blocks": 1, "z_channels": 4}),
    "AutoencoderKLLTX2Audio": _image({"base_channels": 4, "num_res_blocks": 1, "latent_channels": 4}, 4, channels=2),
    "AutoencoderKLLTX2Video": _video(
        _LTX | {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (16, 32, 64),
                "decoder_layers_per_block": (1,) * 4, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
        32,
        frames=9,
    ),
    "AutoencoderKLLTXVideo": _video(_LTX_1, 32, frames=9),
    "AutoencoderKLLTXVideo with noise": _video(
        _LTX_1 | {"decoder_block_out_channels": (8,) * 4, "decoder_inject_noise": (True,) * 5}, 32, frames=9
    ),
    "AutoencoderKLMagvit": _video(_SMALL),
    "AutoencoderKLMiniMaxH3": _video(_H3, 16, frames=22, latent_frames=7),
    "AutoencoderKLMiniMaxH3Audio": _audio(
        {"encoder_dim": 4, "encoder_rates": (2, 4), "latent_dim": 16, "latent_channels": 4, "num_attention_heads": 2,
         "decoder_dim": 16, "decoder_rates": (4, 2), "decoder_kernel_sizes": (8, 4), "resblock_kernel_sizes": (3,),
         "resblock_dilation_sizes": ((1, 3),), "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4},
        8,
    ),
    "AutoencoderKLMiniMaxH3Image": _image(_H3, 16),
    "AutoencoderKLMochi": _video(
        {"encoder_block_out_channels": (32,) * 4, "decoder_block_out_channels": (32,) * 4, "latent_channels": 4,
         "layers_per_block": (1,) * 5},
        frames=7,
    ),
    "AutoencoderKLPH3Image": _video(_H3, 16, frames=1, latent_frames=1),
    "AutoencoderKLQwenImage": _video(_WAN, frames=1, latent_frames=1),
    "AutoencoderKLQwenImage21": _video(
        _WAN | {"dim_mult": [1, 1, 2, 2, 2], "decoder_base_dim": 8}, 16, frames=1, latent_frames=1, channels=4
    ),
    "AutoencoderKLTemporalDecoder": Entry(
        {"down_block_types": _BLOCKS["down_block_types"], "block_out_channels": (32,) * 4},
        8,
        _tensor(3),
        lambda batch, rows, columns: (torch.randn(2 * batch, 4, rows, columns), 2),
    ),
    "AutoencoderKLWan": _video(_WAN, frames=9, latent_frames=3),
    "AutoencoderKLWan 2.2": _video(
        _WAN | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12,
                "scale_factor_spatial": 16},
        16,
    ),
    "AutoencoderOobleck": _audio(
        {"encoder_hidden_size": 8, "downsampling_ratios": [2, 4], "channel_multiples": [1, 2], "decoder_channels": 8,
         "decoder_input_channels": 4},
        8,
        channels=2,
    ),
    "AutoencoderRAE": Entry(
        {"encoder_hidden_size": 64, "encoder_patch_size": 4, "encoder_num_hidden_layers": 1, "decoder_hidden_size": 16,
         "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2, "decoder_intermediate_size": 32,
         "patch_size": 4, "encoder_input_size": 32},
        4,
        lambda batch, *_: (torch.rand(batch, 3, 32, 32),),
        lambda batch, *_: (torch.randn(batch, 64, 8, 8),),
    ),
    "AutoencoderSAME": _audio(
        {"patch_size": 4, "encoder_channels": 16, "encoder_c_mults": (2,), "encoder_strides": (4,),
         "encoder_transformer_depths": (2,), "latent_dim": 4, "dim_heads": 16},
        16,
        channels=2,
    ),
    "AutoencoderTiny": _image(
        {"encoder_block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4,
         "num_encoder_blocks": (1,) * 4, "num_decoder_blocks": (1,) * 4},
    ),
    "AutoencoderVidTok": _video({"ch": 8, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1}),
    "ConsistencyDecoderVAE": _image(
        {"encoder_block_out_channels": _WIDTHS, "encoder_layers_per_block": 1, "encoder_norm_num_groups": 4,
         "decoder_block_out_channels": _WIDTHS, "decoder_layers_per_block": 1, "decoder_norm_num_groups": 4},
    ),
    "Cosmos3AVAEAudioTokenizer": _audio(
        {"vocoder_input_dim": 4, "dec_dim": 4, "dec_c_mults": (1, 2), "dec_strides": (2, 4), "enc_dim": 4,
         "enc_intermediate_dim": 8, "enc_num_layers": 1, "enc_num_blocks": 1, "enc_n_fft": 8, "enc_hop_length": 2,
         "enc_latent_dim": 8, "enc_c_mults": (1, 2), "enc_strides": (2, 2)},
        8,
        channels=2,
    ),
    "Kandinsky6SRVAE": _video(
        {"latent_channels": 4, "encoder_block_out_channels": (4, 8, 8, 16, 16),
         "decoder_block_out_channels": (4, 8, 8, 16, 16), "layers_per_block": 1},
        16,
    ),
    "LTX2VideoDiffusionDecoderModel": Entry(
        {"latent_channels": 4, "patch_size": 2, "decoder_head_dim": 16, "decoder_stage_channels": (64, 32, 16, 16, 16),
         "decoder_stage_depths": (1,) * 5, "decoder_stage_kernels": ((3, 3, 3),) * 4, "decoder_t_emb_dim": 16,
         "decoder_upsample_channel_reductions": (2, 2, 1, 1), "decoder_stage5_kernel": (3, 3, 3),
         "spatial_compression_ratio": 16},
        16,
        None,
        lambda batch, *_: (torch.randn(batch, 4, 2, 3, 3),),
    ),
    "LongCatAudioDiTVae": _audio(
        {"channels": 8, "c_mults": [1, 2], "strides": [2, 4], "latent_dim": 4, "encoder_latent_dim": 8,
         "downsampling_ratio": 8},
        8,
    ),
    "MMAudioVAE": Entry(
        {"mel_bins": 8, "latent_channels": 4, "hidden_channels": 8, "layers_per_block": 1, "n_fft": 32,
         "hop_length": 8},
        16,
        lambda batch, rows, _: (torch.randn(batch, 4 * rows),),
        lambda batch, rows, _: (torch.randn(batch, 4, 4 * rows),),
    ),
    "RFD4ProteinaAutoencoder": Entry(
        {"atom37_mask": [[True] * 37] * 5, "allowed_residue_types": [[True] * 5] * 7, "n_residue_types": 5,
         "latent_dim": 4, "nlayers": 1, "token_dim": 16, "nheads": 2, "dim_cond": 8, "pair_repr_dim": 8,
         "encoder_feats_seq": ("token_type", "x1_a37coors_nm"), "decoder_feats_seq": ("ca_coors_nm", "z_latent_seq")},
        1,
        lambda *sizes: (torch.randn(*sizes[:2], 37, 3), *_protein(*sizes)),
        lambda *sizes: (torch.randn(*sizes[:2], 4), torch.randn(*sizes[:2], 3), *_protein(*sizes)),
    ),
    "VQModel": _image(_BLOCKS | _SMALL),
}  # fmt: skip

# Those that the installed diffusers has.
NAMES = [name for name in ENTRIES if name.partition(" ")[0] in AUTOENCODERS]
