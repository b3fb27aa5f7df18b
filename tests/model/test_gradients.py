"""After `backward`, every gradient is that of one device. The cases of one test share their ranks."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models import compare as diffusion
from tests.diffusers_models.test_user_plans import TOKENS, OwnModel
from tests.diffusers_models.zoo import QWEN, inputs_for
from tests.diffusers_models.zoo import build as build_diffusion
from tests.drift import run_cases
from tests.known import Known
from tests.model.scripts import (
    assert_same_updates,
    assert_trains_as_stock,
    loss_of,
    mixture,
    plain_step,
    small_buckets,
    updates,
)
from tests.transformers_models.zoo import assert_close, assert_same_gradients, build, build_pair, project, tokens

peft = pytest.importorskip("peft")


def _penalty(model):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def _accumulating(defers, model, optimizer, seed):
    for part in range(3):
        with cp_kernels.no_sync(model) if defers and part < 2 and parallelism_of(model) else nullcontext():
            loss_of(model, 3 * seed + part, 1, 5 + part).backward()
    optimizer.step()


def _clipping_then_reducing(model, optimizer, seed):
    loss_of(model, seed).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    if parallelism_of(model):
        cp_kernels.reduce_gradients(model)
    optimizer.step()


def _penalized(model, optimizer, seed):
    before = _penalty(model)  # whose gradients arrive last, where the other's arrive first
    (before + loss_of(model, seed, 1, 5) + loss_of(model, seed + 9, 1, 7) + _penalty(model)).backward()
    optimizer.step()


def _penalized_after(model, optimizer, seed):
    (loss_of(model, seed, 1, 5) + _penalty(model)).backward()
    optimizer.step()


def _checkpointed(reentrant, model, optimizer, seed):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    (loss_of(model, seed, 1, 5) + loss_of(model, seed + 9, 1, 7)).backward()
    optimizer.step()


def _unfreezing(model, optimizer, seed):
    model.requires_grad_(seed > 0).lm_head.requires_grad_()
    plain_step(model, optimizer, seed)


def _ordinary_loops():
    steps = [plain_step, _clipping_then_reducing, _penalized, _penalized_after, _unfreezing]
    steps += [partial(step, flag) for step in (_accumulating, _checkpointed) for flag in (False, True)]
    assert_trains_as_stock()
    with small_buckets():
        for step in steps:
            assert_trains_as_stock(step, mixture)


@pytest.mark.extended
def test_ordinary_loops_with_experts_that_only_some_ranks_reach():
    run_cases(2, _ordinary_loops)


def _compiled():
    def make():
        return build(num_hidden_layers=3)

    right = updates(make(), _penalized)
    for compile_whole in (True, False):
        model = cp_kernels.parallelize(make())
        for module in [model] if compile_whole else model.model.layers:
            module.compile(backend="aot_eager", fullgraph=True, dynamic=True)
        with small_buckets():
            assert_same_updates(updates(model, _penalized), right)


@pytest.mark.extended
def test_compiled_models_and_layers():
    run_cases(2, _compiled)


def _other_meshes():
    with small_buckets():
        for step in (plain_step, partial(_checkpointed, True)):
            assert_trains_as_stock(step, mixture, ring=2, ulysses=2)
        assert_trains_as_stock(
            partial(_accumulating, True), partial(build, hidden_size=21, num_attention_heads=3), ring=2, ulysses=2
        )


@pytest.mark.extended
def test_a_ring_of_ulysses_groups():
    run_cases(4, _other_meshes)


def _denoising(model, optimizer, seed):
    for part in range(2):
        inputs = inputs_for(QWEN, seed=2 * seed + part)
        (model(**inputs).sample.square().mean() + _penalty(model)).backward()
        if seed and parallelism_of(model):
            cp_kernels.reduce_gradients(model)
    optimizer.step()


def _after_enable_parallelism():
    model, twin = diffusion.pair(QWEN, ring=2, num_layers=1)
    assert_same_updates(updates(model, _denoising), updates(twin, _denoising))

    # A plan that gathers nothing: each rank makes a loss of its shard, and those add up.
    model, twin = diffusion.enable(OwnModel(), ring=2, cp_plan={"": {"hidden_states": TOKENS}}), OwnModel()
    x = torch.randn(2, 7, 24)
    for each in (model, diffusion.plain(twin)):
        each(x)[0].square().sum().backward()
    assert_same_gradients(model, twin)


def _another_backend():
    model = cp_kernels.parallelize(build_diffusion(QWEN, num_layers=1, num_attention_heads=2), ulysses=2)
    model.set_attention_backend("native")
    inputs = inputs_for(QWEN, grid=(1, 4, 4), text=8) | {"encoder_hidden_states_mask": None}
    with pytest.raises(RuntimeError, match=r"only its share of the gradients.*set_attention_backend"):
        model(**inputs).sample.sum().backward()
    model.set_attention_backend("cp_triton")
    diffusion.assert_trains_alike(
        model, diffusion.plain(build_diffusion(QWEN, num_layers=1, num_attention_heads=2)), inputs
    )


def _no_labels():
    model, reference = build_pair()
    ids = tokens()
    for count in ({}, {"num_items_in_batch": 0}, {"num_items_in_batch": torch.tensor(0)}):
        losses = [each(ids, labels=torch.full_like(ids, -100), **count).loss for each in (model, reference)]
        sum(losses).backward()
        assert all(loss.isnan() for loss in losses) and not model.lm_head.weight.grad.any()
        assert_same_gradients(model, reference)


def _sparse_embedding():
    model, reference = build_pair()
    for each in (model, reference):
        each.model.embed_tokens.sparse = True
        for seed in range(2):
            loss_of(each, seed).backward()
    cp_kernels.reduce_gradients(model)
    result, right = (each.model.embed_tokens.weight.grad.coalesce() for each in (model, reference))
    assert torch.equal(result.indices(), right.indices())
    assert_close(result.values(), right.values())


def _overflow_on_one_rank():
    model, reference = build_pair()
    results = []
    for each in (model, reference):
        scaler, overflows = torch.amp.GradScaler("cpu"), []

        def spoil(module, args, output, overflows=overflows, each=each):
            if overflows.pop() and (
                each is reference or dist.get_rank()
            ):  # below the lowest attention, so that no other rank's tokens see it
                output.register_hook(lambda gradient: gradient * torch.inf)

        def step(model, optimizer, seed, scaler=scaler, overflows=overflows):
            overflows.append(seed == 1)
            scaler.scale(loss_of(model, seed)).backward()
            scaler.step(optimizer)
            scaler.update()

        each.model.layers[0].input_layernorm.register_forward_hook(Known(spoil))
        results.append(updates(each, step))
        assert scaler.get_scale() == 2.0**15
    assert_same_updates(*results)


def _adapter_added_later():
    results = []
    for model in build_pair():
        loss_of(model, 0).backward()
        model.zero_grad()
        torch.manual_seed(1)
        results.append(updates(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))))
    assert_same_updates(*results)


class Wrapper(nn.Module):
    def __init__(self, decoder, seed):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.decoder = nn.Embedding(61, 24), decoder
        torch.manual_seed(seed)
        self.head = nn.Linear(24, 3)

    def forward(self, ids):
        return self.head(self.decoder(inputs_embeds=self.before(ids)).last_hidden_state)


def _wrapped_step(model, optimizer, seed):
    model(tokens(seed=seed)).square().mean().backward()
    optimizer.step()


def _modules_before_and_after():
    right = updates(Wrapper(build().model, 0), _wrapped_step)
    assert_same_updates(updates(Wrapper(cp_kernels.parallelize(build().model), 0), _wrapped_step), right)

    unseeded = cp_kernels.parallelize(Wrapper(build().model, dist.get_rank()))
    with pytest.warns(UserWarning, match=r"weights differ \(head\.weight"):
        unseeded(tokens())
    assert_same_updates(updates(unseeded, _wrapped_step), right)

    with pytest.raises(ValueError, match=r"gradient of the model's output.*manual_seed"):
        updates(Wrapper(cp_kernels.parallelize(build().model), dist.get_rank()), _wrapped_step)


def _a_loss_from_a_hook_on_the_decoder():
    model, reference = build_pair()
    for each in (model, reference):
        kept = []
        each.model.register_forward_hook(lambda module, args, output, kept=kept: kept.append(output[0]))
        each(tokens())
        project(kept[0]).backward()
    assert_same_gradients(model, reference)


def _tensors_that_are_not_the_models():
    results = []
    for model in build_pair():
        side = _with_a_side_network(model)
        loss_of(model, 0).backward()
        results.append([side.weight.grad, *torch.autograd.grad(loss_of(model, 1), side.bias)])
    for model, result in zip(build_pair(), results, strict=True):
        lent = {name: x.detach().requires_grad_() for name, x in model.named_parameters()}
        loss = torch.func.functional_call(model, lent, kwargs={"input_ids": tokens(), "labels": tokens()}).loss
        result += torch.autograd.grad(loss, list(lent.values()))
    assert_same_updates(*results)


def _with_a_side_network(model):
    torch.manual_seed(1)
    side = nn.Linear(24, 24)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output + side(args[0]))
    return side


def _a_side_network_in_a_reentrant_checkpoint():
    results = []
    for model in build_pair():
        side = _with_a_side_network(model)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        loss_of(model, 0).backward()
        results.append([x.grad for x in (*side.parameters(), *model.parameters())])
    assert_same_updates(*results)


def _compiled_with_tensors_that_are_not_the_models():
    """A side network's, and one that is computed before the call and lent to the model."""
    results = []
    for model, backend in zip(build_pair(num_hidden_layers=1), ("aot_eager", None), strict=True):
        side, source = _with_a_side_network(model), torch.ones(24, requires_grad=True)
        if backend:
            model.compile(backend=backend)
        lent = {"model.norm.weight": source * 2}
        loss = torch.func.functional_call(model, lent, kwargs={"input_ids": tokens(), "labels": tokens()}).loss
        lent["model.norm.weight"].retain_grad()
        loss.backward()
        results.append([x.grad for x in (*side.parameters(), source, *lent.values(), model.lm_head.weight)])
    assert_same_updates(*results)


@pytest.mark.extended
def test_a_compiled_model_with_tensors_that_are_not_its_own():
    run_cases(2, _compiled_with_tensors_that_are_not_the_models)


def _unparallelized_before_the_backward():
    model, reference = build_pair()
    loss = loss_of(model, 0)
    cp_kernels.unparallelize(model)
    gc.collect()
    (loss + loss_of(reference, 0)).backward()
    assert_same_gradients(model, reference)


def test_the_faults_of_whole_scripts():
    run_cases(
        2,
        _after_enable_parallelism,
        _another_backend,
        _no_labels,
        _sparse_embedding,
        _overflow_on_one_rank,
        _adapter_added_later,
        _modules_before_and_after,
        _a_loss_from_a_hook_on_the_decoder,
        _tensors_that_are_not_the_models,
        _a_side_network_in_a_reentrant_checkpoint,
        _unparallelized_before_the_backward,
    )
