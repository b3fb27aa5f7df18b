"""Gradients under every wrapper and mode of training."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cp_kernels
from tests.diffusers_models.compare import (
    assert_infers_alike,
    assert_same,
    assert_trains_alike,
    enable,
    gradients_of,
    loss_of,
    pair,
    plain,
    train_once,
)
from tests.diffusers_models.zoo import FLUX, HELIOS, QWEN, WAN, build, inputs_for
from tests.ranks import run_ranks
from tests.tolerance import rounding_floor


def _ddp():
    inputs = inputs_for(FLUX)
    expected = train_once(plain(build(FLUX)), inputs)
    for model in (cp_kernels.parallelize(build(FLUX), ring=2), enable(build(FLUX), ring=2)):
        assert_same(train_once(model, inputs, DistributedDataParallel(model)), expected)


def test_ddp_after_parallelize_and_after_enable_parallelism():
    run_ranks(2, _ddp)


def _fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ulysses"))
    batches = [inputs_for(FLUX, seed=1), inputs_for(FLUX, grid=(1, 3, 3), text=4, seed=2)]
    twin = plain(build(FLUX))
    sum(loss_of(twin(**batch)) / 2 for batch in batches).backward()
    for parallelize_first in (True, False):
        model = build(FLUX)
        if parallelize_first:
            cp_kernels.parallelize(model, mesh=mesh)
        for module in (*model.transformer_blocks, *model.single_transformer_blocks, model):
            fully_shard(module, mesh=mesh if parallelize_first else init_device_mesh("cpu", (4,)))
        if not parallelize_first:
            cp_kernels.parallelize(model, mesh=mesh)
        model.enable_gradient_checkpointing()
        loss_of(model(**batches[mesh.get_local_rank("data")])).backward()
        assert_same({name: g.full_tensor() for name, g in gradients_of(model).items()}, gradients_of(twin))


def test_fsdp2_on_a_mesh_with_a_data_dim():
    run_ranks(4, _fsdp)


def _reentrant(module, *args):
    return checkpoint(module, *args, use_reentrant=True)


def _wrap_blocks(model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("TransformerBlock"))


def _two_lengths_one_backward(name, turn_on):
    model, twin = pair(name, ring=2)
    # Rank 0 holds as many tokens of one as of the other.
    batches = [inputs_for(name, grid=(1, 3, 3)), inputs_for(name, grid=(1, 2, 5))]
    for module in (model, twin):
        turn_on(module)
        sum(loss_of(module(**batch)) for batch in batches).backward()
    assert_same(gradients_of(model), gradients_of(twin))


def _checkpoint_with(function, model):
    model.enable_gradient_checkpointing(function)


@pytest.mark.parametrize(
    ("name", "turn_on"),
    [
        (QWEN, partial(_checkpoint_with, None)),
        (HELIOS, partial(_checkpoint_with, None)),
        (WAN, partial(_checkpoint_with, _reentrant)),
        (QWEN, _wrap_blocks),
    ],
)
def test_recomputation_after_a_forward_of_another_length(name, turn_on):
    run_ranks(2, _two_lengths_one_backward, name, turn_on)


def _two_models():
    models = [pair(QWEN, ring=2), pair(FLUX, ulysses=2, num_attention_heads=2)]
    losses = []
    for (model, twin), name in zip(models, (QWEN, FLUX), strict=True):
        model.enable_gradient_checkpointing()
        losses += [loss_of(module(**inputs_for(name))) for module in (model, twin)]
    for loss in losses:
        loss.backward()
    for model, twin in models:
        assert_same(gradients_of(model), gradients_of(twin))


def test_two_models_with_both_forwards_before_either_backward():
    run_ranks(2, _two_models)


def _chained(model, **inputs):
    return model(**inputs | {"hidden_states": model(**inputs).sample.tanh()})


def _chains():
    for grad_reduction in ("mean", "sum"):
        model, twin = cp_kernels.parallelize(build(QWEN), ring=3, grad_reduction=grad_reduction), plain(build(QWEN))
        got = train_once(model, inputs_for(QWEN), partial(_chained, model))
        assert_same(got, train_once(twin, inputs_for(QWEN), partial(_chained, twin)))


def test_one_calls_output_feeds_the_next():
    run_ranks(3, _chains)


def _lora_config(model, targets=None):
    torch.manual_seed(3)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return LoraConfig(r=2, target_modules=targets or linears, init_lora_weights=False)


def add_lora(model, targets=None):
    model.add_adapter(_lora_config(model, targets))
    return model


def _lora():
    inputs, twin = inputs_for(QWEN), add_lora(plain(build(QWEN)))
    assert_trains_alike(enable(add_lora(build(QWEN)), ring=2), twin, inputs)

    model, without_lora = pair(QWEN, ulysses=2)
    assert_infers_alike(model, without_lora, inputs)
    assert_trains_alike(add_lora(model), twin, inputs)
    assert_infers_alike(model, twin, inputs | {"attention_kwargs": {"scale": 0.5}})
    model.unload_lora()
    assert_infers_alike(model, without_lora, inputs)
    assert_trains_alike(model, twin, inputs, get_peft_model(model, _lora_config(model)))


def test_lora_on_all_linear_layers_before_or_after():
    run_ranks(2, _lora)


def _autocast():
    model, twin = pair(FLUX, ring=2)
    inputs = inputs_for(FLUX)
    exact = train_once(twin, inputs)
    plain_bf16 = train_once(twin, inputs, torch.autocast("cpu", torch.bfloat16)(twin))
    got = train_once(model, inputs, torch.autocast("cpu", torch.bfloat16)(model))
    assert got["output 0"].dtype == torch.bfloat16
    floor = rounding_floor(exact.values())
    for name, right in exact.items():
        limit = (2 if "output" in name else 3) * (plain_bf16[name] - right).norm()
        assert (got[name] - right).norm() <= max(limit, floor), name


def test_autocast_is_as_accurate_as_unsharded():
    run_ranks(2, _autocast)


def _deep_copy():
    model, twin = pair(QWEN, ring=2)
    model.enable_gradient_checkpointing()
    inputs = inputs_for(QWEN)
    assert_trains_alike(model, twin, inputs)
    average, twins_average = copy.deepcopy(model), copy.deepcopy(twin)
    for module in (average, twins_average):
        for parameter in module.parameters():
            parameter.data *= 0.5
    with cp_kernels.unsharded(model):  # which must not reach the copy
        assert_trains_alike(average, twins_average, inputs)
    assert_trains_alike(add_lora(average), add_lora(twins_average), inputs)
    assert_trains_alike(model, twin, inputs)

    gc.disable()
    original = weakref.ref(model)
    del model
    assert original() is None
    assert_infers_alike(average, twins_average, inputs)


def test_a_deep_copy_runs_its_own_weights():
    run_ranks(2, _deep_copy)


def _saved_files(folder):
    model, twin = pair(QWEN, ring=2)
    model(**inputs_for(QWEN))
    assert list(model.state_dict()) == list(twin.state_dict())
    files = []
    for name, module in (("parallel", model), ("plain", twin)):
        module.save_pretrained(place := folder / f"{name}{dist.get_rank()}")
        files.append({path.name: path.read_bytes() for path in place.iterdir()})
    assert files[0] == files[1]


def test_state_dict_and_save_pretrained_are_unchanged(tmp_path):
    run_ranks(2, _saved_files, tmp_path)


def _loss_curve(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)  # Adam would hide a wrong scale
    losses = []
    for step in range(30):
        inputs = inputs_for(QWEN, grid=(1, 3, 3 + step % 3), text=3 + step % 5, seed=step)
        loss = torch.nn.functional.mse_loss(model(**inputs).sample, -inputs["hidden_states"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _thirty_steps():
    model, twin = pair(QWEN, ring=2)
    losses = _loss_curve(model)
    assert losses == pytest.approx(_loss_curve(twin), rel=1e-4)
    assert losses[-1] < losses[0] / 2


@pytest.mark.extended
def test_thirty_steps_follow_the_single_process_loss_curve():
    run_ranks(2, _thirty_steps)
