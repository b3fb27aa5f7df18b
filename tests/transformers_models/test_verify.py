"""`verify` passes right models, names the faulty module of wrong ones, and changes nothing."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import cp_kernels
from tests.known import Known
from tests.ranks import run_ranks
from tests.transformers_models.zoo import build, build_pair, packed_positions, tokens


def _right_models():
    ids = tokens()
    for family, dtype in (("gpt2", torch.float32), ("gemma2", torch.float32), ("qwen3", torch.bfloat16)):
        for grad_reduction in ("mean", "sum"):
            model = cp_kernels.parallelize(
                build(family, initializer_range=0.1).to(dtype), ring=2, grad_reduction=grad_reduction
            )
            for inputs, output in (
                ({}, ["logits"]),
                ({"labels": ids, "position_ids": packed_positions([5, 14])}, ["loss", "logits"]),
            ):
                report = cp_kernels.verify(model, input_ids=ids, **inputs)
                assert report.ok and report.first_divergence is None, report
                assert list(report.outputs) == [f"output.{name}" for name in output]
                assert list(report.gradients) == [name for name, _ in model.named_parameters()]


def test_right_models_pass():
    run_ranks(2, _right_models)


def _untouched():
    model = cp_kernels.parallelize(build("gpt2", attn_pdrop=0.1, resid_pdrop=0.1), ring=2)
    model.transformer.h[1].eval()
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    embeddings = torch.randn(2, 9, 24, requires_grad=True)
    before, random_state = copy.deepcopy(model), torch.get_rng_state()

    report = cp_kernels.verify(model, inputs_embeds=embeddings)
    assert report.ok and "input.inputs_embeds" in report.gradients, report
    assert embeddings.grad is None and torch.equal(torch.get_rng_state(), random_state)
    assert (model.lm_head.weight.grad == 1).all() and model.transformer.ln_f.weight.grad is None
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for module, was in zip(model.modules(), before.modules(), strict=True):
        assert (module.training, len(module._forward_hooks)) == (was.training, len(was._forward_hooks))


def test_the_model_is_left_as_it_was():
    run_ranks(2, _untouched)


def _wrong_forward():
    model, _ = build_pair()
    model.model.layers[1].mlp.act_fn.register_forward_hook(Known(lambda module, args, x: x - x.mean(1, keepdim=True)))
    return cp_kernels.verify(model, input_ids=tokens())


def test_mixing_tokens_outside_attention_is_traced_to_its_module():
    report, other = run_ranks(2, _wrong_forward)
    assert report == other and not report.ok
    assert report.first_divergence == "model.layers.1.mlp.act_fn"
    assert "FAILED" in str(report) and report.first_divergence in str(report)


def _wrong_backward():
    def normalise_gradient(module, args, x):
        x.register_hook(lambda gradient: gradient / gradient.norm())

    model, _ = build_pair()
    model.model.layers[0].mlp.down_proj.register_forward_hook(Known(normalise_gradient))
    return cp_kernels.verify(model, input_ids=tokens())


def test_a_fault_in_backward_alone_is_caught():
    report, _ = run_ranks(2, _wrong_backward)
    assert not report.ok and max(report.outputs.values()) < report.tolerance
    assert report.first_divergence.startswith("model.layers.0.")


def _under_fsdp():
    model = fully_shard(build_pair()[0], mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="before fully_shard"):
        cp_kernels.verify(model, input_ids=tokens())
    with torch.no_grad():
        report = cp_kernels.verify(model, input_ids=tokens())
    assert report.ok and report.outputs and not report.gradients


def test_under_fsdp_only_outputs_can_be_compared():
    run_ranks(2, _under_fsdp)
