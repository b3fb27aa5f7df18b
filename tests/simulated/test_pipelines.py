"""A split VAE and a guided pipeline on simulated GPUs: their messages' streams and lifetimes, and host syncs."""

import os
from unittest import mock

import pytest
import torch

import cp_kernels
from tests.autoencoders import catalog
from tests.diffusers_models import pipelines
from tests.diffusers_models.compare import assert_same
from tests.simulator import TIMELINE, run_on_gpus

pytestmark = pytest.mark.extended


@torch.no_grad()
def _generate():
    os.environ["CP_KERNELS_OPS"] = "cuda"
    gpu, name = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "AutoencoderKL"
    vae, latents = catalog.build(name).to(gpu), catalog.inputs_for(name, "decode", 5, 2)[0].to(gpu)
    expected = vae.decode(latents).sample
    cp_kernels.parallelize(vae).decode(latents)
    with mock.patch.dict(os.environ, CP_KERNELS_CHECK="0"), TIMELINE.without_host_syncs():  # a check reads the inputs
        got = vae.decode(latents).sample
    assert_same(got.cpu(), expected.cpu())

    pipe, generate = pipelines.build("Flux")
    pipe.to(gpu)
    prompts = {name: x.to(gpu) for name, x in pipelines.prompts(32, 32).items()}
    expected = generate(**prompts, num_inference_steps=2)
    cp_kernels.parallelize(pipe, guidance=2)
    assert_same(generate(**prompts, num_inference_steps=2).cpu(), expected.cpu())


def test_a_vae_and_guidance():
    run_on_gpus("H100", 2, _generate)
