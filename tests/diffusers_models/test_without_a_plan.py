"""Models with no `_cp_plan`: turning it on, training, offloading and compiling."""

import copy
import logging
import pickle
import re
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from diffusers import UNet2DConditionModel
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from peft import LoraConfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cp_kernels
from tests.diffusers_models import catalog
from tests.diffusers_models.compare import (
    assert_infers_alike,
    assert_same,
    assert_trains_alike,
    config,
    gradients_of,
    loss_of,
    train_once,
)
from tests.marks import extended
from tests.ranks import run_ranks

SD3, CHROMA, SANA = "SD3Transformer2DModel", "ChromaTransformer2DModel", "SanaTransformer2DModel"
COGVIDEO = "CogVideoXTransformer3DModel"


def pair(name, **options):
    return cp_kernels.parallelize(catalog.build(name), **options or {"ring": 2}), catalog.build(name)


def sd3_inputs(height=3, text=7):
    inputs = catalog.inputs_for(SD3)
    return inputs | {"hidden_states": torch.randn(2, 4, height, 5), "encoder_hidden_states": torch.randn(2, text, 32)}


def rows_seen(model, inputs):
    """Of the last block's feed-forward layer, on this rank."""
    rows = []
    layer = model.transformer_blocks[-1].ff
    with layer.register_forward_hook(lambda *call: rows.append(getattr(call[2], "local", call[2]).shape[1])):
        model(**inputs)
    return rows[0]


def _ways_in(folder):
    twin = catalog.build(SD3)
    twin.save_pretrained(folder := folder / str(dist.get_rank()))
    models = [catalog.build(SD3) for _ in range(3)]
    models[0].enable_parallelism(config=config(ulysses=2))
    models[1].set_attention_backend("cp_triton")  # which old-style processors do not remember
    plan = {"transformer_blocks.0": {"hidden_states": ContextParallelInput(1)}, "proj_out": ContextParallelOutput(1)}
    models[1].enable_parallelism(config=config(ring=2), cp_plan=plan)
    cp_kernels.parallelize(models[2])
    models.append(type(twin).from_pretrained(folder, parallel_config=config(ring=2)))
    models += [copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))]
    for model in models:
        assert_trains_alike(model, twin, sd3_inputs())
        assert rows_seen(model, sd3_inputs()) == (8, 7)[dist.get_rank()]
    assert cp_kernels.verify(models[1], **sd3_inputs()).ok
    assert_trains_alike(models[0], twin, sd3_inputs(text=1))
    with cp_kernels.unsharded(models[0]):
        assert rows_seen(models[0], sd3_inputs()) == 15
    with pytest.raises(ValueError, match='only "cp_triton" can split SD3'):
        models[0].set_attention_backend("native")
    with pytest.raises(RuntimeError, match="outside a call of the model"):  # its gradients would be counted twice
        cp_kernels.parallelize(catalog.build(SD3), grad_reduction="sum").transformer_blocks[0].attn(
            torch.ones(1, 4, 32)
        )


def _a_unet(folder):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    twin = UNet2DConditionModel(**blocks, block_out_channels=[16], norm_num_groups=2, cross_attention_dim=8)
    inputs = {"sample": torch.randn(1, 4, 3, 5), "timestep": 3, "encoder_hidden_states": torch.randn(1, 7, 8)}
    assert_trains_alike(cp_kernels.parallelize(copy.deepcopy(twin), ring=2), twin, inputs)


def _gathers_are_reported(folder):
    model, inputs = pair(SANA)[0], catalog.inputs_for(SANA)
    inputs["hidden_states"] = torch.randn(2, 4, 5, 4)  # the ranks' tokens are not whole rows, so it gathers them
    with patch.object(logging.getLogger("cp_kernels"), "warning") as warn, torch.no_grad():
        model(**inputs)
        report = cp_kernels.verify(model, **inputs)
    (place,) = report.gathers
    assert re.fullmatch(r"unflatten at .*sana_transformer\.py:\d+", place) and place in str(report), place
    assert report.ok, report
    assert [call.args[1] for call in warn.call_args_list] == [place] * (dist.get_rank() == 0)


def _ddp_lora_and_autocast(folder):
    model, twin = pair(SD3, ulysses=2)
    for module in (model, twin):
        torch.manual_seed(3)
        module.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_k", "to_out.0"], init_lora_weights=False))
        module.enable_gradient_checkpointing()
    inputs = sd3_inputs()
    expected = train_once(twin, inputs)
    assert_same(train_once(model, inputs, DistributedDataParallel(model)), expected)

    def error_under_autocast(module):
        got = train_once(module, inputs, torch.autocast("cpu", torch.bfloat16)(module))
        assert got["output 0"].dtype == torch.bfloat16
        return sum((got[name] - x).norm() / x.norm() for name, x in expected.items())

    assert error_under_autocast(model) <= 2 * error_under_autocast(twin)


def _checkpoints(folder):
    def offloaded(module, *args):
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(module, *args, use_reentrant=False)

    for turn_on in (
        lambda m: m.enable_gradient_checkpointing(offloaded),
        lambda m: m.enable_gradient_checkpointing(lambda *args: checkpoint(*args, use_reentrant=True)),
        lambda m: apply_activation_checkpointing(m, check_fn=lambda part: "Block" in type(part).__name__),
    ):
        model, twin = pair(SD3)
        for module in (model, twin):
            turn_on(module)
            sum(loss_of(module(**sd3_inputs(height))) for height in (3, 4)).backward()
        assert_same(gradients_of(model), gradients_of(twin))


def _fsdp(folder):
    model, twin = pair(SD3)
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    first, last = model.transformer_blocks[0], model.transformer_blocks[-1]
    loss_of(twin(**sd3_inputs())).backward()
    reduced = []  # a block's gradients are reduced, and its weights freed, before the backward leaves the blocks

    def watch(module, args, output):
        output.local.register_hook(lambda _: reduced.append(last.attn.to_q.weight.grad is not None))

    with first.ff.register_forward_hook(watch):
        loss_of(model(**sd3_inputs())).backward()
    assert reduced == [True] and hasattr(last.attn.to_q.weight.grad, "full_tensor")
    model.enable_gradient_checkpointing()
    loss_of(model(**sd3_inputs())).backward()
    assert_same({name: g.full_tensor() / 2 for name, g in gradients_of(model).items()}, gradients_of(twin))


def _dropout(folder):
    """With a seed for each rank, a mask on a whole tensor must still be one mask."""
    model, inputs = pair(COGVIDEO)[0].train(), catalog.inputs_for(COGVIDEO)
    model.time_embedding.act = torch.nn.Dropout(0.5)
    model.transformer_blocks[0].ff.net[1].p = 0.5
    results = []
    for seed in (dist.get_rank(), 0):
        torch.manual_seed(seed)
        results.append(train_once(model, inputs))
        model.enable_gradient_checkpointing()
    assert_same(*results)
    assert not torch.allclose(model(**inputs).sample, results[0]["output 0"])


def _offloading(folder):
    for kind in ("leaf_level", "block_level"):
        model, twin = pair(SD3)
        with patch.object(torch.accelerator, "current_accelerator", lambda: torch.device("cpu")):
            model.enable_group_offload(torch.device("cpu"), offload_type=kind, num_blocks_per_group=1)
        for height in (3, 4):
            with torch.inference_mode():
                assert_infers_alike(model, twin, sd3_inputs(height))


@pytest.mark.parametrize(
    "case",
    [
        _ways_in,
        _a_unet,
        _gathers_are_reported,
        _ddp_lora_and_autocast,
        _dropout,
        _offloading,
        *extended(_checkpoints, _fsdp),
    ],
)
def test_a_model_with_no_plan(case, tmp_path):
    run_ranks(2, case, tmp_path)
