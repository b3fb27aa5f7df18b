"""UNets stay split through their convolutions."""

import copy

import diffusers
import pytest
import torch

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models.compare import assert_same
from tests.diffusers_models.pipelines import sdxl_unet
from tests.diffusers_models.test_every_model import run_once, work_of
from tests.marks import extended
from tests.ranks import run_ranks


def _sdxl(rows):
    added = {"text_embeds": torch.randn(2, 8), "time_ids": torch.randn(2, 6)}
    inputs = {"sample": torch.randn(2, 4, rows, 8), "timestep": 3, "encoder_hidden_states": torch.randn(2, 7, 8)}
    return sdxl_unet(), inputs | {"added_cond_kwargs": added}


def _its_controlnet(rows):
    unet, inputs = _sdxl(rows)
    model = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return model, inputs | {"controlnet_cond": torch.randn(2, 3, 2 * rows, 16)}


def _stable_video(rows):
    model = diffusers.UNetSpatioTemporalConditionModel(
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        block_out_channels=(64, 64),
        layers_per_block=1,
        num_attention_heads=(2, 4),
        cross_attention_dim=8,
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6,
    )
    inputs = {"sample": torch.randn(1, 2, 8, rows, 4), "timestep": 3, "encoder_hidden_states": torch.randn(1, 1, 8)}
    return model, inputs | {"added_time_ids": torch.randn(1, 3)}


def _split(make, degrees):
    twin, inputs = make(19)  # which the strides do not divide
    model, gathers = cp_kernels.parallelize(copy.deepcopy(twin), **degrees), []
    model.enable_gradient_checkpointing()
    assert_same(run_once(model, inputs), run_once(twin, inputs))
    inputs, parallelism_of(model).domain.on_gather = make(32)[1], gathers.append
    with torch.no_grad():
        share = work_of(model, inputs, with_convolutions=True) / work_of(twin, inputs, with_convolutions=True)
    assert not gathers
    return share


@pytest.mark.parametrize(
    ("make", "degrees"), [(_sdxl, {}), *extended((_stable_video, {}), (_its_controlnet, {"ring": 2, "ulysses": 2}))]
)
def test_each_of_four_ranks_does_a_share_of_the_work(make, degrees):
    assert 0.24 < max(run_ranks(4, _split, make, degrees)) <= 0.35
