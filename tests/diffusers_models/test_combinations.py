"""Caches, guiders and `dispatch_attention_fn`, with and without a plan."""

import io
import json
import re
from contextlib import redirect_stdout

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers import guiders
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.hooks import LayerSkipConfig, SmoothedEnergyGuidanceConfig
from diffusers.models._modeling_parallel import ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn

import cp_kernels
from tests.diffusers_models import catalog, test_without_a_plan
from tests.diffusers_models.compare import assert_same, config, loss_of, pair, plain
from tests.diffusers_models.zoo import FLUX, QWEN, WAN, build, inputs_for
from tests.ranks import make_mesh, run_ranks

COGVIDEO = test_without_a_plan.COGVIDEO
STEPS = 8


@torch.no_grad()
def _denoise(model, inputs):
    """Each step's output, and the steps that ran the last block. Only the first rank's tokens change between steps."""
    blocks = getattr(model, "transformer_blocks", None) or model.blocks
    outputs, computed, latents = {}, set(), inputs["hidden_states"].clone()
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
    layer = getattr(blocks[-1], "ff", None) or blocks[-1].ffn
    with layer.register_forward_hook(lambda *_: computed.add(len(outputs))):
        for step in range(STEPS):
            latents[..., :2, :] += noise[..., :2, :] * (2.0 if step % 3 == 0 else 0.01)
            schedule = {"step_index": step, "sigma": 0.5, "num_inference_steps": STEPS}
            with model.cache_context("cond", **schedule if hasattr(diffusers, "SeaCacheConfig") else {}):
                outputs[step] = model(**inputs | {"hidden_states": latents})[0]
    return outputs, computed


def _caches():
    first_block = diffusers.FirstBlockCacheConfig(threshold=0.02)
    cases = [
        (pair(FLUX, ring=2), inputs_for(FLUX), first_block),
        (pair(WAN, ulysses=2), inputs_for(WAN), first_block),
        (test_without_a_plan.pair(COGVIDEO), catalog.inputs_for(COGVIDEO), first_block),
    ]
    if hasattr(diffusers, "SeaCacheConfig"):  # 0.38 has none
        cases.append((pair(WAN, ring=2), inputs_for(WAN), diffusers.SeaCacheConfig(threshold=0.05)))
    for models, inputs, cache in cases:
        for model in models:
            model.enable_cache(cache)
        (got, computed), (expected, right) = (_denoise(model, inputs) for model in models)
        assert computed == right and 1 < len(right) < STEPS, (cache, computed, right)
        assert_same(got, expected)


def _calibration():
    printed = []
    for model in pair(FLUX, ring=2):
        model.enable_cache(diffusers.MagCacheConfig(calibrate=True, num_inference_steps=STEPS))
        with redirect_stdout(io.StringIO()) as text:
            _denoise(model, inputs_for(FLUX))
        printed.append(torch.tensor(json.loads(re.search(r"\[[\d., ]+\]", text.getvalue())[0])))
    assert len(printed[1]) == STEPS
    assert_same(*printed)


def test_magcache_calibrates_on_the_whole_sequence():
    run_ranks(2, _calibration)


def test_caches_that_decide_from_values_make_the_unsharded_decision():
    run_ranks(2, _caches)


def _guiders():
    skip = LayerSkipConfig([0], fqn="transformer_blocks", skip_attention=False)
    scores = LayerSkipConfig([0], fqn="transformer_blocks", skip_attention_scores=True)
    blur = SmoothedEnergyGuidanceConfig([0], fqn="transformer_blocks")
    return [
        guiders.PerturbedAttentionGuidance(perturbed_guidance_config=scores, perturbed_guidance_stop=1.0),
        guiders.SkipLayerGuidance(skip_layer_config=skip, skip_layer_guidance_stop=1.0),
        guiders.SmoothedEnergyGuidance(seg_guidance_config=blur),
    ]


@torch.no_grad()
def _passes(model, guider, inputs):
    """The conditional, the unconditional and the perturbed one."""
    guider.set_state(step=5, num_inference_steps=10, timestep=torch.tensor(500))
    outputs = {}
    for index in range(3):
        if isinstance(guider, guiders.SmoothedEnergyGuidance):  # it forgets to count its passes
            BaseGuidance.prepare_models(guider, model)
        guider.prepare_models(model)
        outputs[index] = model(**inputs)[0]
        guider.cleanup_models(model)
    return outputs


def _guidance():
    alone = build(QWEN)
    alone.set_attention_backend("cp_triton")
    inputs, twin = inputs_for(QWEN), plain(build(QWEN))
    unplanned = build(QWEN)
    unplanned._cp_plan = None
    models = [alone, pair(QWEN, ring=2)[0], cp_kernels.parallelize(unplanned)]
    for guider in _guiders():
        expected = _passes(twin, guider, inputs)
        assert (expected[2] - expected[0]).abs().max() > 1e-3 * expected[0].abs().max()
        for model in models:
            assert_same(_passes(model, guider, inputs), expected)


def test_guiders_and_layer_skipping():
    run_ranks(2, _guidance)


def _without_a_model():
    rank, whole = dist.get_rank(), [torch.randn(2, 7, 4, 8, requires_grad=True) for _ in range(3)]
    key_mask, dense = torch.rand(2, 7) > 0.3, torch.randn(7, 7)
    for settings in (config(ring=2), config(ulysses=2, mesh=make_mesh(ulysses=2))):
        for options, own in (
            ({}, {}),
            ({"is_causal": True}, {}),
            ({"attn_mask": key_mask}, {}),
            ({"attn_mask": key_mask}, {"attn_mask": key_mask.tensor_split(2, 1)[rank]}),
            ({"attn_mask": dense}, {}),
            ({"attn_mask": dense}, {"attn_mask": dense.tensor_split(2)[rank]}),
        ):
            shards = [x.tensor_split(2, 1)[rank] for x in whole]
            parallel = ParallelConfig(context_parallel_config=settings)
            got = dispatch_attention_fn(*shards, **options | own, backend="cp_triton", parallel_config=parallel)
            expected = dispatch_attention_fn(*whole, **options, backend="native").tensor_split(2, 1)
            assert_same(got, expected[rank])
            gradients = torch.autograd.grad(loss_of(got), shards)
            for gradient, right in zip(gradients, torch.autograd.grad(sum(map(loss_of, expected)), whole), strict=True):
                assert_same(gradient, right.tensor_split(2, 1)[rank])
    with pytest.raises(ValueError, match="must be this rank's tokens or all of them"):
        dispatch_attention_fn(*shards, key_mask[:, :4], backend="cp_triton", parallel_config=parallel)


def test_dispatch_attention_fn_with_a_parallel_config_and_no_model():
    run_ranks(2, _without_a_model)
