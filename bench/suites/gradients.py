"""A training step whose gradients this package makes whole, beside the same step under DDP over the same ranks."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from bench import ranks, step
from bench.race import Trial, Unavailable, race
from bench.results import Table
from bench.settings import Settings
from cp_kernels.model.buckets import BUCKET_BYTES

OURS, DDP, FLOOR = "parallelize", "parallelize under DDP", "no reduction"
EXTRA = "extra buckets"
_LAYERS, _HEAD_DIM = 8, 64


def run(settings: Settings) -> Iterator[Table]:
    job = partial(_tables, replace(settings, device=torch.device("cpu")))
    preload = ["transformers.models.llama.modeling_llama"]
    yield from ranks.on_own_ranks(job, settings.ranks or (2,), settings.link, preload)


def _tables(settings: Settings) -> Iterator[Table]:
    world, tokens, heads = dist.get_world_size(), settings.tokens or 256, settings.heads or 8
    contenders = {name: partial(_trial, name, tokens * world, heads) for name in (OURS, DDP, FLOOR)}
    outcomes = race("step", contenders, settings)
    counts, rows = {name: step.counts(outcome) for name, outcome in outcomes.items()}, []
    for name, outcome in outcomes.items():
        derived = {"time / DDP": outcome.time_over(outcomes[DDP]), **counts[name]}
        if name == OURS and counts[OURS] and counts.get(FLOOR):
            derived[EXTRA] = 1e6 * (counts[OURS][step.PEAK] - counts[FLOOR][step.PEAK]) / BUCKET_BYTES
        rows.append(outcome.row("step", name, derived))
    notes = [
        f"A Llama of {_LAYERS} layers and {heads} heads in fp32, on a ring with {tokens} tokens a rank.",
        f"{step.COUNTS_NOTE} DDP also keeps a copy of every gradient, which is not counted.",
    ]
    yield Table(f"gradients-{world}", f"A training step on {world} ranks", rows, notes, plotted="time / DDP")


def _trial(contender: str, length: int, heads: int) -> Trial:
    try:
        from transformers import LlamaConfig, LlamaForCausalLM
    except ImportError as error:
        raise Unavailable("transformers is not installed") from error
    torch.manual_seed(0)
    width = heads * _HEAD_DIM
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 8 * width}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=_LAYERS, num_attention_heads=heads, **sizes))
    cp_kernels.parallelize(model, ring=dist.get_world_size())
    wrapped = DistributedDataParallel(model, broadcast_buffers=False) if contender == DDP else model
    ids = torch.randint(8 * width, (1, length))

    def train() -> None:
        model.zero_grad()
        with cp_kernels.no_sync(model) if contender == FLOOR else nullcontext():
            wrapped(input_ids=ids, labels=ids).loss.backward()

    def check() -> float:
        with cp_kernels.unsharded(model):
            right = torch.autograd.grad(model(input_ids=ids, labels=ids).loss, list(model.parameters()))
        for _ in range(2):  # DDP forms its buckets again after its first step
            train()
        if contender == FLOOR:
            cp_kernels.reduce_gradients(model)
        error = max(float((p.grad - x).norm() / x.norm()) for p, x in zip(model.parameters(), right, strict=True))
        if not error < 1e-4:
            raise AssertionError(f"a gradient is off by {error:.1e}")
        return error

    return Trial(train, check)
