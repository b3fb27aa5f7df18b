"""QwenImage's mask can hide only its text, and the kernels mask no more."""

from itertools import product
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


def test_only_the_text_is_masked_whatever_its_padding():
    run_ranks(2, _share_and_shapes)


def _hidden_image_token():
    stock = transformer_qwenimage.dispatch_attention_fn
    inputs = inputs_for(QWEN, grid=(1, 15, 17), text=21)

    def in_the_models_mask(*args, attn_mask, **kwargs):
        return stock(*args, attn_mask=attn_mask & (torch.arange(attn_mask.shape[-1]) != 50), **kwargs)

    def in_a_whole_mask(*args, attn_mask, **kwargs):  # only the first rank holds that token
        return stock(*args, attn_mask=(torch.arange(21 + 15 * 17) != 50)[None, None, None], **kwargs)

    for degrees, hiding in product(({"ring": 2}, {"ulysses": 2}), (in_the_models_mask, in_a_whole_mask)):
        model, twin = pair(QWEN, **degrees, **SMALL)
        patch = mock.patch.object(transformer_qwenimage, "dispatch_attention_fn", hiding)
        with patch, pytest.raises(RuntimeError, match="hide image tokens"):
            model(**inputs)
        assert_trains_alike(model, twin, inputs)


def test_every_rank_refuses_a_mask_that_hides_an_image_token():
    run_ranks(2, _hidden_image_token)
