"""The models that attend through FlexAttention, over several calls and beside torch's own function."""

import pytest
import torch

import cp_kernels
from tests.diffusers_models.catalog import build, inputs_for
from tests.diffusers_models.compare import assert_same, gradients_of, loss_of
from tests.diffusers_models.test_every_model import WithoutBfloat16
from tests.flex import flex_as_sdpa
from tests.ranks import run_ranks


def _animate(model):
    """The cache that the first pass fills holds sharded tensors."""
    return model(**inputs_for("WanAnimate2Transformer3DModel", model)).sample[0]


@torch.no_grad()
def _autoregress(model):
    inputs = inputs_for("AnyFlowFARTransformer3DModel")
    cache = [{name: torch.zeros(2, 1, 2, 256, 12) for name in ("full_cache", "compressed_cache")} for _ in model.blocks]

    def step(frames, partition, **flags):
        some = {name: inputs[name][:, frames] for name in ("hidden_states", "timestep", "r_timestep")}
        return model(**inputs | some | {"chunk_partition": partition}, kv_cache=cache, kv_cache_flag=flags).sample

    step(slice(3), [1, 2], is_cache_step=True)
    return step(slice(3, 5), [1, 2, 2], is_cache_step=False, num_cached_chunks=2)


def _sparse_video(model):
    inputs = inputs_for("Kandinsky5Transformer3DModel") | {"hidden_states": torch.randn(1, 2, 16, 32, 4)}
    inputs["visual_rope_pos"] = [torch.arange(size) for size in (2, 8, 16)]
    inputs["sparse_params"] = {"sta_mask": torch.eye(4, dtype=torch.bool)[None, None], "P": 0.3, "to_fractal": True}
    with WithoutBfloat16():
        return model(**inputs).sample


RUNS = {
    "WanAnimate2Transformer3DModel": _animate,
    "AnyFlowFARTransformer3DModel": _autoregress,
    "Kandinsky5Transformer3DModel": _sparse_video,
}


def _results(name, model):
    model.zero_grad()
    if (output := RUNS[name](model)).requires_grad:
        loss_of([output]).backward()
    return {"output": output} | gradients_of(model)


def _compare():
    for name in RUNS:
        model = build(name)
        model.set_attention_backend("flex" if name != "WanAnimate2Transformer3DModel" else "native")
        with flex_as_sdpa():
            expected = _results(name, model)
        cp_kernels.parallelize(model, ulysses=2)
        assert_same(_results(name, model), expected)


@pytest.mark.extended
def test_caches_and_sparse_attention():
    run_ranks(2, _compare)
