"""Attention dropout in a parallel model, against the unsharded model with the same seeds."""

from unittest import mock

import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

import cp_kernels
from cp_kernels.runtime import call_agreement
from tests.diffusers_models.compare import assert_same, enable, train_once
from tests.diffusers_models.test_user_plans import OwnModel
from tests.diffusers_models.zoo import FLUX, LTX2, build, inputs_for
from tests.ranks import run_ranks


def _with_dropout(name):
    def dispatch(*args, **kwargs):
        return dispatch_attention_fn(*args, **kwargs | {"dropout_p": 0.3})

    return mock.patch(f"diffusers.models.transformers.transformer_{name}.dispatch_attention_fn", dispatch)


@mock.patch.object(call_agreement, "_own_seed", lambda spec: 5)  # a sharded call draws from a stream of its own
def _assert_as_unsharded(model, inputs):
    sharded = train_once(model, inputs)
    with cp_kernels.unsharded(model):
        assert_same(sharded, train_once(model, inputs))
    return sharded["output 0"]


def _dropout():
    for degrees in ({"ring": 2}, {"ulysses": 2}):
        model = cp_kernels.parallelize(OwnModel(), grad_reduction="sum", **degrees)
        inputs = {"hidden_states": torch.randn(2, 7, 24), "encoder_hidden_states": torch.randn(2, 5, 24)}
        assert not torch.allclose(_assert_as_unsharded(model, inputs | {"dropout_p": 0.3}), model(**inputs)[0])

        model, inputs = enable(build(FLUX), **degrees), inputs_for(FLUX)
        with _with_dropout("flux"):
            dropped = _assert_as_unsharded(model, inputs)
        assert not torch.allclose(dropped, model(**inputs)[0])

    with _with_dropout("ltx2"), pytest.raises(ValueError, match="with dropout in a parallel model needs both"):
        enable(build(LTX2), ring=2)(**inputs_for(LTX2))


def test_dropout():
    run_ranks(2, _dropout)
