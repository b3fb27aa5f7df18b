"""The ways in which a model is called, with and without parallelism."""

import copy
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.known import Known
from tests.ranks import run_ranks
from tests.transformers_models.zoo import (
    FAMILIES,
    assert_close,
    assert_same_gradients,
    build,
    build_pair,
    check_logits,
    packed_positions,
    project,
    tokens,
    transformers,
)

LEFT_PADDING = (torch.arange(19) >= torch.tensor([[0], [6]])).long()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_implementation_alone_needs_no_process_group(family):
    model, reference = build(family, attn_implementation="cp_triton"), build(family)
    ids = tokens()
    for inputs in ({}, {"attention_mask": LEFT_PADDING}, {"position_ids": packed_positions([5, 14], [2, 9, 8])}):
        valid = inputs.get("attention_mask", torch.ones_like(ids))
        logits = [each(ids, **inputs, use_cache=False).logits for each in (model, reference)]
        assert_close(*(x[valid.bool()] for x in logits))
        sum(project(x, valid) for x in logits).backward()
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
def test_decoding_with_a_cache(family, cache):
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result, right = (
        build(family, attn_implementation=name)
        .eval()
        .generate(tokens(), attention_mask=LEFT_PADDING, cache_implementation=cache, **options)
        for name in ("cp_triton", "eager")
    )
    assert_close(torch.stack(result.logits), torch.stack(right.logits))


def test_an_encoder_with_the_implementation_alone():
    model, reference = (build("bert", transformers.AutoModel, name).eval() for name in ("cp_triton", "eager"))
    assert_close(*(each(tokens(), LEFT_PADDING).last_hidden_state for each in (model, reference)))


def _generate():
    model, reference = (each.eval() for each in build_pair("mistral"))
    ids = tokens(seed=dist.get_rank())  # unsharded, so each rank may have its own prompt
    for use_cache in (True, False):
        options = {"attention_mask": LEFT_PADDING, "max_new_tokens": 5, "do_sample": False, "use_cache": use_cache}
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    with cp_kernels.unsharded(model):
        output = model(ids, labels=ids)
    assert_close(output.logits, reference(ids).logits)
    assert output.past_key_values.get_seq_length() == 19

    seen = []
    model.model.layers[0].register_forward_pre_hook(Known(lambda layer, args: seen.append(args[0].shape[1])))
    assert model(tokens(), use_cache=False).past_key_values is None
    return seen


def test_generate_and_unsharded_run_whole_and_then_sharding_resumes():
    assert run_ranks(2, _generate) == [[10], [9]]


def _outputs():
    model, reference = build_pair()
    ids = tokens()
    for inputs in ({"logits_to_keep": 3}, {"logits_to_keep": torch.tensor([11, 2])}):
        check_logits(model, reference, input_ids=ids, **inputs)
    torch.testing.assert_close(
        *(each(ids, output_hidden_states=True).hidden_states for each in (model, reference)), rtol=0, atol=1e-3
    )
    (logits, _), (loss, _, _) = model(ids, return_dict=False), model(ids, labels=ids, return_dict=False)
    right = reference(ids, labels=ids)
    assert_close(logits, right.logits)
    assert_close(loss, right.loss)
    assert_close(*(each.model(ids, LEFT_PADDING.flip(1))[0][:, :13] for each in (model, reference)), "the decoder")
    assert_close(model.forward(ids, labels=ids).loss, right.loss, "a wrapper that calls forward")
    check_logits(*build_pair("gpt2"), input_ids=ids, token_type_ids=tokens(seed=1))


def test_other_outputs_and_arguments():
    run_ranks(2, _outputs)


def _other_heads():
    for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        model, reference = build_pair(parallel={"ring": 2, "grad_reduction": "sum"}, auto=auto)
        outputs = [each(tokens())[0] for each in (model, reference)]
        assert_close(*outputs)
        sum(map(project, outputs)).backward()
        cp_kernels.reduce_gradients(model)
        assert_same_gradients(model, reference)


def test_no_head_and_a_classifier():
    run_ranks(2, _other_heads)


def _automatic_degrees():
    degrees = []
    model = build(num_attention_heads=4, num_key_value_heads=1)
    for each in (build(num_key_value_heads=2), model):
        grid = parallelism_of(cp_kernels.parallelize(each)).grid
        degrees.append((grid.ring, grid.ulysses))
    cp_kernels.parallelize(model, ulysses=2)  # a second call replaces the first
    assert parallelism_of(model).grid.ulysses == 2
    check_logits(model, build(num_attention_heads=4, num_key_value_heads=1), input_ids=tokens())
    return degrees


def test_degrees_follow_the_heads():
    assert run_ranks(2, _automatic_degrees)[0] == [(1, 2), (2, 1)]


def _schedule():
    reference, ids = build(), tokens()
    model = cp_kernels.parallelize(build(), ring=3, schedule="staged")
    logger = logging.getLogger("cp_kernels")
    logger.setLevel(logging.DEBUG)
    with mock.patch.object(logger, "handle") as handle:
        check_logits(model, reference, input_ids=ids)
    assert {call.args[0].schedule for call in handle.call_args_list} == {"staged (own keys, then 2 peers)"}
    with pytest.raises(ValueError, match="schedule is 'wide'"):
        cp_kernels.parallelize(build(), schedule="wide")


def test_the_schedule_reaches_every_layer():
    run_ranks(3, _schedule)


class _Subclass(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        return super().forward(input_ids, **kwargs)


def _subclass():
    reference = build()
    model = _Subclass(copy.deepcopy(reference.config))
    model.load_state_dict(reference.state_dict())
    output, right = (each(tokens(), labels=tokens()) for each in (cp_kernels.parallelize(model), reference))
    assert output.logits.rows.shape[1] < 19
    assert_close(output.logits + 0, right.logits)
    (output.loss + right.loss).backward()
    assert_same_gradients(model, reference)


def test_a_subclass_keeps_the_head_on_its_own_tokens():
    run_ranks(2, _subclass)
