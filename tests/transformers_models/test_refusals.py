"""What cannot be exact is refused on every rank, with the reason, and the ranks carry on."""

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.inputs import require_same_inputs
from cp_kernels.parallel.mesh import Grid
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.zoo import build, build_pair, check_logits, tokens, transformers


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        cp_kernels.parallelize(build(), ring=2)


def test_a_model_that_is_not_parallelized():
    for call in (cp_kernels.reduce_gradients, cp_kernels.verify, lambda model: cp_kernels.unsharded(model).__enter__()):
        with pytest.raises(ValueError, match="not parallelized"):
            call(build())


def _bad_arguments():
    model = build()
    for options, message in (
        ({"ring": 2, "ulysses": 2}, "do not fit the world of 2"),
        ({"ring": 1}, "do not fit the world of 2"),
        ({"ring": -1, "ulysses": -2}, "positive ints"),
        ({"ring": 2, "mesh": make_mesh(ring=2)}, "both a mesh and degrees"),
        ({"grad_reduction": "avg"}, "grad_reduction is 'avg'"),
        ({"block": "fast"}, "block is 'fast'"),
        ({"ops": "fast"}, "ops is 'fast'"),
    ):
        with pytest.raises(ValueError, match=message):
            cp_kernels.parallelize(model, **options)
    assert model.config._attn_implementation == "eager"
    cp_kernels.parallelize(model, block="cudnn")
    with pytest.raises(ValueError, match='block="cudnn" cannot take this call'):
        model(tokens())
    with pytest.raises(ValueError, match="shares its decoder"):
        cp_kernels.parallelize(model.model)


def test_bad_arguments():
    run_ranks(2, _bad_arguments)


def _bad_calls():
    model, reference = build_pair()
    ids, rank = tokens(), dist.get_rank()
    for inputs, kind, message in (
        ({"input_ids": tokens(seed=rank)}, ValueError, "input_ids.*sampler"),
        ({"input_ids": ids.roll(rank, 0)}, ValueError, "input_ids.*sampler"),
        ({"input_ids": tokens(2, 1 + 9 * rank)}, ValueError, "shape.*sampler"),
        ({"input_ids": ids, "labels": tokens(seed=rank)}, ValueError, "labels.*sampler"),
        ({"inputs_embeds": torch.full((1, 4, 24), 1.0 + rank)}, ValueError, "inputs_embeds.*sampler"),
        ({"input_ids": ids, "attention_mask": torch.ones(2, 1, 19, 19)}, ValueError, r"must be \(batch, tokens\)"),
        ({"input_ids": ids, "past_key_values": transformers.DynamicCache()}, NotImplementedError, "unsharded"),
        ({"input_ids": ids, "token_weights": ids}, NotImplementedError, "token_weights cannot be split"),
        ({"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 19])}, ValueError, "the batch's 38 tokens"),
        ({}, ValueError, "exactly one of"),
    ):
        with pytest.raises(kind, match=message):
            model(**inputs)
    check_logits(model, reference, input_ids=ids)
    check_logits(model, reference, input_ids=ids, is_causal=False)

    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="changed to 'sdpa'"):
        model(ids)
    with pytest.raises(NotImplementedError, match="not through its decoder"):
        build_pair(parallel={"grad_reduction": "sum"})[0].model(ids)


def test_calls_that_cannot_be_exact():
    run_ranks(2, _bad_calls)


def _floats():
    grid, rank = Grid.of(make_mesh(ring=2)), dist.get_rank()
    x = torch.randn(3, 50)
    mask = torch.tensor([0.0, -torch.inf, torch.finfo(torch.float32).min])
    require_same_inputs(grid, {"x": [x * (1 + 1e-7 * rank)], "mask": mask, "empty": x[:0], "text": "a=b\n"}, "")
    for other in (x.roll(rank, 0), x + 1e-2 * rank, mask.roll(rank)):
        with pytest.raises(ValueError, match=r"values of nested\['x'\] \(ranks \[1\]"):
            require_same_inputs(grid, {"nested": {"x": other}}, "")
    for other in (x * (1 + rank / 100), x + rank * torch.randn(3, 50) / 100):
        with pytest.raises(ValueError, match="values of x"):
            require_same_inputs(grid, {"x": other.bfloat16()}, "")
    with pytest.raises(ValueError, match=r"mode .*'a'.*'b'"):
        build_pair()[0](tokens(), mode="ab"[rank])


def test_floating_inputs_may_differ_by_rounding_only():
    run_ranks(2, _floats)
