"""Losses, gradient conventions, wrappers and checkpointing."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from tests.ranks import run_ranks
from tests.transformers_models.zoo import (
    assert_close,
    assert_same_gradients,
    build,
    build_pair,
    check_logits,
    check_loss,
    project,
    tokens,
)

peft = pytest.importorskip("peft")


def _losses():
    model, reference = build_pair()
    ids = tokens(2, 20)
    for labelled in (slice(0, 3), slice(9, 12), slice(2, 20)):  # the first two leave one rank or the other with none
        labels = torch.full_like(ids, -100)
        labels[:, labelled] = ids[:, labelled]
        check_loss(model, reference, input_ids=ids, labels=labels)
        check_loss(model, reference, input_ids=ids, labels=labels, num_items_in_batch=torch.tensor(77))
    check_loss(model, reference, input_ids=ids, labels=ids, num_items_in_batch=5)
    check_loss(model, reference, input_ids=ids, labels=ids, shift_labels=tokens(2, 20, seed=1))


def test_loss_with_unequal_labels_and_a_given_count():
    run_ranks(2, _losses)


def _own_loss_function():
    model, reference = build_pair()
    ids = tokens()
    for each in (model, reference):
        each.loss_function = lambda logits, labels, **_: logits.cumsum(1).square().mean()
    loss, right = (each(ids, labels=ids).loss for each in (model, reference))
    torch.testing.assert_close(loss, right)
    (loss + right).backward()
    assert_same_gradients(model, reference)


def test_a_users_loss_function_gets_whole_logits():
    run_ranks(2, _own_loss_function)


def _chained(grad_reduction):
    model, reference = build_pair(parallel={"ring": 3, "grad_reduction": grad_reduction})
    for length in (10, 2):
        ids, gradients = tokens(2, length), []
        for each in (model, reference):
            embeddings = torch.randn(2, length, 24, generator=torch.Generator().manual_seed(0)).requires_grad_()
            logits = each(inputs_embeds=embeddings).logits
            (each(inputs_embeds=logits[..., :24], labels=ids).loss + project(logits)).backward()
            gradients.append(embeddings.grad)
        assert_close(*gradients, "the input's gradient")

        weight, right = model.lm_head.weight.grad.clone(), reference.lm_head.weight.grad
        dist.all_reduce(weight)
        assert_close(weight / (3 if grad_reduction == "mean" else 1), right, "the convention")
        cp_kernels.reduce_gradients(model)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("grad_reduction", ["mean", "sum"])
def test_chained_calls_and_input_gradients(grad_reduction):
    run_ranks(3, _chained, grad_reduction)


def _checkpointing():
    for family, reentrant in (("gemma2", False), ("gemma2", True), ("gpt2", False), ("gpt2", True)):
        model, reference = build_pair(family)
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": reentrant})
        for each in (model, reference):
            sum(each(ids, labels=ids).loss for ids in (tokens(2, 19), tokens(1, 12))).backward()
        assert_same_gradients(model, reference)


def test_recomputation_after_a_forward_of_another_length():
    run_ranks(2, _checkpointing)


def _two_models():
    pairs = [build_pair("llama", {"ring": 2}), build_pair("gpt2", {"ulysses": 2})]
    batches = [tokens(2, 19), tokens(1, 12)]
    for loss in [each(ids, labels=ids).loss for pair, ids in zip(pairs, batches, strict=True) for each in pair]:
        loss.backward()
    for model, reference in pairs:
        assert_same_gradients(model, reference)


def test_two_models_with_both_forwards_before_either_backward():
    run_ranks(2, _two_models)


def _deep_copy():
    original, _ = build_pair()
    model, reference = copy.deepcopy(original), build(initializer_range=0.2)
    model.load_state_dict(reference.state_dict())  # strict, so parallelize has added no key
    ids = tokens()
    with cp_kernels.unsharded(original):  # the copy has a state of its own
        check_loss(model, reference, input_ids=ids, labels=ids)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3, do_sample=False) for each in (model, reference)))
    assert all(parameter.grad is None for parameter in original.parameters())


def test_a_deep_copy_runs_its_own_weights():
    run_ranks(2, _deep_copy)


def _data_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    batches = [tokens(seed=seed) for seed in range(2)]
    ids = batches[mesh["data"].get_local_rank()]
    for wrapper in ("ddp", "fsdp before", "fsdp after"):
        model, reference = build(), build()
        if wrapper != "fsdp before":
            cp_kernels.parallelize(model, mesh=mesh)
        if wrapper == "ddp":
            model = DistributedDataParallel(model)
        else:
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (4,)))
        if wrapper == "fsdp before":
            cp_kernels.parallelize(model, mesh=mesh)
        for _ in range(2):
            model(input_ids=ids, labels=ids).loss.backward()
            (sum(reference(batch, labels=batch).loss for batch in batches) / 2).backward()
            assert_same_gradients(model, reference)
    with pytest.raises(ValueError, match="FSDP reduces gradients itself"):
        cp_kernels.reduce_gradients(model)


def test_ddp_and_fsdp_with_a_data_dimension():
    run_ranks(4, _data_parallel)


def _summed_under_averaging():
    ids = tokens()
    shard = lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,)))  # noqa: E731
    for name, wrap in (("DDP", DistributedDataParallel), ("FSDP", shard)):
        model = wrap(build_pair(parallel={"ring": 2, "grad_reduction": "sum"})[0])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                model(input_ids=ids, labels=ids).loss.backward()
        assert sum(f"{name} averages gradients" in str(warning.message) for warning in caught) == 1


def test_sum_warns_once_under_ddp_and_fsdp():
    run_ranks(2, _summed_under_averaging)


def _unused_on_one_rank():
    model, _ = build_pair()
    if dist.get_rank() == 0:
        model.lm_head.weight.grad = torch.full_like(model.lm_head.weight, 6.0)
    cp_kernels.reduce_gradients(model)
    assert (model.lm_head.weight.grad == 3.0).all()
    assert model.model.norm.weight.grad is None


def test_reduce_gradients_with_a_gradient_that_only_one_rank_has():
    run_ranks(2, _unused_on_one_rank)


def _lora():
    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ids = tokens()
    for model in (adapt(cp_kernels.parallelize(build(), ring=2)), cp_kernels.parallelize(adapt(build()), ring=2)):
        reference = adapt(build())
        loss, right = (each(input_ids=ids, labels=ids).loss for each in (model, reference))
        torch.testing.assert_close(loss, right)
        (loss + right).backward()
        assert_same_gradients(model, reference)
        check_logits(model, reference, input_ids=ids)


def test_lora_added_before_or_after():
    run_ranks(2, _lora)


def _autocast():
    model, plain = build_pair(attn_implementation="sdpa")
    ids = tokens()
    right = plain(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        error, plain_error = ((each(ids).logits - right).norm() for each in (model, plain))
    assert 0 < error <= 2 * plain_error


def test_autocast():
    run_ranks(2, _autocast)
