"""`parallelize` on a pipeline."""

import inspect

import diffusers
import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models import catalog
from tests.diffusers_models.compare import assert_same
from tests.diffusers_models.test_without_a_plan import SD3
from tests.ranks import run_ranks

PIPELINE = diffusers.StableDiffusion3ControlNetPipeline


def _pipeline():
    """The VAE samples the control images' latents, and the scheduler draws at every step."""
    controlnets = [catalog.build("SD3ControlNetModel") for _ in range(2)]
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, latent_channels=4, shift_factor=0.0)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    pipe = PIPELINE(catalog.build(SD3), scheduler, vae, *[None] * 6, controlnets)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _generate(pipe, seed, **options):
    torch.manual_seed(0)
    prompt = {"prompt_embeds": torch.randn(1, 7, 32), "pooled_prompt_embeds": torch.randn(1, 64)}
    control = {"control_image": [torch.rand(1, 3, 8, 8)] * 2, "controlnet_conditioning_scale": [1.0, 0.5]}
    options |= {"height": 8, "width": 8}
    torch.manual_seed(seed)
    return pipe(**prompt, **control, **options, guidance_scale=1.0, num_inference_steps=2, output_type="pt").images


def _generate_plain(pipe, seed):
    pipe.set_progress_bar_config(disable=True)
    prompt = {"prompt_embeds": torch.ones(1, 7, 32), "pooled_prompt_embeds": torch.ones(1, 64)}
    torch.manual_seed(seed)
    return pipe(**prompt, height=8, width=8, guidance_scale=1.0, num_inference_steps=1, output_type="pt").images


def _whole_pipeline():
    rank, twin, pipe = dist.get_rank(), _pipeline(), _pipeline()
    signature, stock_call = inspect.signature(pipe.__call__), PIPELINE.__call__
    assert cp_kernels.parallelize(pipe, ulysses=2) is pipe and inspect.signature(pipe.__call__) == signature
    assert all(map(parallelism_of, (pipe.transformer, *pipe.controlnet.nets))) and not parallelism_of(pipe.vae)

    expected, next_draw = _generate(twin, seed=10), torch.rand(1)
    assert_same(_generate(pipe, seed=10 + rank), expected)
    own_draw = torch.rand(1, generator=torch.Generator().manual_seed(10 + rank))
    assert torch.rand(1) == (own_draw if rank else next_draw)
    assert_same(_generate(pipe, seed=10), expected)
    assert torch.rand(1) == next_draw

    assert_same(*(_generate(each, seed=10, generator=torch.Generator().manual_seed(3)) for each in (pipe, twin)))
    derived = diffusers.StableDiffusion3Pipeline.from_pipe(pipe), diffusers.StableDiffusion3Pipeline.from_pipe(twin)
    assert_same(*(_generate_plain(each, seed) for each, seed in zip(derived, (10 + rank, 10), strict=True)))
    pipe.enable_model_cpu_offload(device="cpu")
    assert_same(_generate(pipe, seed=10 + rank), expected)
    if rank:
        with cp_kernels.unsharded(pipe):
            assert_same(_generate(pipe, seed=11), _generate(twin, seed=11))

    assert cp_kernels.unparallelize(pipe) is pipe and PIPELINE.__call__ is stock_call
    assert_same(_generate(pipe, seed=10 + rank), _generate(twin, seed=10 + rank))

    unet = diffusers.UNet2DModel(block_out_channels=(4,) * 4, norm_num_groups=1, attention_head_dim=4)
    with pytest.raises(ValueError, match="DDPMPipeline has no transformer"):
        cp_kernels.parallelize(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))


def test_all_ranks_make_the_image_that_the_first_would_alone():
    run_ranks(2, _whole_pipeline)
