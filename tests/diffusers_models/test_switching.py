"""Choosing the backend and parallelism, in any order and by any route."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel, PyramidAttentionBroadcastConfig, attention_backend
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

import cp_kernels
from cp_kernels.model.state import parallelism_of
from cp_kernels.parallel import transport
from tests.diffusers_models.compare import (
    assert_infers_alike,
    assert_same,
    assert_trains_alike,
    config,
    enable,
    loss_of,
    pair,
    plain,
    train_once,
)
from tests.diffusers_models.zoo import FLUX, LTX, QWEN, build, inputs_for
from tests.ranks import make_mesh, run_ranks

EVEN = {"grid": (1, 4, 4), "text": 8}  # what diffusers' own hooks can split


def stock_hooks(model):
    registries = (module._diffusers_hook for module in model.modules() if hasattr(module, "_diffusers_hook"))
    return [name for registry in registries for name in registry.hooks]


def torch_hooks(model):
    return [hook for m in model.modules() for hook in (*m._forward_hooks, *m._forward_pre_hooks)]


def test_without_parallelism(caplog):
    model, inputs = build(QWEN), inputs_for(QWEN)
    expected = train_once(plain(build(QWEN)), inputs)
    with caplog.at_level("DEBUG", "cp_kernels"), attention_backend("native"):  # which undoes 0.38's global switch
        model(**inputs)
        assert not caplog.records
        with attention_backend("cp_triton"):
            assert_same(train_once(model, inputs), expected)
        assert caplog.records
        caplog.clear()
        model.set_attention_backend("cp_triton")
        assert_same(train_once(pickle.loads(pickle.dumps(model)), inputs), expected)
        assert caplog.records


@pytest.mark.parametrize("shape", [None, (5, 5), (1, 5), (5, 1, 1, 5), (3, 5, 5), (5, 3, 1, 5), (5, 1, 5, 1)])
def test_one_device_reads_arguments_as_the_native_backend_does(shape):
    query, key, value = torch.randn(3, 5, 5, 3, 8)  # the batch is as long as the sequence
    masks = [{"is_causal": True}] if shape is None else [{"attn_mask": m} for m in (torch.randn(shape),) * 2]
    if shape is not None:
        masks[1] = {"attn_mask": masks[1]["attn_mask"] > -1}
    for options in masks:
        got, expected = (
            dispatch_attention_fn(query, key, value, scale=0.3, **options, backend=AttentionBackendName(name))
            for name in ("cp_triton", "native")
        )
        assert_same(got, expected)


def _every_way_in(folder):
    twin, inputs = plain(build(FLUX)), inputs_for(FLUX)

    model = build(FLUX)
    model.enable_parallelism(config=config(ring=2))
    model.set_attention_backend("cp_triton")
    assert not stock_hooks(model)
    assert_trains_alike(copy.deepcopy(model), twin, inputs)
    with pytest.raises(RuntimeError, match="already applied"):
        model.enable_parallelism(config=config(ring=2))
    assert_trains_alike(cp_kernels.parallelize(model, ulysses=2), twin, inputs)
    assert_trains_alike(cp_kernels.parallelize(model), twin, inputs)

    twin.save_pretrained(place := folder / str(dist.get_rank()))
    model = FluxTransformer2DModel.from_pretrained(place, parallel_config=config(ulysses=2))
    model.set_attention_backend("cp_triton")
    assert_trains_alike(model, twin, inputs)

    cp_kernels.set_attention_backend("cp_triton")
    model = FluxTransformer2DModel.from_pretrained(place, parallel_config=config(ring=2, mesh=make_mesh(ring=2)))
    assert_trains_alike(model, twin, inputs)
    cp_kernels.set_attention_backend("native")
    assert stock_hooks(model)


def test_every_way_in(tmp_path):
    run_ranks(2, _every_way_in, tmp_path)


def _switching_away():
    twin, even = plain(build(FLUX, num_attention_heads=2)), inputs_for(FLUX, **EVEN) | {"return_dict": False}
    stock = build(FLUX, num_attention_heads=2)
    stock.enable_parallelism(config=config(ulysses=2))  # with no accelerator
    assert not torch_hooks(stock)
    expected_hooks, expected = stock_hooks(stock), stock(**even)[0]

    for _ in range(2):
        with attention_backend("cp_triton"):
            assert_trains_alike(stock, twin, inputs_for(FLUX))
        assert torch.equal(stock(**even)[0], expected)

    model = enable(build(FLUX, num_attention_heads=2), ulysses=2)
    model.set_attention_backend("native")
    parallelized = cp_kernels.parallelize(build(FLUX, num_attention_heads=2), ulysses=2)
    parallelized.reset_attention_backend()
    assert not torch_hooks(model) and len(torch_hooks(parallelized)) == 1  # which refuses a backward
    for switched in (model, parallelized):
        assert (stock_hooks(switched), parallelism_of(switched)) == (expected_hooks, None)
        assert torch.equal(switched(**even)[0], expected)

    model.set_attention_backend("cp_triton")
    model.enable_gradient_checkpointing()
    assert_trains_alike(model, twin, inputs_for(FLUX))
    loss = loss_of(model(**even))
    model.set_attention_backend("native")
    with pytest.raises(RuntimeError, match="between forward and backward"):
        loss.backward()

    ring_only = cp_kernels.parallelize(build(FLUX), mesh=make_mesh(ring=2)["ring"])
    with pytest.raises(ValueError, match='only "cp_triton" can run'):
        ring_only.set_attention_backend("native")
    assert_infers_alike(ring_only, plain(build(FLUX)), even)


def test_switching_away_restores_diffusers_hooks():
    run_ranks(2, _switching_away)


def _new_processors():
    for name in (QWEN, LTX):  # one processor then serves LTX's split keys and its whole ones
        model, twin = pair(name, ring=2)
        model.set_attn_processor(type(next(iter(model.attn_processors.values())))())
        model.enable_gradient_checkpointing()
        assert_trains_alike(model, twin, inputs_for(name))


def test_set_attn_processor_after_enabling():
    run_ranks(2, _new_processors)


def _different_inputs():
    model, twin = pair(FLUX, ring=2)
    inputs = inputs_for(FLUX)
    unseeded = inputs | {"hidden_states": inputs_for(FLUX, seed=dist.get_rank())["hidden_states"]}
    with pytest.raises(ValueError, match=r"disagree on the values of hidden_states.*seed the generator"):
        model(**unseeded)
    with pytest.raises(ValueError, match="disagree on the shape"):
        model(**inputs_for(FLUX, text=5 + dist.get_rank()))
    with cp_kernels.unsharded(model):
        assert_infers_alike(model, twin, unseeded)
    assert_infers_alike(model, twin, inputs)


def test_ranks_given_different_inputs_are_told_so():
    run_ranks(2, _different_inputs)


def count_all_gathers(model, inputs):
    """Every question to the other ranks is an all-gather, and so is the output's gather."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            transport, "all_gather", lambda *args, real=transport.all_gather: calls.append(args) or real(*args)
        )
        loss_of(model(**inputs)).backward()
    return len(calls)


def _steady_state():
    model = enable(build(QWEN), ring=2)
    assert count_all_gathers(model, inputs_for(QWEN)) > 1
    assert count_all_gathers(model, inputs_for(QWEN, grid=(1, 5, 5), text=4)) <= 1


def test_no_lengths_are_exchanged_even_at_a_new_shape():
    run_ranks(2, _steady_state)


def _bypass():
    model, twin = pair(FLUX, ring=2)
    with pytest.raises(RuntimeError, match="must match"):  # a failed call must not leave its state behind
        model(**inputs_for(FLUX) | {"txt_ids": torch.zeros(20, 3)})
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        model.single_transformer_blocks[0].attn(torch.ones(1, 4, 48))
    assert_infers_alike(model.forward, twin, inputs_for(FLUX))
    assert_infers_alike(model, twin, inputs_for(FLUX))

    model = build(FLUX)
    with attention_backend("native"):
        model.enable_parallelism(config=config(ring=2))
        model.transformer_blocks[0].attn.set_attention_backend("cp_triton")
        with pytest.raises(RuntimeError, match="for the whole model"):
            model(**inputs_for(FLUX, **EVEN))


def test_a_call_that_bypasses_the_hooks_raises():
    run_ranks(2, _bypass)


def _caches():
    model, twin = pair(FLUX, ring=2)
    for module in (model, twin):
        module.enable_cache(PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500))
    for seed in range(3):
        with model.cache_context("cond"), twin.cache_context("cond"):
            assert_infers_alike(model, twin, inputs_for(FLUX, seed=seed))


def test_a_cache_that_follows_a_schedule():
    run_ranks(2, _caches)
