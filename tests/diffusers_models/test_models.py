"""Every model that has a `_cp_plan`, against its unsharded self."""

import diffusers
import pytest
import torch

from tests.diffusers_models.compare import assert_infers_alike, assert_same, assert_trains_alike, enable, pair, plain
from tests.diffusers_models.zoo import FLUX, FLUX2, HELIOS, LTX, LTX2, QWEN, WAN, ZOO, build, inputs_for, padding_mask
from tests.marks import all_extended_but, extended, slow
from tests.ranks import run_ranks


def test_the_zoo_has_every_model_with_a_plan():
    kinds = [getattr(diffusers.models, name) for name in dir(diffusers.models) if name[0].isupper()]
    planned = {kind.__name__ for kind in kinds if getattr(kind, "_cp_plan", None)}
    assert planned == {name for name in ZOO if hasattr(diffusers, name)}


def _any_length(name, ring, ulysses):
    model, twin = pair(name, ring, ulysses)
    assert_trains_alike(model, twin, inputs_for(name))  # 15 image and 7 text tokens, 3 heads
    model.enable_gradient_checkpointing()
    assert_trains_alike(model, twin, inputs_for(name, grid=(1, 3, 1), text=2, batch=3))  # fewer tokens than ranks
    assert_infers_alike(model, twin, inputs_for(name, grid=(3, 2, 2), text=1, batch=1))


@pytest.mark.parametrize("name", all_extended_but(ZOO, QWEN))
def test_every_model_at_odd_and_tiny_lengths(name):
    if not hasattr(diffusers, name):
        pytest.skip("not in this diffusers")
    run_ranks(4, _any_length, name, 2, 2)


@pytest.mark.parametrize(("ring", "ulysses"), [(1, 2), (3, 1), *extended((1, 4))])
def test_qwen_on_a_ring_and_as_ulysses(ring, ulysses):
    run_ranks(ring * ulysses, _any_length, QWEN, ring, ulysses)


def _anything_flags():
    for degrees in ({"ring": 2, "ring_anything": True}, {"ulysses": 2, "ulysses_anything": True}):
        if all(hasattr(diffusers.ContextParallelConfig, flag) for flag in degrees if flag.endswith("anything")):
            assert_trains_alike(enable(build(QWEN), **degrees), plain(build(QWEN)), inputs_for(QWEN))


def test_the_anything_flags_are_accepted():
    run_ranks(2, _anything_flags)


def _flux_global_masks(ring, ulysses):
    model, twin = pair(FLUX, ring, ulysses)
    for grid, text, batch in (((1, 2, 2), 8, 2), ((1, 3, 5), 2, 2), ((1, 1, 3), 2, 5)):  # in the last, batch == length
        inputs = inputs_for(FLUX, grid, text, batch)
        length = text + inputs["hidden_states"].shape[1]
        keys = torch.rand(batch, length) > 0.4
        keys[:, :text] = padding_mask(batch, text)
        for mask in (
            keys,
            keys[:, None, None],
            torch.randn(1, 3, 1, length),
            torch.randn(batch, 3, length, length),
            torch.rand(length, length) > 0.3,
        ):
            assert_trains_alike(model, twin, inputs | {"joint_attention_kwargs": {"attention_mask": mask}})


@pytest.mark.parametrize(("ring", "ulysses"), [*extended((2, 2)), *slow((3, 1))])
def test_flux_with_a_global_attention_mask(ring, ulysses):
    run_ranks(ring * ulysses, _flux_global_masks, ring, ulysses)


def _controlnet_residuals():
    residuals = {"controlnet_block_samples": [torch.randn(2, 15, 48) for _ in range(2)]}
    assert_trains_alike(*pair(QWEN, ring=2), inputs_for(QWEN) | residuals)
    residuals["controlnet_single_block_samples"] = (torch.randn(2, 15, 48),)
    assert_trains_alike(*pair(FLUX, ulysses=2), inputs_for(FLUX) | residuals)


def test_controlnet_residuals():
    run_ranks(2, _controlnet_residuals)


def _qwen_edit():
    inputs = inputs_for(QWEN, grid=(1, 3, 7)) | {"img_shapes": [[(1, 3, 5), (1, 3, 2)]] * 2}
    assert_trains_alike(*pair(QWEN, ring=2, zero_cond_t=True), inputs | {"encoder_hidden_states_mask": None})


def _flux_ids_of_either_shape():
    for name, reshape in ((FLUX, lambda ids: ids[None]), (FLUX2, lambda ids: ids[0])):
        inputs = inputs_for(name)
        assert_infers_alike(*pair(name, ring=2), inputs | {key: reshape(inputs[key]) for key in ("img_ids", "txt_ids")})


def _one_timestep_for_all_tokens():
    assert_trains_alike(*pair(WAN, ring=2), inputs_for(WAN) | {"timestep": torch.rand(2)})
    for shape in ((2,), (2, 1)):
        assert_trains_alike(*pair(LTX, ring=2), inputs_for(LTX) | {"timestep": torch.rand(shape)})


def _wan_image_to_video():
    inputs = inputs_for(WAN, text=512) | {"encoder_hidden_states_image": torch.randn(2, 5, 8)}
    assert_trains_alike(*pair(WAN, ulysses=2, image_dim=8, added_kv_proj_dim=48), inputs)


def _ltx2_options():
    options = {"rope_type": "split", "gated_attn": True, "perturbed_attn": True}
    model, twin = pair(LTX2, ring=2, **options)
    inputs = inputs_for(LTX2)
    assert_trains_alike(model, twin, inputs | {"spatio_temporal_guidance_blocks": [0]})
    if "video_keyframes_mask" in inputs:  # both came with the same version
        for rows in (1, 15):
            assert_trains_alike(model, twin, inputs | {"video_self_attention_mask": torch.rand(2, rows, 15) > 0.3})


def _fused_projections():
    model, twin = pair(FLUX, ulysses=2)
    model.fuse_qkv_projections()
    assert_infers_alike(model, twin, inputs_for(FLUX))


@pytest.mark.extended
@pytest.mark.parametrize(
    "case",
    [
        _qwen_edit,
        _flux_ids_of_either_shape,
        _one_timestep_for_all_tokens,
        _wan_image_to_video,
        _ltx2_options,
        _fused_projections,
    ],
)
def test_a_models_other_modes(case):
    run_ranks(2, case)


def _modes_that_pick_tokens():
    results = []
    for model in pair(FLUX2, ring=2):
        inputs, later = inputs_for(FLUX2), inputs_for(FLUX2, grid=(1, 1, 11), seed=2)
        with torch.no_grad():
            first, cache = model(**inputs, kv_cache_mode="extract", num_ref_tokens=4, return_dict=False)
            results.append({"first": first, "later": model(**later, kv_cache_mode="cached", kv_cache=cache)[0]})
    assert_same(*results)
    assert_trains_alike(*pair(HELIOS, ring=2, is_amplify_history=True), inputs_for(HELIOS))


def test_modes_that_pick_tokens_by_position_run_on_sharded_tensors():
    run_ranks(2, _modes_that_pick_tokens)
