"""`block=`, `ops=` and `schedule=` reach the attentions that run on whole sequences too."""

import copy

import torch

import cp_kernels
from tests.options import OPTIONS, every_attention_gets
from tests.ranks import run_ranks
from tests.transformers_models.zoo import build, tokens


def _every_path():
    model, ids = cp_kernels.parallelize(build(), ring=2, **OPTIONS), tokens()
    padding = (torch.arange(19) >= torch.tensor([[0], [4]])).long()
    with every_attention_gets(OPTIONS):
        model(ids)
        model(ids[:, :1])  # fewer tokens than ranks
        model.generate(ids, attention_mask=padding, max_new_tokens=2)
        twin = copy.deepcopy(model)
        twin.gradient_checkpointing_enable()
        with cp_kernels.unsharded(twin):
            loss = twin(ids, attention_mask=torch.rand(2, 1, 19, 19), labels=ids).loss
        loss.backward()
    cp_kernels.parallelize(twin, ring=2, schedule="ring")
    with every_attention_gets({"block": "auto", "schedule": "ring"}):
        twin.generate(ids, max_new_tokens=1)
    with every_attention_gets(OPTIONS):
        model.generate(ids, max_new_tokens=1)


def test_generate_unsharded_and_dense_masks():
    run_ranks(2, _every_path)
