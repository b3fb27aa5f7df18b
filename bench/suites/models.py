"""The host's time for a Wan block on sharded tensors, beside the same block under its hand-written plan."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import cp_kernels
from bench import ranks
from bench.race import Trial, Unavailable, race
from bench.results import Table
from bench.settings import Settings
from cp_kernels.runtime import call

_BLOCKS = 20  # so that the ends of the model count for little
_PLAN, _TENSORS = "the plan", "sharded tensors"


def run(settings: Settings) -> Iterator[Table]:
    job = partial(_tables, replace(settings, device=torch.device("cpu")))
    preload = ["diffusers.models.transformers.transformer_wan"]
    yield from ranks.on_own_ranks(job, settings.ranks or (2,), preload=preload)


def _tables(settings: Settings) -> Iterator[Table]:
    world, rows = dist.get_world_size(), []
    without_attention = partial(mock.patch.object, call, "forward", lambda _, inputs: (inputs.query, None, []))
    cases: dict[str, Callable[[], AbstractContextManager[Any]]] = {
        "forward": nullcontext,
        "forward, attention left out": without_attention,
    }
    for case, setting in cases.items():
        with setting(), torch.no_grad():
            outcomes = race(case, {name: partial(_trial, name, world) for name in (_TENSORS, _PLAN)}, settings)
        for name, outcome in outcomes.items():
            derived = {"us a block": 1e6 * outcome.seconds / _BLOCKS, "time / plan": outcome.time_over(outcomes[_PLAN])}
            rows.append(outcome.row(case, name, derived))
    note = f"{_BLOCKS} blocks of 32 channels and 16 tokens a rank, so the time is the host's. A ring on loopback."
    yield Table(f"models-{world}", f"A Wan block on {world} ranks", rows, [note], plotted="us a block")


def _trial(contender: str, world: int) -> Trial:
    try:
        from diffusers import WanTransformer3DModel
    except ImportError as error:
        raise Unavailable("diffusers is not installed") from error
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "text_dim": 16, "ffn_dim": 32}
    model = WanTransformer3DModel(num_layers=_BLOCKS, **sizes).eval()
    if contender == _TENSORS:
        model._cp_plan = None
    cp_kernels.parallelize(model, ring=world)
    inputs = torch.randn(1, 4, world, 8, 8), torch.ones(1), torch.randn(1, 3, 16)

    def forward() -> Tensor:
        return model(*inputs).sample

    def check() -> float:
        with cp_kernels.unsharded(model):
            right = forward()
        torch.testing.assert_close(got := forward(), right, rtol=1e-4, atol=1e-4)
        return (got - right).abs().max().item()

    return Trial(forward, check)
