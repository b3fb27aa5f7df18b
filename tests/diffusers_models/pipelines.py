"""Tiny random pipelines with no text encoders, and the arguments of a guided call of each."""

import diffusers
import torch
from diffusers.modular_pipelines.wan.modular_blocks_wan import WanBlocks

from tests.diffusers_models import catalog

STEPS = 4


def _vae(**options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=2, shift_factor=0.0, **options)


def _wan_vae(kind):
    return kind(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)


def prompts(width, pooled=None, tokens=8):
    embeds = {"prompt_embeds": torch.randn(1, tokens, width), "negative_prompt_embeds": torch.randn(1, tokens, width)}
    if pooled:
        embeds |= {f"{sign}pooled_prompt_embeds": torch.randn(1, pooled) for sign in ("", "negative_")}
    return embeds


def _sd3():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.StableDiffusion3Pipeline(catalog.build("SD3Transformer2DModel"), scheduler, _vae(), *[None] * 6)
    return pipe, prompts(32, 64) | {"height": 10, "width": 6}


def _cogvideox():
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    transformer = catalog.build("CogVideoXTransformer3DModel")
    pipe = diffusers.CogVideoXPipeline(None, None, vae, transformer, diffusers.CogVideoXDDIMScheduler())
    return pipe, prompts(8) | {"height": 48, "width": 16, "num_frames": 5}


def _wan_parts():
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), _wan_vae(diffusers.AutoencoderKLWan)
    parts = {"transformer": catalog.build("WanTransformer3DModel"), "vae": vae, "scheduler": scheduler}
    return parts, prompts(16) | {"height": 48, "width": 16, "num_frames": 5}


def _wan():
    parts, inputs = _wan_parts()
    return diffusers.WanPipeline(tokenizer=None, text_encoder=None, **parts), inputs


def _modular_wan():
    blocks, (parts, inputs) = WanBlocks(), _wan_parts()
    blocks.sub_blocks.pop("text_encoder")
    pipe = blocks.init_pipeline()
    pipe.update_components(**parts)
    return pipe, inputs | {"latents": torch.randn(1, 4, 2, 6, 2), "output": "videos"}


def _qwen():
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), _wan_vae(diffusers.AutoencoderKLQwenImage)
    pipe = diffusers.QwenImagePipeline(scheduler, vae, None, None, catalog.build("QwenImageTransformer2DModel"))
    embeds = {"prompt_embeds": torch.randn(1, 8, 16), "negative_prompt_embeds": torch.randn(1, 3, 16)}
    masks = {f"{name}_mask": torch.ones(x.shape[:2], dtype=torch.long) for name, x in embeds.items()}
    return pipe, embeds | masks | {"height": 48, "width": 32}


def _flux():
    scheduler, transformer = diffusers.FlowMatchEulerDiscreteScheduler(), catalog.build("FluxTransformer2DModel")
    pipe = diffusers.FluxPipeline(scheduler, _vae(latent_channels=1), None, None, None, None, transformer)
    return pipe, prompts(32, 32) | {"height": 20, "width": 12, "true_cfg_scale": 3.0}


def sdxl_unet():
    """With the real one's three levels."""
    return diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16, 16),
        layers_per_block=1,
        attention_head_dim=(1, 2, 2),
        norm_num_groups=4,
        cross_attention_dim=8,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
    )


def _sdxl():
    scheduler = diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)
    pipe = diffusers.StableDiffusionXLPipeline(_vae(), None, None, None, None, sdxl_unet(), scheduler)
    return pipe, prompts(8, 8) | {"height": 40, "width": 8}


PIPELINES = {
    "SD3": _sd3,
    "CogVideoX": _cogvideox,
    "SDXL": _sdxl,
    "Wan": _wan,
    "QwenImage": _qwen,
    "Flux": _flux,
    "modular Wan": _modular_wan,
}


def build(name):
    """Return a pipeline, and a function that makes an image or a video with it. Keywords add to the arguments."""
    torch.manual_seed(0)
    pipe, inputs = PIPELINES[name]()
    pipe.set_progress_bar_config(disable=True)

    def generate(**options):
        torch.manual_seed(1)
        output = pipe(**inputs | {"num_inference_steps": STEPS, "output_type": "pt"} | options)
        return output if isinstance(output, torch.Tensor) else output[0]

    return pipe, generate


def denoiser_of(pipe):
    return pipe.components.get("transformer") or pipe.unet
