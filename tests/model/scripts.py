"""Training loops as users write them, run on a parallelized model and on its stock twin."""

from unittest import mock

import torch
from torch import nn

import cp_kernels
from cp_kernels.model import buckets
from tests.known import KnownModule
from tests.transformers_models.zoo import assert_close, build, tokens

STEPS = 3


def small_buckets():
    """So that a tiny model has several for each layer, and gradients that are summed in place."""
    return mock.patch.object(buckets, "BUCKET_BYTES", 8192)


def loss_of(model, seed, rows=2, length=19):
    ids = tokens(rows, length, seed)
    return model(input_ids=ids, labels=ids).loss


def plain_step(model, optimizer, seed):
    loss_of(model, seed).backward()
    optimizer.step()


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def updates(model, step=plain_step):
    """What some steps add to each parameter. Adam would hide a wrong scale, and decay shows a needless zero."""
    before = [whole(parameter).detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    for seed in range(STEPS):
        step(model, optimizer, seed)
        optimizer.zero_grad()
    return [whole(parameter).detach() - old for parameter, old in zip(model.parameters(), before, strict=False)]


def assert_same_updates(result, right):
    assert any(update.any() for update in right)
    for index, (update, expected) in enumerate(zip(result, right, strict=True)):
        assert_close(update, expected, f"parameter {index}", floor=1e-6)


def assert_trains_as_stock(step=plain_step, make=build, **options):
    model = cp_kernels.parallelize(make(), **options)
    assert_same_updates(updates(model, step), updates(make(), step))


class Experts(KnownModule, nn.Module):
    """Runs only the experts that have tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(24, 8), nn.ModuleList(nn.Linear(24, 24) for _ in range(8))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index in choice.unique().tolist():
            out[choice == index] = self.experts[index](x[choice == index])
        return out * weight[..., None]


def mixture():
    model = build()
    for layer in model.model.layers:
        layer.mlp = Experts()
    return model
