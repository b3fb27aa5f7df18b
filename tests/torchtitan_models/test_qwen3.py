"""torchtitan's Qwen3 debug model on its own context-parallel path. `make test-torchtitan` has the environment."""

# ruff: noqa: E402

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.nn.attention.flex_attention import and_masks, create_mask
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from tests.ranks import run_ranks

pytest.importorskip("torchtitan")
# torchtitan imports these for mixtures of experts in a pipeline. torch 2.14 lacks them, and no dense model uses them.
for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(_name, type(_name, (), {}))

from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.validation import validate_context_parallel
from torchtitan.distributed import cuda_graph, parallelism_context
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common.attention import SlidingWindowFlexInnerAttention
from torchtitan.models.common.attention import attention as stock
from torchtitan.models.qwen3.flavors import build_model_config

from cp_kernels.integrations.torchtitan import RingAttentionTransform

pytestmark = pytest.mark.slow

POSITIONS = torch.cat([torch.arange(length) for length in (21, 1, 30, 12)])
TOKENS, LABELS = torch.randint(2048, (2, 64), generator=torch.Generator().manual_seed(0))
WINDOW = 5


def _reference(config):
    """FlexAttention has no backward on a CPU, so SDPA applies torchtitan's own masks."""
    model = config.build()
    model.init_states()
    for layer in model.layers.values():
        inner = layer.attention.inner_attention
        mods = [stock.get_causal_mask_mod(), stock.get_efficient_causal_mask_mod_for_packed_document(POSITIONS)]
        if isinstance(inner, SlidingWindowFlexInnerAttention):
            mods.append(stock.get_sliding_window_mask_mod(WINDOW))
        mask = create_mask(and_masks(*mods), 1, 1, 64, 64, "cpu")[0]

        def attend(q, k, v, *, scale, mask=mask, **_):
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
            return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)

        inner.forward = attend
    loss = cross_entropy(model(TOKENS, POSITIONS), LABELS, reduction="sum")
    loss.backward()
    return model, loss


def _compare(backend, balancer):
    world = dist.get_world_size()
    parallelism = ParallelismConfig(context_parallel_degree=world, context_parallel_load_balancer=balancer)
    with mock.patch.object(parallelism_context, "device_type", "cpu"):
        context = parallelism_context.ParallelismContext(1, 1, world, 1, 1, 1, world, enable_sequence_parallel=False)
        context.build_mesh()
    config = build_model_config("debugmodel", parallelism=parallelism, seq_len=64, attn_backend=backend)
    if backend == "flex":
        attention = config.layers[1].attention
        layouts = attention.inner_attention.sharding_config
        attention.inner_attention = SlidingWindowFlexInnerAttention.Config(window_size=WINDOW, sharding_config=layouts)
    reference, right = _reference(copy.deepcopy(config))

    config = RingAttentionTransform().transform(config)
    validate_context_parallel(config, parallelism)
    model = config.build()
    with context.activate_spmd():
        model._parallelize(context)
        model.init_states()  # which ties the head to the embedding again
        model.load_state_dict(reference.state_dict())
        batch = {"input": TOKENS, "labels": LABELS, "positions": POSITIONS}
        tokens, labels, inputs, _ = model.preprocess_inputs(batch, parallelism_context=context, parallelism=parallelism)
        assert len(tokens) == 64 // world
        loss = cross_entropy(model(tokens, **inputs), labels, reduction="sum")
        loss.backward()
        with pytest.raises(ValueError, match="preprocess_inputs"):
            model(tokens, inputs["positions"])
        warm_up = eval("lambda run: run()", {"__name__": cuda_graph.__name__})
        with pytest.raises(RuntimeError, match="disable_cuda_graphs"):
            warm_up(lambda: model(tokens, **inputs))

    dist.all_reduce(loss := loss.detach())
    torch.testing.assert_close(loss, right)
    for (name, parameter), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
        dist.all_reduce(parameter.grad)
        assert (parameter.grad - twin.grad).abs().max() <= 1e-4 * twin.grad.abs().max(), name


@pytest.mark.parametrize(
    ("world", "backend", "balancer"),
    [(2, "flex", HeadTailCPLoadBalancer.Config()), (2, "varlen", None), (4, "varlen", HeadTailCPLoadBalancer.Config())],
)
def test_loss_and_gradients_with_packed_documents(world, backend, balancer):
    run_ranks(world, _compare, backend, balancer)
