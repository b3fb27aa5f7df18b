"""The Python calls of one more block: a count that stands for the host's time."""

from functools import partial
from unittest import mock

import pytest
import torch

import cp_kernels
from bench.calls import python_calls
from cp_kernels.integrations.diffusers.models import MODELS
from tests.diffusers_models import catalog, zoo
from tests.ranks import run_ranks


@torch.no_grad()
def calls_of_a_block(build, inputs, how):
    counts = []
    for layers in (2, 3):
        model = build(num_layers=layers).eval()
        if how == "tensors":
            model._cp_plan = None
        if how != "unsharded":
            cp_kernels.parallelize(model, ring=2)
        for _ in range(3):
            model(**inputs)
        counts.append(python_calls(partial(model, **inputs)))
    return counts[1] - counts[0]


def _with_sizes(name, **sizes):
    entry = catalog._entry(name)
    with mock.patch.object(catalog, "_entry", lambda _: entry | {"config": entry["config"] | sizes}):
        return catalog.build(name)


def _sharded_tensors():
    for name in ("SD3Transformer2DModel", "HunyuanVideoTransformer3DModel"):
        count = partial(calls_of_a_block, partial(_with_sizes, name), catalog.inputs_for(name))
        sharded, unsharded = count("tensors"), count("unsharded")
        assert sharded.total() <= 5 * unsharded.total(), (name, sharded.total(), unsharded.total(), sharded)


def test_a_block_on_sharded_tensors_takes_at_most_five_times_its_calls():
    run_ranks(2, _sharded_tensors)


def _plans():
    ratios = {}
    for name in MODELS.keys() & set(catalog.TRANSFORMERS):
        count = partial(calls_of_a_block, partial(zoo.build, name), zoo.inputs_for(name, grid=(1, 4, 6), text=8))
        ratios[name] = round(count("plan").total() / count("tensors").total(), 2)
    return ratios


@pytest.mark.slow
def test_each_built_in_plan_pays():
    ratios = run_ranks(2, _plans)[0]
    assert max(ratios.values()) <= 0.8, ratios
