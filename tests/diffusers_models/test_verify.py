"""`cp_kernels.verify` on diffusers models."""

import torch

import cp_kernels
from tests.diffusers_models.compare import assert_same, enable, gradients_of, pair, train_once
from tests.diffusers_models.zoo import FLUX, LTX2, QWEN, build, inputs_for
from tests.known import Known
from tests.ranks import run_ranks


def _right_plans():
    model, _ = pair(QWEN, ring=2)
    model.enable_gradient_checkpointing()
    inputs = inputs_for(QWEN, text=1)
    train_once(model, inputs)
    before = {name: gradient.clone() for name, gradient in gradients_of(model).items()}
    report = cp_kernels.verify(model, **inputs)
    assert report.ok and report.first_divergence is None and "ok" in str(report)
    assert report.gradients.keys() == dict(model.named_parameters()).keys()
    assert model.training
    assert_same(gradients_of(model), before, tolerance=0)

    report = cp_kernels.verify(cp_kernels.parallelize(build(LTX2), ulysses=2), **inputs_for(LTX2))
    assert report.ok and len(report.outputs) == 2


def test_a_right_plan_passes_and_the_model_is_left_as_it_was():
    run_ranks(2, _right_plans)


def _by_local_position(module, args, output):
    return output * torch.linspace(1, 2, output.shape[1])[:, None]


def _wrong_plan():
    model, inputs = enable(build(FLUX), ring=2), inputs_for(FLUX, grid=(1, 4, 4), text=8)
    model.transformer_blocks[0].attn.to_v.register_forward_hook(
        Known(_by_local_position)
    )  # the built-in plan cannot know
    with torch.no_grad():
        assert not cp_kernels.verify(model, **inputs).ok
    report = cp_kernels.verify(model, **inputs)
    assert not report.ok and "FAILED" in str(report)
    assert report.first_divergence.startswith("transformer_blocks.0.attn")


def test_a_hook_that_reads_a_shards_length_is_caught_at_its_module():
    run_ranks(2, _wrong_plan)
