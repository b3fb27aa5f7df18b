"""`parallelize` on a pipeline."""

import copy
import inspect
from functools import partial

import diffusers
import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.state import parallelism_of
from cp_kernels.sharded_tensor import ShardedTensor
from tests.diffusers_models import catalog
from tests.diffusers_models.compare import assert_same
from tests.diffusers_models.pipelines import STEPS, build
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
    assert all(map(parallelism_of, (pipe.transformer, *pipe.controlnet.nets)))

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

    with pytest.raises(ValueError, match="DDPMPipeline has no transformer or UNet"):
        cp_kernels.parallelize(diffusers.DDPMPipeline(None, diffusers.DDPMScheduler()))


def _ranks_that_differ():
    rank, (pipe, generate), (twin, stock) = dist.get_rank(), build("SD3"), build("SD3")
    cp_kernels.parallelize(pipe)
    expected, previews, rows = stock(), [], []
    pipe.vae.decoder.conv_out.register_forward_hook(lambda *args: rows.append(type(args[2]) is ShardedTensor))

    def preview(pipe, step, _, tensors):
        if rank == 0 and not pipe.interrupt:
            previews.append(pipe.vae.decode(tensors["latents"]).sample)
        dist.barrier()  # the other rank does not wait for it in any call of ours
        return {}

    assert_same(generate(callback_on_step_end=preview), expected)
    assert rows == [False] * STEPS * (rank == 0) + [True]
    stock(callback_on_step_end=preview)
    for got, right in zip(previews[:STEPS], previews[STEPS:], strict=True):
        assert_same(got, right)

    kept = "latent" if rank else "pt"  # only the first rank decodes
    assert_same(generate(output_type=kept), stock(output_type=kept))
    if rank == 0:
        latents = torch.randn(1, 4, 5, 3)
        assert_same(pipe.vae.decode(latents).sample, twin.vae.decode(latents).sample)

    def stop(on, pipe, step, *_):
        pipe._interrupt = on and step >= 1
        return {}

    stopped = stock(callback_on_step_end=partial(stop, True))
    assert_same(generate(callback_on_step_end=partial(stop, rank == 0)), stopped)
    assert not torch.allclose(stopped, expected)
    with pytest.raises(ZeroDivisionError):
        generate(callback_on_step_end=lambda *_: {"share": 1 / rank})
    assert_same(generate(), expected)


def _timed(call):
    return lambda *args, **kwargs: call(*args, **kwargs)


class Timed(diffusers.StableDiffusion3Pipeline):
    __call__ = _timed(diffusers.StableDiffusion3Pipeline.__call__)


def _own_pipelines():
    rank, (pipe, generate), expected = dist.get_rank(), build("SD3"), build("SD3")[1]()
    pipe.__class__, batches, largest = Timed, [], []
    cp_kernels.parallelize(pipe, guidance=2)
    pipe.transformer.pos_embed.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    if rank == 0:
        pipe.vae.decoder.mid_block.register_forward_hook(lambda *args: largest.append(args[2].max().item()))
    assert_same(generate(), expected)
    assert batches == [1] * STEPS and len(largest) == (rank == 0)
    assert copy.deepcopy(pipe.vae).decode(torch.ones(1, 4, 2, 2)).sample.shape == (1, 3, 4, 4)

    pipe, generate = build("SD3")
    pipe.vae = None if rank else pipe.vae
    cp_kernels.parallelize(pipe)
    if rank:
        generate(output_type="latent")
    else:
        assert_same(generate(), expected)


def _all_cases():
    _whole_pipeline()
    _ranks_that_differ()
    _own_pipelines()


def test_all_ranks_make_the_image_that_the_first_would_alone():
    run_ranks(2, _all_cases)
