"""Comparing a parallel model with its unsharded self, on diffusers' native attention."""

import diffusers
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.diffusers_models.zoo import build
from tests.shares import sum_shares
from tests.tolerance import rounding_floor

# Touching one model imports them all. Done here, it is paid once rather than by every rank.
assert diffusers.FluxTransformer2DModel

TOLERANCE = 1e-4  # of a tensor's largest value, in fp32; the faults that these tests look for start at 1e-2


def enable(model, ring=1, ulysses=1, cp_plan=None, **flags):
    model.set_attention_backend("cp_triton")
    model.enable_parallelism(config=config(ring, ulysses, **flags), cp_plan=cp_plan)
    return model


def config(ring=1, ulysses=1, **flags):
    return diffusers.ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses, **flags)


def pair(name, ring=1, ulysses=1, cp_plan=None, **overrides):
    """A parallel model and its plain twin."""
    return enable(build(name, **overrides), ring, ulysses, cp_plan), plain(build(name, **overrides))


def plain(model):
    """Pinned by hand, since in diffusers 0.38 `set_attention_backend` moves every model's default."""
    for processor in model.attn_processors.values():
        processor._attention_backend = "native"
    return model


def loss_of(outputs):
    """Its gradient is random, and the same on every rank."""
    generator = torch.Generator().manual_seed(2)
    return sum((x * torch.randn(x.shape, generator=generator)).sum() for x in tree_leaves(outputs))


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def train_once(model, inputs, call=None):
    """The outputs, and the gradients of the parameters and of the hidden states."""
    inputs = {
        name: tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(), value) if _is_state(name) else value
        for name, value in inputs.items()
    }
    model.zero_grad()
    outputs = (model if call is None else call)(**inputs)
    loss_of(outputs).backward()
    sum_shares(model)
    states = [x for name, value in inputs.items() if _is_state(name) for x in tree_leaves(value)]
    named = {f"output {i}": x for i, x in enumerate(tree_leaves(outputs))}
    return named | {f"input {i}": x.grad for i, x in enumerate(states) if x.grad is not None} | gradients_of(model)


def assert_same(got, expected, tolerance=TOLERANCE):
    if isinstance(expected, torch.Tensor):
        got, expected = {"output": got}, {"output": expected}
    assert got.keys() == expected.keys()
    floor = rounding_floor(expected.values()) if tolerance else 0
    for name, x in expected.items():
        assert got[name].shape == x.shape, name
        assert (got[name] - x).abs().max() <= max(tolerance * x.abs().max(), floor), name


def assert_trains_alike(model, twin, inputs, call=None):
    assert_same(train_once(model, inputs, call), train_once(twin, inputs))


@torch.no_grad()
def assert_infers_alike(model, twin, inputs):
    assert_same(model(**inputs)[0], twin(**inputs)[0])


def _is_state(name):
    return name.endswith(("hidden_states", "block_samples"))
