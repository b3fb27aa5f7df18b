"""`map_logits` against the same function of the unsharded models' whole logits."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from cp_kernels import map_logits
from tests.ranks import run_ranks
from tests.shares import sum_shares
from tests.transformers_models.test_head import IDS, Allocations, _adapted
from tests.transformers_models.zoo import (
    assert_close,
    assert_same_gradients,
    build,
    build_pair,
    packed_positions,
    project,
    tokens,
)


def z_loss(logits):
    return logits.float().logsumexp(-1).square()


def entropy(logits):
    log_probs = logits.float().log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def divergence(student, teacher):
    student, teacher = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum(-1)


def check(function, *pairs, wrapped=None, **inputs):
    models, references = zip(*pairs, strict=True)
    inputs = {"input_ids": IDS[:, :29]} | inputs
    result = map_logits(function, *(wrapped or models), **inputs)
    right = function(*(reference(**inputs, use_cache=False).logits for reference in references))
    assert_close(result, right)
    project(result).backward()
    project(right).backward()
    for model, reference in pairs:
        if any(parameter.requires_grad for parameter in reference.parameters()):
            sum_shares(model)
            assert_same_gradients(model, reference)


def frozen(pair):
    return [model.requires_grad_(False) for model in pair]


def teacher_pair(**parallel):
    """Its window and its mesh place its tokens otherwise than the student's."""
    return build_pair("gemma2", parallel or {"ulysses": 2}, hidden_size=12, final_logit_softcapping=1.5)


def _functions():
    student = build_pair()
    check(entropy, student)
    check(divergence, student, frozen(teacher_pair()))
    check(divergence, student, teacher_pair(), position_ids=packed_positions([20, 9], [29]))
    with torch.no_grad():
        is_early = map_logits(lambda logits: logits.argmax(-1) < 30, student[0], input_ids=IDS)
    assert torch.equal(is_early, student[1](IDS).logits.argmax(-1) < 30) and is_early.any()

    scale = torch.ones((), requires_grad=True)
    for function, options, message in (
        (lambda logits: logits.sum(), {}, "one value for each token"),
        (lambda logits: z_loss(logits * scale), {}, "detach that tensor"),
        (z_loss, {"labels": IDS}, "mask the result"),
    ):
        with pytest.raises(ValueError, match=message):
            map_logits(function, student[0], input_ids=IDS, **options)
    with cp_kernels.unsharded(student[0]), pytest.raises(ValueError, match="for all or none"):
        map_logits(divergence, student[0], teacher_pair()[0], input_ids=IDS)
    with pytest.raises(TypeError, match="one or more models"):
        map_logits(student[0], input_ids=IDS)
    check(z_loss, student)


def test_values_and_gradients():
    run_ranks(2, _functions)


def _other_heads():
    check(
        divergence,
        build_pair(parallel={"ring": 2, "grad_reduction": "sum"}),
        teacher_pair(ring=2, grad_reduction="sum"),
    )
    check(z_loss, build_pair(tie_word_embeddings=True), input_ids=IDS[:, :1])
    check(
        z_loss,
        [
            cp_kernels.parallelize(_adapted(build(), target_modules=["lm_head"]), ring=2),
            _adapted(build(), target_modules=["lm_head"]),
        ],
    )
    hooked = build_pair()
    for model in hooked:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    check(lambda student, teacher: divergence(student.div_(2), teacher), hooked, frozen(teacher_pair()))

    model, reference = build_pair()
    with cp_kernels.unsharded(model):
        ids = tokens(seed=dist.get_rank())
        assert_close(map_logits(entropy, model, input_ids=ids), entropy(reference(ids).logits))
    with torch.autocast("cpu", torch.bfloat16):
        result, right = map_logits(z_loss, model, input_ids=IDS), z_loss(model(IDS).logits)
    torch.testing.assert_close(result, right)
    gradients = [torch.autograd.grad(x.sum(), model.lm_head.weight)[0] for x in (result, right)]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()

    student, teacher = build_pair(), frozen(teacher_pair())
    check(divergence, student, teacher, wrapped=[DistributedDataParallel(student[0]), teacher[0]])
    mesh = init_device_mesh("cpu", (2,))
    for shards_head in (False, True):
        pairs = build_pair(), frozen(teacher_pair())
        for model, _ in pairs:
            for module in (*model.model.layers, *[model.lm_head] * (shards_head and model is pairs[0][0]), model):
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        check(divergence, *pairs)


@pytest.mark.extended
def test_other_heads_and_wrappers():
    run_ranks(2, _other_heads)


def _under_zero_3():
    from tests.model.test_deepspeed import _engine, as_under_torchrun, deepspeed

    as_under_torchrun()
    (student, reference), (teacher, its_reference) = build_pair(), frozen(teacher_pair())
    engine, start = _engine(student, 3), copy.deepcopy(reference)
    with Allocations() as seen:
        engine.backward(map_logits(divergence, engine, teacher, input_ids=IDS).mean())
        engine.step()
        engine.backward(engine(IDS, labels=IDS).loss - cp_kernels.log_probs(engine, input_ids=IDS).mean())
        engine.step()
    assert seen.tokens == 12

    loss = divergence(reference(IDS).logits, its_reference(IDS).logits).mean() + 2 * reference(IDS, labels=IDS).loss
    loss.backward()
    with deepspeed.zero.GatheredParameters(list(student.parameters())):
        for new, old, right in zip(student.parameters(), start.parameters(), reference.parameters(), strict=True):
            assert_close((old - new) / 0.025, right.grad, floor=1e-5)  # the engine's rate, over two micro-batches


@pytest.mark.extended
def test_the_head_runs_in_chunks_under_zero_3():
    pytest.importorskip("deepspeed")
    run_ranks(2, _under_zero_3)


def _peaks():
    vocabulary, ids = 4096, tokens(1, 1200)
    student = cp_kernels.parallelize(
        build(vocab_size=vocabulary, num_hidden_layers=1, max_position_embeddings=1200), ring=2
    )
    teacher = copy.deepcopy(student).requires_grad_(False)

    def peak(loss):
        with Allocations(vocabulary) as seen:
            loss().sum().backward()
        student.zero_grad()
        return seen.peak

    return {
        "the head's loss": peak(lambda: student(ids, labels=ids).loss),
        "z-loss": peak(lambda: map_logits(z_loss, student, input_ids=ids)),
        "entropy": peak(lambda: map_logits(entropy, student, input_ids=ids)),
        "KL": peak(lambda: map_logits(divergence, student, teacher, input_ids=ids)),
        "a rank's logits": 600 * vocabulary * 4,
    }


@pytest.mark.extended
def test_the_peak_is_that_of_the_chunked_head():
    peaks = run_ranks(2, _peaks)[0]
    assert (
        max(peaks[name] for name in ("z-loss", "entropy", "KL")) <= peaks["the head's loss"] < peaks["a rank's logits"]
    )
