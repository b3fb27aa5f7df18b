"""Inputs and outputs as scripts use them give what the stock model gives."""

import copy

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.nn.parallel import DistributedDataParallel

from tests.drift import run_cases
from tests.transformers_models.compare import padding
from tests.transformers_models.tiny import preload, text_inputs, tiny_pair
from tests.transformers_models.zoo import (
    assert_close,
    assert_same_gradients,
    build_pair,
    cache_of,
    is_unread,
    project,
    tokens,
)

preload("gemma3n_text")


def _with_a_hook(*models):
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(lambda *call: call[2].roll(1, 1))
    return models


def _pairs(**options):
    """One that runs on plain rows, and one on sharded tensors."""
    return build_pair(**options), _with_a_hook(*build_pair(**options))


def _a_cache_by_default():
    ids, mask = tokens(2, 30), padding(30, left=3)
    for model, reference in (build_pair(), build_pair("mistral"), build_pair("gpt2")):
        for training, gradients, padded in (
            (True, True, False),
            (True, True, True),
            (False, True, False),
            (True, False, True),
        ):
            logits = []
            for each in (model, reference):
                with torch.set_grad_enabled(gradients):
                    cache, parts = {}, []
                    for start, stop in ((0, 19), (19, 29), (29, 30)):
                        given = {"attention_mask": mask[:, :stop]} if padded else {}
                        output = each.train(training)(ids[:, start:stop], **cache, **given)
                        cache, parts = cache_of(output), [*parts, output.logits]
                logits.append(torch.cat(parts, 1)[:, 3:])
            assert_close(*logits)
            if gradients:
                sum(map(project, logits)).backward()
                assert_same_gradients(model, reference)

    cache = cache_of(model(ids))
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="weights have changed"):
        model(ids, **cache)


def _a_decoder_made_an_encoder():
    for implementation in ("sdpa", "eager"):
        for model, reference in _pairs(attn_implementation=implementation):
            causal = reference(tokens()).logits
            for layer in (*model.model.layers, *reference.model.layers):
                layer.self_attn.is_causal = False
            for given in ({}, {"attention_mask": padding(19)}, {"attention_mask": padding(19, right=3)}):
                assert_close(*(each(tokens(), **given).logits[:, :16] for each in (model, reference)), implementation)
            assert torch.allclose(reference(tokens()).logits, causal) == (implementation == "eager")


def _attention_weights():
    model, _ = build_pair()
    with pytest.raises(NotImplementedError, match=r"output_attentions.*unparallelize"):
        model(tokens(), output_attentions=True)


def _positions_that_jump():
    positions = torch.cat([torch.arange(8), torch.arange(100, 111)])[None]
    for model, reference in _pairs(attn_implementation="sdpa"):
        for given in ({}, {"use_cache": False}):
            logits = [each(tokens(), position_ids=positions, **given).logits for each in (model, reference)]
            assert_close(*logits)
            sum(map(project, logits)).backward()
            assert_same_gradients(model, reference)


def _boundaries_without_restarts():
    ends = torch.tensor([0, 5, 6, 19], dtype=torch.int32)
    boundaries = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 13, "max_length_k": 13}
    documents = torch.bucketize(torch.arange(19), ends[1:], right=True)
    visible = (documents[:, None] == documents).tril()[None, None]
    for model, reference in _pairs(attn_implementation="sdpa"):
        right = reference(tokens(1), attention_mask=visible).logits
        for given in ({}, {"position_ids": torch.arange(19)[None]}):
            assert_close(model(tokens(1), **boundaries, **given).logits, right)


def _logits_beside_a_loss():
    ids = tokens()
    for model, reference in (*_pairs(), build_pair("gemma2")):
        for call in (model, DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)):
            output, right = call(ids, labels=ids), reference(ids, labels=ids)
            assert output.logits.shape == right.logits.shape and is_unread(output.logits)
            assert_close(output.logits + 0, right.logits)
            sum(each.loss + each.logits.logsumexp(2).mean() for each in (output, right)).backward()
            assert_same_gradients(getattr(call, "module", call), reference)

    with torch.autocast("cpu", torch.bfloat16):
        output = convert_to_fp32(model(ids, labels=ids))
    assert output.logits.dtype == torch.float32 and is_unread(output.logits)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        output.logits.argmax(2)


def _hidden_states_with_streams():
    model, reference = tiny_pair("gemma3n_text")
    states = [each(**text_inputs(), output_hidden_states=True).hidden_states for each in (model, reference)]
    assert states[1][0].ndim == 4
    for result, right in zip(*states, strict=True):
        assert_close(result, right)


def test_inputs_and_outputs():
    cases = (
        _a_cache_by_default,
        _a_decoder_made_an_encoder,
        _attention_weights,
        _positions_that_jump,
        _boundaries_without_restarts,
    )
    run_cases(2, *cases, _logits_beside_a_loss, _hidden_states_with_streams)
