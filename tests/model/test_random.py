"""Random numbers inside a call: the ranks draw alike, except for their own tokens."""

import os
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models import compare as diffusion
from tests.diffusers_models import zoo
from tests.diffusers_models.test_drift import with_dropout
from tests.drift import by_rank, recording_masks, run_cases
from tests.known import Known
from tests.model.scripts import loss_of
from tests.transformers_models.tiny import preload, text_inputs, tiny_model
from tests.transformers_models.zoo import assert_same_gradients, build_pair, tokens

preload("opt")
DROPOUT = {"resid_pdrop": 0.3, "embd_pdrop": 0.3, "n_layer": 4}


class LayerDrop(nn.Module):
    def __init__(self, layer, taken, replay=None):
        super().__init__()
        self.layer, self.taken, self.replay = layer, taken, replay

    def forward(self, x, *args, **kwargs):
        self.taken.append(bool(torch.rand(1) < 0.5) if self.replay is None else self.replay.pop(0))
        return self.layer(x, *args, **kwargs) if self.taken[-1] else x


def _with_layer_drop(model, layers, taken, replay=None):
    for index, layer in enumerate(layers):
        layers[index] = LayerDrop(layer, taken, replay)
    return model


def _a_branch_around_each_layer(prepare=nn.Module.train):
    (model, reference), taken, replay = build_pair(num_hidden_layers=4), [], []
    prepare(model)
    _with_layer_drop(model, model.model.layers, taken)
    _with_layer_drop(reference, reference.model.layers, [], replay)
    torch.manual_seed(dist.get_rank())
    for seed in range(3):
        loss_of(model, seed).backward()
        replay += taken[-4:]
        loss_of(reference, seed).backward()
        assert_same_gradients(model, reference)
    assert by_rank(taken) == [taken] * 2 and len({tuple(taken[at : at + 4]) for at in (0, 4, 8)}) > 1


def _branches_beside_dropout():
    """Each rank has another number of tokens, and so draws another number of masks."""
    gradients = []
    for run in (lambda layer, *args, **kwargs: layer(*args, **kwargs), partial(checkpoint, use_reentrant=False)):
        model, taken = build_pair("gpt2", **DROPOUT)[0], []
        for layer in model.transformer.h:
            layer.forward = partial(run, LayerDrop(layer.forward, taken))
        ids = tokens()
        with recording_masks(model) as masks:
            losses = [model(ids, labels=ids).loss for _ in range(3)]
        model(ids)  # which finds that the hooks have gone, before the backward
        assert by_rank(taken) == [taken] * 2 and 0 < sum(taken) < len(taken)
        on_rows = [mask for each in masks.values() for mask in each if mask.shape[1] < 19]
        seen = [mask[0, :9] for own in by_rank(on_rows) for mask in own]
        assert len(torch.stack(seen).unique(dim=0)) == len(seen) > 10
        sum(losses).backward()
        gradients.append(diffusion.gradients_of(model))
    diffusion.assert_same(*gradients)


def _branches_in_other_modes():
    _a_branch_around_each_layer(nn.Module.eval)
    _a_branch_around_each_layer(lambda model: model.model.norm.compile(backend="eager"))


def _ranks_in_different_layers():
    model = build_pair()[0]
    _with_layer_drop(model, model.model.layers, [], [dist.get_rank() == 0, dist.get_rank() == 1])
    with pytest.raises(ValueError, match=r"the layer .*layers\.0.* on ranks \[0\], .*layers\.1"):
        model(tokens())


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.drawn = []

    def forward(self, x):
        self.drawn.append(torch.rand(()).item())
        return x


def _one_module_in_each_layer():
    model, noise = build_pair()[0], Noise()
    for layer in model.model.layers:
        layer.mlp.act_fn = noise
    model(tokens())
    assert by_rank(noise.drawn) == [noise.drawn] * 2 and len(set(noise.drawn)) == 2


def _a_configs_layerdrop():
    model = cp_kernels.parallelize(tiny_model("opt", layerdrop=0.5, dropout=0.2, num_hidden_layers=4)).train()
    counts = []
    for layer in model.model.decoder.layers:
        layer.fc1.register_forward_hook(lambda *_: counts.append(counts.pop() + 1))
    for _ in range(4):
        counts.append(0)
        model(**text_inputs()).logits.sum().backward()
    assert by_rank(counts) == [counts] * 2 and 0 < sum(counts) < 16


def _unknown_code_that_draws_nothing():
    model, before = build_pair()[0], torch.get_rng_state()
    for layer in model.model.layers:
        layer.forward = lambda *args, stock=layer.forward, **kwargs: stock(*args, **kwargs)
    loss_of(model, 0)
    assert torch.equal(torch.get_rng_state(), before)


def _whole_tensors_as_long_as_a_shard():
    model = with_dropout(diffusion.enable(zoo.build(zoo.LTX2, num_layers=1), ring=2), "all-linear")
    inputs = zoo.inputs_for(zoo.LTX2, grid=(1, 2, 5), text=5)  # and 5 tokens of audio
    for output in model(**inputs, return_dict=False):
        diffusion.assert_same(*by_rank(output.detach()))


def _with_checks_off():
    results = []
    for switch in "10":
        with mock.patch.dict(os.environ, CP_KERNELS_CHECK=switch):
            model = build_pair("gpt2", **DROPOUT | {"attn_pdrop": 0.3, "n_layer": 1})[0]
            model.lm_head.weight.data += dist.get_rank()
            tracked = with_dropout(diffusion.enable(zoo.build(zoo.WAN, num_layers=1), ring=2, cp_plan={}), "all-linear")
            inputs = zoo.inputs_for(zoo.WAN)
            torch.manual_seed(dist.get_rank())
            with pytest.warns(UserWarning, match="weights differ"):
                loss_of(model, 0).backward()
            sharding, x = cp_kernels.Sharding.contiguous(8, parallelism_of(model).grid), torch.ones(1, 4, 2, 8)
            dropped = cp_kernels.attention(x, x, x, sharding=sharding, dropout=0.5)
            results.append([diffusion.gradients_of(model), tracked(**inputs)[0], dropped, torch.get_rng_state()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_ranks_take_one_branch_and_drop_their_own_tokens():
    cases = _a_branch_around_each_layer, _branches_beside_dropout, _a_configs_layerdrop
    cases += _branches_in_other_modes, _ranks_in_different_layers, _one_module_in_each_layer
    run_cases(2, *cases, _unknown_code_that_draws_nothing, _whole_tensors_as_long_as_a_shard, _with_checks_off)


def _note_mask(masks, path, module, args, output):
    masks[path] = output != 0


def _every_plan():
    for name in zoo.ZOO:
        if not hasattr(diffusion.diffusers, name):
            continue
        model = diffusion.enable(zoo.build(name), ring=2)
        config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
        inputs, shapes = zoo.inputs_for(name, grid=(1, 4, 6), text=14), {}
        for path, module in model.named_modules():
            if isinstance(module, nn.Dropout) and module.p:
                module.register_forward_hook(Known(partial(_note_mask, shapes, path)))
        with cp_kernels.unsharded(model):
            model(**inputs)
        unsharded = dict(shapes)
        for output in model(**inputs, return_dict=False):
            diffusion.assert_same(*by_rank(output.detach()))
        for path, masks in shapes.items():
            if masks.ndim > 2 and masks.shape != unsharded[path].shape:
                assert not torch.equal(*by_rank(masks)), f"{name}.{path} repeats its mask on each shard"


@pytest.mark.extended
def test_each_plan_knows_which_of_its_tensors_are_whole():
    run_cases(2, _every_plan)
