"""Whole scripts in which the ranks used to drift apart. The cases of one test share their ranks."""

import copy
import itertools
import logging
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.big_modeling import _attach_context_parallel_hooks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.experimental import context_parallel

import cp_kernels
from cp_kernels.peers import waiting
from cp_kernels.peers.state import peers_of
from tests.drift import assert_ranks_agree, by_rank, overlapping, recording_masks, run_cases, train
from tests.known import Known
from tests.model.scripts import mixture
from tests.ranks import make_mesh
from tests.transformers_models.zoo import (
    assert_close,
    assert_same_gradients,
    build,
    build_pair,
    check_logits,
    check_loss,
    project,
    tokens,
    transformers,
)

DROPOUT = {"resid_pdrop": 0.3, "embd_pdrop": 0.3}


def _dropout():
    results = []
    for reentrant in (None, False, True):
        model, _ = build_pair("gpt2", **DROPOUT)
        model.lm_head = nn.Sequential(nn.Dropout(0.3), model.lm_head)
        if reentrant is not None:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": reentrant})

        def step(model=model):
            ids = torch.randint(50, (2, 19))
            with recording_masks(model) as masks:
                loss, logits = model(ids, labels=ids).loss, model(ids).logits
            assert_ranks_agree(loss, logits)
            seen = [mask[0, :9] for masks in by_rank(masks["transformer.drop"]) for mask in masks]
            assert len(torch.stack(seen).unique(dim=0)) == 4
            return loss + project(logits) / 100

        results.append(train(model, [step] * 3))
        assert_ranks_agree(torch.get_rng_state())
    assert results[1] == pytest.approx(results[0], rel=1e-5) and results[2] == pytest.approx(results[0], rel=1e-5)
    before = torch.get_rng_state()
    model.eval()(tokens(), labels=tokens())
    assert torch.equal(torch.get_rng_state(), before)


def _one_rank_draws():
    model, _ = build_pair()
    before, drawn = torch.get_rng_state(), []
    if dist.get_rank():
        model.model.norm.register_forward_hook(Known(lambda *_: drawn.append(torch.rand(()).item())))
    for _ in range(2):
        model(tokens())
    assert_ranks_agree(torch.get_rng_state())
    assert not torch.equal(torch.get_rng_state(), before) and len(set(drawn)) == len(drawn)

    before = torch.get_rng_state()
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens(), labels=tokens())
    assert torch.equal(torch.get_rng_state(), before)


def _compiled_dropout(backend):
    model, _ = build_pair("gpt2", n_layer=1, embd_pdrop=0.5)
    compiled, seen = torch.compile(model, fullgraph=True, backend=backend), []
    model.transformer.drop.register_forward_hook(Known(lambda module, args, x: seen.append(x)))
    for _ in range(2):
        ids = torch.randint(50, (2, 19))
        compiled(ids, labels=ids).loss.backward()
        assert_ranks_agree(torch.get_rng_state())
    assert torch._inductor.config.reorder_for_peak_memory
    masks = [mask for own in by_rank([x[0, :9] != 0 for x in seen]) for mask in own]
    assert len(torch.stack(masks).unique(dim=0)) == 4


@pytest.mark.extended
def test_random_numbers():
    run_cases(2, _dropout, _one_rank_draws, partial(_compiled_dropout, "aot_eager"))


@pytest.mark.slow
def test_random_numbers_under_inductor():
    run_cases(2, partial(_compiled_dropout, "inductor"))


def _weights():
    model, reference = build_pair()
    model.lm_head.weight.data[-1, -1] += dist.get_rank()
    for each in (model, reference):
        each.register_buffer("features", torch.full((3, 2), float(dist.get_rank())).T)
    with pytest.warns(UserWarning, match=r"weights differ \(features and 1 more\)"):
        check_loss(model, reference, input_ids=tokens(), labels=tokens())
    assert not model.features.any()
    model.lm_head.weight.data += dist.get_rank()
    report = cp_kernels.verify(model, input_ids=tokens())
    assert not report.ok and report.differing_weights == ("lm_head.weight",)
    duplicate = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="weights differ"), torch.inference_mode():
        duplicate(**cp_kernels.broadcast(model, {"input_ids": tokens(seed=dist.get_rank())}))
    check_logits(duplicate, reference, input_ids=tokens())


def _broadcast():
    def values(rank):
        generator = torch.Generator().manual_seed(rank)
        noise = torch.randn(3 + rank, 4, generator=generator)
        odd = [noise.T, noise.bfloat16(), noise > 0, noise[0, 0], noise[:0], torch.tensor([-0.0, torch.nan])]
        return {"batch": transformers.BatchEncoding({"input_ids": tokens(2, 5 + rank)}), "odd": odd, "step": (rank, 1)}

    model, own = build_pair()[0], values(dist.get_rank())
    for given in (own, None if dist.get_rank() else own):
        got = cp_kernels.broadcast(model, given)
        assert isinstance(got["batch"], transformers.BatchEncoding)
        torch.testing.assert_close(got, values(0), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(own, values(dist.get_rank()), rtol=0, atol=0, equal_nan=True)
    leaf = torch.ones(2, requires_grad=True)
    first, second = cp_kernels.broadcast(model, (leaf, leaf))
    assert first is second and first.requires_grad
    for bad, message in ((leaf * 2, "autograd graph"), (lambda: 0, "cannot send")):
        with pytest.raises(ValueError, match=message):
            cp_kernels.broadcast(model, bad)


def _one_rank_alone():
    model, reference = build_pair()
    ids = tokens()
    loss = model(ids, labels=ids).loss
    with pytest.raises(ValueError, match=r"backward.*forward"):
        model(ids, labels=ids) if dist.get_rank() else loss.backward()
    losses = [model(x, labels=x).loss for x in (ids, ids.flip(1))]
    with pytest.raises(ValueError, match="backward of another call"):
        losses[dist.get_rank()].backward()
    with torch.set_grad_enabled(dist.get_rank() == 1), pytest.raises(ValueError, match="unsharded"):
        model(ids, labels=ids)
    with pytest.raises(ValueError, match="num_items_in_batch"):
        model(ids, labels=ids, num_items_in_batch=5 + dist.get_rank())
    if dist.get_rank() == 0:
        with cp_kernels.unsharded(model):
            assert_close(model(ids).logits, reference(ids).logits)
    model.zero_grad()
    check_loss(model, reference, input_ids=ids, labels=ids)


def _lost_sharding():
    """`accelerator.prepare` attaches these hooks under `cp_size`, and `maybe_context_parallel` is this context."""
    mesh, ids = make_mesh(ring=2)["ring"], tokens(2, 16)
    model, reference = build_pair()
    _attach_context_parallel_hooks(model)
    with pytest.raises(RuntimeError, match=r"only this rank's keys.*cp_size"):
        model(ids)
    with cp_kernels.unsharded(model):
        assert_close(model(ids).logits, reference(ids).logits)
    alone = build(attn_implementation="cp_triton")
    for backend in ("cp_triton", "native"):
        cp_kernels.set_attention_backend(backend)
        with context_parallel(mesh, buffers=[local := ids.clone()], buffer_seq_dims=[1]):
            with pytest.raises(ValueError, match="cp_size"):
                model(local)
            with pytest.raises(RuntimeError, match=r"only this rank's keys.*cp_size"):
                alone(local)
    assert_close(alone(ids).logits, reference(ids).logits)

    model, _ = build_pair()
    attention = model.model.layers[1].self_attn
    attention.forward = Known(lambda hidden_states, **_: (attention.k_proj(hidden_states), None))
    with pytest.raises(RuntimeError, match="never called"):
        model(ids)


def test_weights_inputs_and_lost_shardings():
    run_cases(2, _weights, _broadcast, _one_rank_alone, _lost_sharding)


def _validation_on_the_main_process():
    """Rank 1 sits in a barrier, from which only rank 0's warning frees it."""
    model, reference = build_pair()
    logger = logging.getLogger("cp_kernels")
    for _ in range(2):  # the first call, and a later one
        with mock.patch.object(waiting, "PATIENCE", 0.0), mock.patch.object(logger, "warning") as warning:
            if dist.get_rank():
                dist.barrier()
            else:
                warning.side_effect = lambda *_: warning.call_count == 1 and dist.barrier()
            assert_close(model(tokens()).logits, reference(tokens()).logits)
        assert dist.get_rank() or "cp_kernels.unsharded" in warning.call_args.args[0]


def _exchanges_by_depth():
    counts = {}
    for switch, layers in itertools.product("10", (1, 3)):
        model, _ = build_pair(num_hidden_layers=layers)
        with mock.patch.dict(os.environ, CP_KERNELS_CHECK=switch):
            peers = peers_of(model._cp_parallelism.grid)
            before = peers.comparisons
            model(tokens(), labels=tokens()).loss.backward()
        counts[switch, layers] = peers.comparisons - before
    assert counts["1", 3] - counts["1", 1] == 2 * 2 and counts["0", 3] == counts["0", 1]


def test_the_root_waits_aloud_and_a_layer_takes_one_exchange_each_way():
    run_cases(2, _validation_on_the_main_process, _exchanges_by_depth)


def sharded_mixture(mesh, /, **options):
    model = cp_kernels.parallelize(mixture(), mesh=mesh)
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    return model


def _experts():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    own = mesh.get_local_rank("data")
    batches = [[tokens(1, 5, seed=2 * step + group) for group in range(2)] for step in range(3)]
    reference = mixture()
    train(reference, [lambda pair=pair: sum(reference(x, labels=x).loss for x in pair) / 2 for pair in batches])
    for fsdp_mesh in (init_device_mesh("cpu", (4,)), mesh):
        model = sharded_mixture(mesh, mesh=fsdp_mesh)
        train(model, [lambda x=pair[own], model=model: model(x, labels=x).loss for pair in batches])
        for (name, parameter), right in zip(model.named_parameters(), reference.parameters(), strict=True):
            assert_close(parameter.full_tensor(), right, name)

    # Accumulation, with gradients that are widened as they wait.
    model, reference = sharded_mixture(mesh, mesh=mesh, mp_policy=MixedPrecisionPolicy(None, torch.float64)), mixture()
    for step, pair in enumerate(batches):
        model.set_requires_gradient_sync(step == 2)
        model(pair[own], labels=pair[own]).loss.backward()
        (sum(reference(x, labels=x).loss for x in pair) / 2).backward()
    assert_same_gradients(model, reference)
    assert cp_kernels.broadcast(model, dist.get_rank()) == 2 * own


class Stage(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.decoder = index, build(auto=transformers.AutoModel, initializer_range=0.2 + index / 10)

    def forward(self, x):
        return self.decoder(**{"inputs_embeds" if self.index else "input_ids": x}).last_hidden_state


def _pipeline():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "ring"))
    index, references = mesh.get_local_rank("stage"), nn.Sequential(Stage(0), Stage(1))
    module = cp_kernels.parallelize(Stage(index), mesh=mesh)
    probed = []

    def spoil_the_probe(_, args):  # uninitialised memory may happen to be the same on all ranks
        probed.append(True)
        return (args[0] * 0 + dist.get_rank(),) if index and len(probed) == 1 else None

    module.register_forward_pre_hook(spoil_the_probe)
    stage = PipelineStage(module, index, 2, torch.device("cpu"), group=mesh.get_group("stage"))
    schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    for step in range(2):
        ids, target = tokens(4, 7, seed=step), torch.randn(4, 7, 24)
        schedule.step(target=target) if index else schedule.step(ids)
        nn.functional.mse_loss(references(ids), target).backward()
        assert_same_gradients(module, references[index])

    module = cp_kernels.parallelize(Stage(0), mesh=mesh)
    alone = init_device_mesh("cpu", (4, 1), mesh_dim_names=("all", "stage")).get_group("stage")
    schedule = Schedule1F1B(PipelineStage(module, 0, 1, torch.device("cpu"), group=alone), 2, nn.functional.mse_loss)
    with pytest.raises(Exception, match="input_args"):
        schedule.step(tokens(4, 7, seed=dist.get_rank()), target=target)


def _broadcast_on_a_grid():
    model = cp_kernels.parallelize(build(), ring=2, ulysses=2)
    assert cp_kernels.broadcast(model, torch.tensor([7 + dist.get_rank()])).item() == 7


@pytest.mark.extended
def test_experts_under_fsdp_and_pipeline_stages():
    has_pipelines = torch.__version__ >= "2.10"  # 2.9's stages send an int64 into a float, on which gloo aborts
    run_cases(4, _experts, *[_pipeline] * has_pipelines, _broadcast_on_a_grid)


def _two_threads():
    model, reference = build_pair()
    batches = [tokens(seed=0), tokens(length=12, seed=1)]
    results = overlapping(model.model.layers[0], *(partial(model, ids) for ids in batches))
    for result, ids in zip(results, batches, strict=True):
        assert_close(result.logits, reference(ids).logits)

    other, _ = build_pair(parallel={"mesh": model._cp_parallelism.grid})
    other(tokens())

    results = overlapping(model.model.layers[0], partial(model, batches[0]), partial(other, batches[1]))
    for result, ids in zip(results, batches, strict=True):
        assert_close(result.logits, reference(ids).logits)


def test_two_threads_take_turns_on_a_mesh():
    run_cases(2, _two_threads)
