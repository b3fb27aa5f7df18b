"""QwenImage's mask can hide only its text, and the kernels mask no more."""

from unittest import mock

import pytest
import torch
from diffusers.models.transformers import transformer_qwenimage

import cp_kernels
from tests.blocks.stand_ins import standing_in
from tests.blocks.test_padding import masked_pairs
from tests.diffusers_models.compare import assert_trains_alike, pair
from tests.diffusers_models.zoo import QWEN, build, inputs_for, padding_mask
from tests.ranks import run_ranks

SMALL = {"num_layers": 1, "num_attention_heads": 2}


def _share_and_shapes():
    inputs = inputs_for(QWEN, grid=(1, 48, 48), text=64, batch=1)
    inputs = {name: x.bfloat16() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    for degrees in ({"ring": 2}, {"ulysses": 2}):
        model, shapes = cp_kernels.parallelize(build(QWEN, **SMALL).bfloat16(), block="cudnn", **degrees), []
        for valid in (63, 2):
            with standing_in("cudnn") as calls:
                model(**inputs | {"encoder_hidden_states_mask": padding_mask(1, 64, valid)})[0].sum().backward()
            assert 0 < masked_pairs(calls) <= 0.12 * 2 * 2368**2
            shapes.append([call.shapes for call in calls])
        assert shapes[0] == shapes[1]

        model, twin = pair(QWEN, **degrees, **SMALL)
        small = inputs_for(QWEN, grid=(1, 15, 17), text=21)
        assert_trains_alike(model, twin, small)

    stock = transformer_qwenimage.dispatch_attention_fn

    def hiding_an_image_token(*args, attn_mask, **kwargs):
        return stock(*args, attn_mask=attn_mask & (torch.arange(attn_mask.shape[-1]) != 50), **kwargs)

    patch = mock.patch.object(transformer_qwenimage, "dispatch_attention_fn", hiding_an_image_token)
    with patch, pytest.raises(RuntimeError, match="hide image tokens"):
        model(**small)


def test_only_the_text_is_masked_whatever_its_padding():
    run_ranks(2, _share_and_shapes)
