"""A training step on every ring x Ulysses split, beside other libraries and the compute alone."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from bench import peers, ranks, step
from bench.problem import STEP, Problem, Shape
from bench.race import Contender, Unavailable, race
from bench.results import TIME, Row, Table
from bench.settings import Settings, dtype_name
from cp_kernels.diagnostics.links import splits
from cp_kernels.plan.choice import choose_degrees


class Model(NamedTuple):
    heads: int
    kv_heads: int
    gpu_length: int  # of the whole sequence
    cpu_tokens: int  # of one rank
    mask: str = "full"
    link: float | None = None  # Gbit/s


MODELS = {
    "flux": Model(24, 24, 4608, 512),  # 1024 x 1024, and 512 text tokens
    "qwenimage": Model(24, 24, 7168, 320),  # 1328 x 1328, and a prompt
    "wan": Model(40, 40, 75600, 256),  # 14B, 81 frames of 720p
    "llama": Model(32, 8, 65536, 384, "causal"),  # 8B
    "slow-link": Model(8, 8, 16384, 1024, link=1.5),
}
_FLOOR_NOTE = "floor: each rank's arithmetic as one call to the same kernel, with nothing to send."


def run(settings: Settings) -> Iterator[Table]:
    if dist.is_torchelastic_launched():
        names = settings.shapes or [name for name, model in MODELS.items() if model.link is None]
        if settings.link or any(MODELS[name].link for name in names):
            raise Unavailable("the benchmark can slow down only a link between ranks of its own; leave out torchrun")
        yield from ranks.on_torchrun_ranks(partial(_tables, names, "torchrun's network", settings), settings.device)
        return
    settings = replace(settings, device=torch.device("cpu"))
    by_link: dict[float | None, list[str]] = {}
    for name in settings.shapes or MODELS:
        by_link.setdefault(settings.link or MODELS[name].link, []).append(name)
    for link, names in by_link.items():
        job = partial(_tables, names, f"a {link:g} Gbit/s link" if link else "loopback", settings)
        yield from ranks.on_own_ranks(job, settings.ranks or (2,), link, peers.modules(settings))


def shape_of(model: Model, world: int, settings: Settings) -> Shape:
    # The other libraries need an even number of tokens on each rank.
    tokens = settings.tokens or (model.gpu_length // (2 * world) * 2 if settings.on_gpu else model.cpu_tokens)
    heads = settings.heads or model.heads
    kv_heads = math.gcd(heads, max(heads * model.kv_heads // model.heads, 1))
    return Shape(tokens * world, tokens * world, heads, kv_heads, model.mask)


def _tables(names: Sequence[str], network: str, settings: Settings) -> Iterator[Table]:
    world = dist.get_world_size()
    meshes = {split: peers.make_mesh(*split, settings.device) for split in splits(world)}
    for name in names:
        shape = shape_of(MODELS[name], world, settings)
        rows = _rows(name, Problem(shape, settings.attention_dtype, settings.device), meshes, settings)
        title = (
            f"{name}, {STEP}: {world} {settings.device.type.upper()} ranks on {network}, "
            f"{shape.keys // world:,} tokens a rank, {shape.heads} heads ({shape.kv_heads} K/V) of {shape.head_dim}, "
            f"{shape.mask}, {dtype_name(settings.attention_dtype)}"
        )
        notes = [_FLOOR_NOTE, step.COUNTS_NOTE]
        if times := {row.case: row.values[TIME] for row in rows if row.contender == peers.OURS and row.values}:
            node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
            default = step.split_name(*choose_degrees(world, shape.heads, shape.kv_heads, node))
            notes.insert(0, f"Fastest split here: {min(times, key=times.__getitem__)}. parallelize picks {default}.")
        yield Table(f"attention-{name}-{world}", title, rows, notes, plotted=TIME)


def _rows(name: str, problem: Problem, meshes: dict[tuple[int, int], DeviceMesh], settings: Settings) -> list[Row]:
    """All splits are in one race, since they are compared too."""
    entries: dict[str, Contender] = {}
    for (ring, ulysses), mesh in meshes.items():
        split = step.split_name(ring, ulysses)
        entries |= {
            f"{split}: {name}": partial(enter, problem, STEP) for name, enter in peers.contenders_on(mesh).items()
        }
        entries[f"{split}: {step.FLOOR}"] = partial(step.floor, problem, ulysses)
    outcomes = race(name, entries, settings)
    rows = []
    for entry, outcome in outcomes.items():
        split, library = entry.split(": ")
        ratios = {
            f"time / {other}": outcome.time_over(outcomes[f"{split}: {other}"]) for other in (step.FLOOR, "diffusers")
        }
        rows.append(outcome.row(split, library, ratios | step.counts(outcome)))
    return rows
