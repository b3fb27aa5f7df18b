"""Offloading and parallelism, set up in any order, over repeated calls of real pipelines."""

from inspect import ismethod
from itertools import permutations
from unittest.mock import patch

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLQwenImage,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    QwenImagePipeline,
)

from tests.diffusers_models.compare import assert_same, config, plain
from tests.diffusers_models.zoo import FLUX, QWEN, build
from tests.marks import extended
from tests.ranks import run_ranks


def _pipeline(name):
    transformer, scheduler = build(name), FlowMatchEulerDiscreteScheduler()
    if name == FLUX:
        vae = AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, latent_channels=4, shift_factor=0.0)
        pipe = FluxPipeline(scheduler, vae, None, None, None, None, transformer)
    else:
        statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
        vae = AutoencoderKLQwenImage(4, 4, dim_mult=[1], num_res_blocks=1, temperal_downsample=[], **statistics)
        pipe = QwenImagePipeline(scheduler, vae, None, None, transformer)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _generate(pipe, call):
    torch.manual_seed(call)
    prompt = {"prompt_embeds": torch.randn(1, 7 - call, 12)}
    if isinstance(pipe, FluxPipeline):
        prompt["pooled_prompt_embeds"] = torch.randn(1, 8)
    else:  # with a blank negative prompt, of fewer tokens than ranks
        prompt["prompt_embeds_mask"] = torch.arange(7 - call)[None] < 3
        prompt |= {"negative_prompt_embeds": torch.randn(1, 1, 12), "negative_prompt_embeds_mask": torch.ones(1, 1)}
    return pipe(**prompt, height=6, width=10, num_inference_steps=1, output_type="pt").images


def _offload(pipe, kind):
    if kind == "model":
        pipe.enable_model_cpu_offload(device="cpu")
    else:
        cpu = torch.device("cpu")
        with patch.object(torch.accelerator, "current_accelerator", lambda: cpu):  # diffusers 0.38 needs one
            pipe.transformer.enable_group_offload(cpu, offload_type=kind, num_blocks_per_group=1)


def _every_order(name, kind):
    twin = _pipeline(name)
    plain(twin.transformer)
    expected = [_generate(twin, call) for call in range(3)]
    steps = {
        "offload": lambda pipe: _offload(pipe, kind),
        "backend": lambda pipe: pipe.transformer.set_attention_backend("cp_triton"),
        "parallelism": lambda pipe: pipe.transformer.enable_parallelism(config=config(ulysses=2)),
    }
    for order in permutations(steps):
        pipe = _pipeline(name)
        pipe.transformer.set_attention_backend("native")
        for step in order:
            steps[step](pipe)
        offloaded = pipe.transformer.proj_out if kind == "leaf_level" else pipe.transformer
        assert not ismethod(offloaded.forward), f"{order} took the offloading hook off"
        for call in range(3):
            assert_same(_generate(pipe, call), expected[call])


@pytest.mark.parametrize(
    ("name", "kind"), [(FLUX, "model"), *extended((QWEN, "model"), (FLUX, "leaf_level"), (QWEN, "block_level"))]
)
def test_offloading_in_every_order(name, kind):
    run_ranks(2, _every_order, name, kind)
