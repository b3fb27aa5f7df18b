"""`tiled_mlp=True`: the unsharded model's results, with activations that do not follow the length."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import cp_kernels
from bench.meter import Meter
from cp_kernels.model import tiled_mlp
from tests.marks import extended
from tests.ranks import run_ranks
from tests.transformers_models.compare import compare_gradients, compare_step
from tests.transformers_models.zoo import build, build_pair, check_loss, project, tokens

TILED = {"ring": 2, "tiled_mlp": True}


def _rows_of_products(model, **inputs):
    """The most rows that a product of the MLP's width gets, forward and backward."""
    rows = []

    class Watch(Meter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default and args[1].shape[1] == 32:
                rows.append(args[0].shape[0])
            return super().__torch_dispatch__(op, types, args, kwargs)

    with Watch():
        model(**inputs).logits.sum().backward()
    model.zero_grad()
    return max(rows)


def _exact(family):
    ids = tokens(2, 301)  # two tiles on each rank, the second ragged
    model, reference = build_pair(family, TILED)
    compare_step(pickle.loads(pickle.dumps(model)), reference, input_ids=ids)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=1e-4, atol=1e-4)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        check_loss(model, reference, input_ids=ids, labels=ids)


@pytest.mark.parametrize("family", ["llama", *extended("gemma2", "gpt2")])
def test_it_is_exact(family):
    run_ranks(2, _exact, family)


def _hooks():
    ids, seen = tokens(2, 301), []
    model, reference = build_pair(parallel=TILED, num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, args, out: seen.append(out.shape[1]))
    compare_step(model, reference, input_ids=ids)
    assert _rows_of_products(model, input_ids=ids) == 256
    mlp.up_proj.register_forward_hook(lambda _, args, out: seen.append(out.shape[1]))
    with pytest.warns(UserWarning, match="tiled_mlp leaves 1 MLPs whole"):
        compare_step(model, reference, input_ids=ids)
    assert set(seen) == {301}
    assert "forward" not in vars(cp_kernels.unparallelize(model).model.layers[0].mlp)
    with pytest.raises(ValueError, match="tiled_mlp finds no MLP"):
        cp_kernels.parallelize(build("gpt_oss"), **TILED)


@pytest.mark.extended
def test_hooks_see_the_whole_sequence():
    run_ranks(2, _hooks)


def _lora():
    peft, ids = pytest.importorskip("peft"), tokens(2, 301)
    config = peft.LoraConfig(r=2, target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(build(num_hidden_layers=1), config)
    model = cp_kernels.parallelize(copy.deepcopy(reference), **TILED)
    compare_step(model, reference, input_ids=ids)
    assert _rows_of_products(model, input_ids=ids) == 256


@pytest.mark.extended
def test_with_lora():
    pytest.importorskip("peft")
    run_ranks(2, _lora)


def _growth_of_the_peak(tiled):
    """In bytes for each token of a rank."""
    model = cp_kernels.parallelize(build(intermediate_size=2048, num_hidden_layers=1), ring=2, tiled_mlp=tiled)
    peaks = []
    for ids in (tokens(1, 1024), tokens(1, 2048)):
        with Meter() as meter:
            model(ids, labels=ids).loss.backward()
        model.zero_grad()
        peaks.append(meter.peak_bytes)
    return (peaks[1] - peaks[0]) / 512


def _growths():
    return [_growth_of_the_peak(tiled) for tiled in (False, True)]


@pytest.mark.extended
def test_the_activations_do_not_grow():
    for whole, tiled in run_ranks(2, _growths):
        assert tiled < 2048 * 4 / 2 and whole > 4 * 2048 * 4  # half of one activation, and four


def test_the_tiles_gradients_are_rounded_once():
    mlp, x = nn.Linear(1, 1, bias=False).bfloat16(), torch.ones(1, 300 * 256, 1, dtype=torch.bfloat16)
    tiled_mlp._in_tiles(mlp, mlp.forward, x).sum().backward()
    assert mlp.weight.grad.item() == 300 * 256  # a sum in bf16 stops growing at 256 tiles


def test_backward_draws_the_forwards_dropout():
    mlp, x = nn.Sequential(nn.Dropout(0.5)), torch.ones(1, 600, 4, requires_grad=True)
    (out := tiled_mlp._in_tiles(mlp, mlp.forward, x)).sum().backward()
    assert torch.equal(x.grad, out) and not torch.equal(out[:, :256], out[:, 256:512])


def _flux():
    from bench.suites.warm import flux

    reference, inputs = flux(1)
    inputs |= {"hidden_states": torch.randn(1, 600, 4), "img_ids": torch.rand(600, 3)}
    planned, hooked, without_a_plan = (copy.deepcopy(reference) for _ in range(3))
    hooked.transformer_blocks[0].register_forward_hook(lambda *_: None)  # so it runs on sharded tensors
    without_a_plan._cp_plan = None
    for model in (planned, hooked, without_a_plan):
        cp_kernels.parallelize(model, **TILED)
        with mock.patch.object(tiled_mlp, "checkpoint", wraps=tiled_mlp.checkpoint) as tiles:
            outs = [each(**inputs).sample for each in (model, reference)]
        assert tiles.call_count == 2
        torch.testing.assert_close(*outs, rtol=1e-4, atol=1e-4)
        sum(map(project, outs)).backward()
        compare_gradients(model, reference)


@pytest.mark.extended
def test_a_diffusers_model():
    pytest.importorskip("diffusers")
    run_ranks(2, _flux)
