"""A small Llama in bf16, with several ranks on one GPU."""

import copy

import pytest
import torch

import cp_kernels
from tests.ranks import run_ranks
from tests.tolerance import rounding_floor
from tests.transformers_models.zoo import build, packed_positions, project, tokens


def _results(model, inputs):
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits.float()
    valid = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    project(logits, valid).backward()
    return {"logits": logits[valid.bool()], **{name: p.grad.float() for name, p in model.named_parameters()}}


def _bf16(device, ring, ulysses):
    sizes = {"hidden_size": 192, "head_dim": 64, "initializer_range": 0.05}
    plain = build(**sizes).to(device)
    for parameter in plain.parameters():  # not the rotary frequencies
        parameter.data = parameter.data.bfloat16()
    exact = copy.deepcopy(plain).float()
    model = cp_kernels.parallelize(copy.deepcopy(plain), ring=ring, ulysses=ulysses)
    for extra in (
        {},
        {"attention_mask": (torch.arange(301) >= torch.tensor([[0], [90]])).long()},
        {"position_ids": packed_positions([100, 201], [7, 250, 44])},
    ):
        inputs = {name: x.to(device) for name, x in {"input_ids": tokens(2, 301), **extra}.items()}
        ours, theirs, right = (_results(each, inputs) for each in (model, plain, exact))
        floor = rounding_floor(right.values())
        for name in right:
            error, plain_error = ((results[name] - right[name]).norm() for results in (ours, theirs))
            limit = max((2 if name == "logits" else 3) * plain_error, floor)
            assert error <= limit, (list(extra), name, error, plain_error)


@pytest.mark.gpu
@pytest.mark.parametrize(("ring", "ulysses"), [(2, 1), (2, 2)])
def test_llama_in_bf16(ring, ulysses):
    run_ranks(ring * ulysses, _bf16, "cuda:0", ring, ulysses)
