"""Each of the installed diffusers' transformers, and their ControlNets: exact and really split, or refused by name."""

import traceback
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import cp_kernels
from cp_kernels.model.state import parallelism_of
from cp_kernels.runtime import attention_op
from tests.diffusers_models.catalog import CONTROLNETS, TRANSFORMERS, build, inputs_for, kind_of, long_inputs_for
from tests.diffusers_models.compare import assert_same, gradients_of, loss_of
from tests.flex import flex_as_sdpa
from tests.marks import extended, slow
from tests.ranks import run_ranks

ALL = TRANSFORMERS + [name for name, transformer in CONTROLNETS.items() if transformer in TRANSFORMERS]
assert all(map(kind_of, ALL))  # imported once here, and not by every rank


class Outcome(NamedTuple):
    error: str | None
    share: float = 0.0  # of the unsharded linear and attention work
    gathers: tuple[str, ...] = ()


class WithoutBfloat16(TorchFunctionMode):
    """Some fp32 models round to bf16 on the way. Without that, they are held to the tolerance of the others."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.bfloat16 or (func is torch.Tensor.to and args[-1] is torch.bfloat16):
            return args[0]
        return func(*args, **(kwargs or {}))


def in_fp32(name):
    return WithoutBfloat16() if name in ("Kandinsky5Transformer3DModel", "SanaWMTransformer3DModel") else nullcontext()


def run_once(model, inputs, call=None):
    """The outputs, and the gradients of the parameters and of the latents."""
    first = next(iter(inputs))
    latents = tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(x.is_floating_point()), inputs[first])
    model.zero_grad()
    outputs = [
        x
        for x in tree_leaves((model if call is None else call)(**inputs | {first: latents}))
        if isinstance(x, torch.Tensor)
    ]
    assert outputs and all(type(x) is torch.Tensor for x in outputs)
    loss_of(outputs).backward()
    named = {f"output {i}": x for i, x in enumerate(outputs)}
    named |= {f"input {i}": x.grad for i, x in enumerate(tree_leaves(latents)) if x.grad is not None}
    return named | gradients_of(model)


def _attention_flops(query, key, value, *_, **__):
    return 2 * query[0] * query[1] * query[2] * key[2] * (query[3] + value[3])


def work_of(model, inputs, with_convolutions=False):
    ours, run = [], attention_op.run

    def counted(spec, program):
        query, key, value = (x.transpose(1, 2).shape for x in (spec.inputs.query, spec.inputs.key, spec.inputs.value))
        if (layout := spec.placement.key_layout) is not None:
            key = (0, 0, int((layout[:, 2] - layout[:, 1]).sum()))
        ours.append(_attention_flops(query, key, value))
        return run(spec, program)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, patch.object(attention_op, "run", counted):
        model(**inputs)
    by_op = counter.get_flop_counts()["Global"]
    return sum(ours) + sum(
        flops for op, flops in by_op.items() if with_convolutions or op is not torch.ops.aten.convolution
    )


def _compare(name, ring, ulysses, measure):
    model = build(name)
    inputs, long_inputs = inputs_for(name, model), long_inputs_for(name, model)
    with in_fp32(name):
        with flex_as_sdpa():
            expected = run_once(model, inputs)
            whole_work = work_of(model, long_inputs) if measure else None
        cp_kernels.parallelize(model, ring=ring, ulysses=ulysses)
        got = run_once(model, inputs)
        share = work_of(model, long_inputs) / whole_work if measure else 0.0
    try:
        assert_same(got, expected)
    except AssertionError:  # all ranks have finished this model, so they can go on
        return Outcome(traceback.format_exc())
    return Outcome(None, share, tuple(parallelism_of(model).gathers))


def _compare_all(names, ring, ulysses, measure=False):
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = _compare(name, ring, ulysses, measure)
        except Exception as error:
            raise AssertionError(f"{name} failed") from error
    return outcomes


# Their tokens cannot be most of the work, or part of each block works on the whole sequence.
PARTLY_SPLIT = {
    "PriorTransformer",
    "RFD4ProteinaTransformer",
    "SanaWMLTX2RefinerTransformer3DModel",
    "SanaWMTransformer3DModel",
}
WITH_GATHERS = {
    "ConsisIDTransformer3DModel",
    "HiDreamImageTransformer2DModel",
    "Kandinsky6SRTransformer3DModel",
    "KandinskyS2VTransformer3DModel",
    "RFD4ProteinaTransformer",
    "SanaControlNetModel",
    "SanaTransformer2DModel",
    "SanaVideoTransformer3DModel",
    "SanaWMTransformer3DModel",
    "T5FilmDecoder",
    "WanAnimate2Transformer3DModel",
}
# One that is split by its plan, one automatically, one with gathers, and a ControlNet.
SOME = ["FluxTransformer2DModel", "SD3Transformer2DModel", "SanaTransformer2DModel", "SD3ControlNetModel"]
OTHERS = [name for name in ALL if name not in SOME]


@pytest.mark.parametrize(
    "names",
    [SOME, *extended(OTHERS[::6]), *slow(*(OTHERS[first::6] for first in range(1, 6)))],
    ids=["some", *map(str, range(6))],
)
def test_outputs_and_gradients_are_exact_and_the_work_is_split(names, subtests):
    by_rank = run_ranks(3, _compare_all, names, 3, 1, measure=True, timeout=580)
    for name in names:
        with subtests.test(name):
            outcomes = [by_name[name] for by_name in by_rank]
            assert [outcome.error for outcome in outcomes] == [None] * 3
            share = max(outcome.share for outcome in outcomes)
            assert 0.3 < share <= (0.9 if name in PARTLY_SPLIT else 0.4)
            assert bool(outcomes[0].gathers) == (name in WITH_GATHERS), outcomes[0].gathers


@pytest.mark.slow
@pytest.mark.parametrize(("ring", "ulysses"), [(1, 3), (2, 2), (5, 1)])
def test_every_model_is_exact_on_other_meshes(ring, ulysses):
    for by_name in run_ranks(ring * ulysses, _compare_all, ALL, ring, ulysses, timeout=580):
        assert {name: outcome.error for name, outcome in by_name.items() if outcome.error} == {}
