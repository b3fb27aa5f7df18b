"""State that one rank changes alone, copies of a model, errors in mid-call, and `unparallelize`."""

import copy
import io
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ModelMixin
from torch.distributed.device_mesh import init_device_mesh

import cp_kernels
from cp_kernels.model import compat, weights
from cp_kernels.model.state import THREAD, parallelism_of
from tests.diffusers_models import compare as diffusion
from tests.diffusers_models.test_patches import patched_methods
from tests.diffusers_models.test_user_plans import FLUX_PLAN
from tests.diffusers_models.zoo import FLUX, WAN, inputs_for
from tests.diffusers_models.zoo import build as build_diffusion
from tests.drift import assert_ranks_agree, overlapping, run_cases
from tests.model.scripts import assert_same_updates, loss_of, small_buckets, updates
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording
from tests.transformers_models.zoo import VOCABULARY, assert_close, build, build_pair, check_logits, check_loss, tokens

peft = pytest.importorskip("peft")
LORA = partial(peft.LoraConfig, r=2, target_modules=["q_proj"], init_lora_weights=False)


def _takes_the_first_ranks(model, reference, name):
    with pytest.warns(UserWarning, match=rf"weights differ \(\S*{name}"):
        assert_close(model(tokens()).logits, reference(tokens()).logits)
    assert_ranks_agree(*model.parameters())


def _weights_that_change_later():
    rank, (model, reference) = dist.get_rank(), build_pair()
    with (
        warnings.catch_warnings(action="error"),
        mock.patch.object(weights, "checksum", wraps=weights.checksum) as summed,
    ):
        updates(model)
    assert summed.call_count == len(list(model.parameters())), "an optimizer's step compares nothing again"

    if rank == 0:
        model.load_state_dict(reference.state_dict())
    _takes_the_first_ranks(model, reference, "embed_tokens")

    for each, seed in ((model, rank), (reference, 0)):
        torch.manual_seed(seed)
        each.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    _takes_the_first_ranks(model, reference, "embed_tokens")

    for attempt in range(2):
        for each, seed in ((model, rank), (reference, 0)):
            if attempt:
                each.delete_adapter("default")
            torch.manual_seed(seed + attempt)
            each.add_adapter(LORA())
        _takes_the_first_ranks(model, reference, "lora_A")


def _adapters_set_on_one_rank():
    model, reference = (peft.get_peft_model(each, LORA()) for each in build_pair())
    reference.load_state_dict(model.state_dict())
    model.add_adapter("other", LORA())
    layer = model.base_model.model.model.layers[1].self_attn.q_proj
    for change, restore, named in (
        (partial(layer.set_scale, "default", 3), partial(layer.set_scale, "default", 1), "scaling"),
        (partial(model.set_adapter, "other"), partial(model.set_adapter, "default"), "_active_adapter"),
        (model.merge_adapter, model.unmerge_adapter, "merged_adapters"),
        (model.disable_adapter_layers, model.enable_adapter_layers, "_disable_adapters"),
    ):
        model(tokens())
        if dist.get_rank():
            change()
        with pytest.raises(ValueError, match=rf"disagree on \S*q_proj\.{named}"):
            model(tokens())
        if dist.get_rank():
            restore()
        assert_close(model(tokens()).logits, reference(tokens()).logits)


def _dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, reference = build_pair(max_position_embeddings=16, rope_parameters=rope)
    check_logits(model, reference, input_ids=tokens())
    reference(tokens(1, 90))
    if dist.get_rank() == 0:
        with cp_kernels.unsharded(model):
            model(tokens(1, 90))
    for length in (19, 8, 19):
        check_logits(model, reference, input_ids=tokens(2, length))


def _a_copy_inside_unsharded():
    model, reference = build_pair()
    with cp_kernels.unsharded(model):
        duplicate = copy.deepcopy(model)
    check_loss(duplicate, reference, input_ids=tokens(), labels=tokens())  # which asserts that it ran sharded


def _overlapping_generation():
    for options in ({}, {"shard_generation": True}):
        model, reference = (each.eval() for each in build_pair(parallel={"ring": 2, **options}))
        prompts = [tokens(seed=seed) for seed in range(2)]
        calls = [partial(model.generate, ids, max_new_tokens=3, do_sample=False) for ids in prompts]
        for result, ids in zip(overlapping(model.model.layers[0], *calls), prompts, strict=True):
            assert torch.equal(result, reference.generate(ids, max_new_tokens=3, do_sample=False))
        check_loss(model, reference, input_ids=tokens(), labels=tokens())


def test_what_one_rank_changes_alone():
    cases = _weights_that_change_later, _adapters_set_on_one_rank, _dynamic_rope
    run_cases(2, *cases, _a_copy_inside_unsharded, _overlapping_generation)


def _saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def _run_loaded(file):
    model = torch.load(io.BytesIO(file), weights_only=False)
    if isinstance(model, ModelMixin):
        diffusion.assert_trains_alike(model, diffusion.plain(build_diffusion(WAN)), inputs_for(WAN))
    else:
        assert_same_updates(updates(model), updates(build()))


def _save_on_the_first_rank(ring, ulysses):
    files = [
        _saved(cp_kernels.parallelize(each, ring=ring, ulysses=ulysses)) for each in (build(), build_diffusion(WAN))
    ]
    dist.broadcast_object_list(files)
    _load_on_every_rank(files)
    return files


def _load_on_every_rank(files):
    for file in files:
        with recording() as traffic:
            _run_loaded(file)
        assert any(getattr(entry, "kind", "") == "all_to_all" for entry in traffic)


def _load_on_other_ranks(file):
    model = torch.load(io.BytesIO(file), weights_only=False)
    with pytest.raises(ValueError, match=r"Call cp_kernels\.parallelize on it again"):
        model(tokens())
    check_logits(cp_kernels.parallelize(model), build(), input_ids=tokens())


@pytest.mark.parametrize("ring", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_a_model_that_the_first_rank_saved_whole(ring):
    files = run_ranks(2 * ring, _save_on_the_first_rank, ring, 2)[0]
    run_ranks(2 * ring, _load_on_every_rank, files)
    run_ranks(3, _load_on_other_ranks, files[0])
    run_ranks(1, _load_in_a_plain_process, files)


def _load_in_a_plain_process(files):
    dist.destroy_process_group()
    for file in files:
        _run_loaded(file)


def _a_sharding_from_the_first_rank():
    whole = torch.randn(1, 11, 2, 8)
    for mesh in (make_mesh(2, 2), make_mesh(4), init_device_mesh("cpu", (2, 2), mesh_dim_names=("ulysses", "ring"))):
        dist.broadcast_object_list(sent := [cp_kernels.Sharding.balanced(11, mesh) if dist.get_rank() == 0 else None])
        local = sent[0].split(whole)
        out = sent[0].gather(cp_kernels.attention(local, local, local, sharding=sent[0], causal=True))
        torch.testing.assert_close(out, cp_kernels.attention(whole, whole, whole, causal=True))


def test_a_sharding_that_is_sent_becomes_the_receivers():
    run_ranks(4, _a_sharding_from_the_first_rank)


def _raise(error, *_):
    raise error


def _assert_restored(model, reference, before):
    assert torch.equal(torch.get_rng_state(), before) and THREAD.running.call is None
    assert "lm_head" not in vars(model) and torch.autograd.is_multithreading_enabled()
    model.zero_grad()
    # On another thread, which would wait for a lock that was kept.
    with ThreadPoolExecutor(1, "next") as pool:
        pool.submit(check_loss, model, reference, input_ids=tokens(), labels=tokens()).result()


def _one_rank_raises():
    model, reference = build_pair()
    is_culprit, before, layer = dist.get_rank() == 1, torch.get_rng_state(), model.model.layers[1]
    bad = tokens()
    bad[0, 9] = VOCABULARY
    with pytest.raises(IndexError, match="index out of range"):
        model(bad, labels=tokens())
    _assert_restored(model, reference, before)

    for module in (layer.input_layernorm, layer.mlp, model.lm_head):
        fail = partial(_raise, torch.OutOfMemoryError("out of memory"))
        with (
            module.register_forward_hook(fail if is_culprit else lambda *_: None),
            pytest.raises(torch.OutOfMemoryError, match="out of memory" if is_culprit else "rank 1: OutOfMemory"),
        ):
            loss_of(model, 0)
        _assert_restored(model, reference, before)

    with (
        model.register_forward_pre_hook(fail if is_culprit else lambda *_: None, prepend=True),
        pytest.raises(torch.OutOfMemoryError),
    ):
        loss_of(model, 0)
    _assert_restored(model, reference, before)

    def fail_in_backward(module, args, output):
        output.register_hook(partial(_raise, ZeroDivisionError()) if is_culprit else lambda _: None)

    with model.model.layers[0].mlp.register_forward_hook(fail_in_backward), small_buckets():
        loss = loss_of(model, 0)
        with (
            pytest.raises(ZeroDivisionError)
            if is_culprit
            else pytest.raises(RuntimeError, match="rank 1: its backward")
        ):
            loss.backward()
    _assert_restored(model, reference, before)


def _interrupts():
    model, reference = build_pair()
    before, interrupt = torch.get_rng_state(), partial(_raise, KeyboardInterrupt())
    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loss_of(model, 0)
    _assert_restored(model, reference, before)

    model, _ = diffusion.pair(FLUX, ring=2, num_layers=1, cp_plan=FLUX_PLAN)  # on sharded tensors
    inputs, before = inputs_for(FLUX), torch.get_rng_state()
    with model.norm_out.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**inputs)
    assert torch.equal(torch.get_rng_state(), before) and not torch._dynamo.config.disable


def _a_slow_rank():
    """It stays away for longer than a rank that failed waits for the others."""
    model, reference = build_pair()
    model.model.layers[0].register_forward_pre_hook(lambda *_: time.sleep(0.3 * dist.get_rank()))
    with mock.patch("cp_kernels.peers.agreement._REPORT_SECONDS", 0):
        check_logits(model, reference, input_ids=tokens())
        bad = tokens()
        bad[0, 0] = VOCABULARY  # on rank 0, which then goes on before rank 1 has heard of it
        with pytest.raises(IndexError):
            model(bad)
        check_logits(model, reference, input_ids=tokens())


def test_an_error_in_mid_call_is_raised_on_all_ranks_and_the_next_batch_works():
    run_cases(2, _one_rank_raises, _interrupts, _a_slow_rank)


def _a_compiled_model_raises():
    for compile_model in (partial(torch.compile, fullgraph=True), torch.compile, None):
        torch.compiler.reset()
        model, reference = build(num_hidden_layers=1), build(num_hidden_layers=1)
        if compile_model is None:
            model.compile(backend="eager")
        cp_kernels.parallelize(model)
        compiled = model if compile_model is None else compile_model(model, backend="eager")
        before, bad = torch.get_rng_state(), tokens()
        bad[0, 9] = VOCABULARY
        with pytest.raises(IndexError):
            compiled(bad)
        assert torch.equal(torch.get_rng_state(), before)
        check_logits(compiled, reference, input_ids=tokens())


@pytest.mark.slow
def test_a_compiled_model_that_raises_restores_the_generators():
    run_ranks(2, _a_compiled_model_raises)


def _traces(model):
    """What parallelizing may have left on a model."""
    parts = [
        *model.modules(),
        *(vars(module)["processor"] for module in model.modules() if "processor" in vars(module)),
    ]
    hooks = [len(compat.hooks_on(module)) for module in model.modules()]
    return (
        {(index, name) for index, part in enumerate(parts) for name in vars(part)},
        hooks,
        getattr(model.config, "_attn_implementation", None),
    )


def _unparallelize():
    model, reference = build(attn_implementation="sdpa"), build()
    model.gradient_checkpointing_enable()
    loss_of(model, 0)
    stock = _traces(model)
    for _ in range(2):
        check_loss(cp_kernels.parallelize(model), reference, input_ids=tokens(), labels=tokens())
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(build_pair()[0])), model):
        assert cp_kernels.unparallelize(each) is each and parallelism_of(each) is None
        ids = tokens(seed=dist.get_rank())
        with recording() as traffic:
            assert_close(each(ids, labels=ids).logits, reference(ids).logits)
        assert not traffic
    assert _traces(cp_kernels.unparallelize(model)) == stock

    apply = torch.autograd.function._SingleLevelFunction.__dict__.get("apply"), vars(torch.autograd.Function)["apply"]
    for parallelize in (cp_kernels.parallelize, partial(diffusion.enable, ring=2, cp_plan=FLUX_PLAN)):
        model, twin = build_diffusion(FLUX, num_layers=1), diffusion.plain(build_diffusion(FLUX, num_layers=1))
        model.set_attention_backend("cp_triton")
        stock = _traces(model)
        parallelize(model)(**inputs_for(FLUX))
        cp_kernels.unparallelize(model)
        diffusion.assert_trains_alike(model, twin, inputs_for(FLUX, seed=dist.get_rank()))
        assert _traces(model) == stock
        assert patched_methods() == {"enable_parallelism"}
    assert apply == (
        vars(torch.autograd.function._SingleLevelFunction).get("apply"),
        vars(torch.autograd.Function)["apply"],
    )


def test_unparallelize_gives_the_stock_model_back():
    run_ranks(2, _unparallelize)
