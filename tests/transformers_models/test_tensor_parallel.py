"""Context parallelism on a mesh that also has DTensor tensor parallelism, with the plans that the docs give."""

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import cp_kernels
from tests.ranks import run_ranks
from tests.transformers_models.zoo import assert_close, build, check_logits, check_loss, tokens


def _plan(sequence_parallel):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    rows = ("self_attn.o_proj", "mlp.down_proj")
    layer = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
    outer = {}
    if sequence_parallel:
        # Between the layers the tokens stay DTensors, which know their uneven sizes.
        by_token = {"output_layouts": Shard(1), "use_local_output": False}
        layer |= {name: RowwiseParallel(**by_token) for name in rows} | {
            "input_layernorm": SequenceParallel(),
            "post_attention_layernorm": SequenceParallel(),
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": Shard(1)},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        }
        outer = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), **by_token),
            "model.norm": SequenceParallel(),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
    return outer | {f"model.layers.*.{name}": style for name, style in layer.items()}


def _759_tokens():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "tensor"))
    ids = tokens(1, 759)
    for family in ("llama", "qwen3"):
        for sequence_parallel in (False, True):
            model, reference = (
                build(family, num_attention_heads=4, num_key_value_heads=2, pad_token_id=None) for _ in range(2)
            )
            plan = _plan(sequence_parallel)
            if family == "qwen3":  # these norms see only this rank's heads, so their gradients must be summed
                per_head = SequenceParallel(sequence_dim=2, use_local_output=True)
                plan |= {f"model.layers.*.self_attn.{name}": per_head for name in ("q_norm", "k_norm")}
            parallelize_module(model, mesh["tensor"], plan)
            if sequence_parallel:
                joined = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
                parallelize_module(model.model.norm, mesh["tensor"], joined)
            cp_kernels.parallelize(model, mesh=mesh)
            check_logits(model, reference, input_ids=ids)
            check_loss(model, reference, input_ids=ids, labels=ids)
            hidden, right = (each(ids, output_hidden_states=True).hidden_states[1] for each in (model, reference))
            assert_close(hidden.full_tensor() if sequence_parallel else hidden, right)


@pytest.mark.extended
def test_with_and_without_sequence_parallel():
    run_ranks(4, _759_tokens)
