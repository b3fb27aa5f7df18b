"""Attention dropout in a parallel model."""

from unittest import mock

import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.diagnostics.reference import kept_weights
from cp_kernels.runtime import call
from tests.ranks import run_ranks
from tests.transformers_models.zoo import assert_same_gradients, build, build_pair, check_loss, tokens


def _step(model, **inputs):
    """The loss, and the seed of each layer."""
    with mock.patch.object(call, "prepare", wraps=call.prepare) as prepare:
        loss = model(**inputs).loss
    loss.backward()
    return loss, [arguments[1] for arguments, _ in prepare.call_args_list]


def _eager_step(reference, seeds, **inputs):
    """transformers' own attention, dropping the weights that those seeds drop."""
    remaining = iter(seeds)

    def dropout(x, p=0.5, training=True, inplace=False):
        return x * kept_weights(p, next(remaining), *x.shape) / (1 - p) if p else x

    with mock.patch.object(torch.nn.functional, "dropout", dropout):
        loss = reference(**inputs, use_cache=False).loss
    loss.backward()
    return loss


def _against_eager():
    inputs, by_mesh = {"input_ids": tokens(), "labels": tokens()}, []
    for parallel, reentrant in (({"ring": 2}, None), ({"ulysses": 2}, False), ({"ring": 2}, True)):
        model, reference = build_pair("gpt2", parallel, attn_pdrop=0.3)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(dist.get_rank())
        by_mesh.append([])
        for _ in range(2):
            loss, seeds = _step(model, **inputs)
            torch.testing.assert_close(loss, _eager_step(reference, seeds, **inputs))
            assert_same_gradients(model, reference)
            by_mesh[-1] += seeds
        check_loss(model.eval(), reference.eval(), **inputs)
    assert len(set(by_mesh[0])) == 4 and by_mesh[0] == by_mesh[1] == by_mesh[2]


def _default_gpt2():
    defaults = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.1)
    model = cp_kernels.parallelize(build("gpt2", **defaults), ring=2)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(15):
        losses.append(_step(model, input_ids=tokens(), labels=tokens())[0].item())
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
    return losses, [parameter.tolist() for parameter in model.parameters()]


def _both():
    _against_eager()
    return _default_gpt2()


def test_gpt2_drops_the_same_weights_on_every_mesh_and_trains_with_its_defaults():
    first, second = run_ranks(2, _both)
    assert first == second
