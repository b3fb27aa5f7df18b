"""`block=`, `ops=` and `schedule=` reach every attention of a model, and no other model's."""

import diffusers
import torch

import cp_kernels
from tests.diffusers_models.compare import loss_of
from tests.diffusers_models.zoo import WAN, ZOO, build, inputs_for
from tests.options import OPTIONS, every_attention_gets
from tests.ranks import run_ranks


def _every_model():
    for name in filter(lambda name: hasattr(diffusers, name), ZOO):
        model, inputs = cp_kernels.parallelize(build(name), ring=2, **OPTIONS), inputs_for(name)
        with every_attention_gets(OPTIONS), torch.no_grad():
            model(**inputs)
            with cp_kernels.unsharded(model):
                model(**inputs)

    model, other = cp_kernels.parallelize(build(WAN), ring=2, **OPTIONS), build(WAN)
    model.enable_gradient_checkpointing()
    other.set_attention_backend("cp_triton")
    with every_attention_gets(OPTIONS):
        loss_of(model(**inputs_for(WAN))).backward()  # which runs the cross-attention again
    with every_attention_gets(dict.fromkeys(OPTIONS, "auto")):
        other(**inputs_for(WAN))


def test_every_attention_of_every_model():
    run_ranks(2, _every_model)
