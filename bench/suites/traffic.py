"""Collectives, bytes and peak memory as the world grows, beside diffusers and torch. Nothing here is timed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from bench import peers, ranks, step
from bench.problem import FORWARD, STEP, Problem, Shape
from bench.race import check
from bench.results import Row, Table
from bench.settings import Settings, dtype_name

_LIBRARIES = (peers.OURS, "diffusers", "torch")


def run(settings: Settings) -> Iterator[Table]:
    """Counts do not depend on the device, so these are always gloo ranks of our own."""
    tokens, heads, dtype = settings.tokens or 256, settings.heads or 24, settings.dtype or torch.bfloat16
    settings = replace(settings, device=torch.device("cpu"), dtype=dtype)
    rows: dict[str, list[Row]] = {FORWARD: [], STEP: []}
    job = partial(_rows, tokens, heads, settings)
    for direction, row in ranks.on_own_ranks(job, settings.ranks or (2, 4, 8), preload=peers.modules(settings)):
        rows[direction].append(row)
    for direction, name, plotted in ((FORWARD, "forward", step.PEAK), (STEP, "step", step.SENT)):
        title = f"Counts on CPU ranks, {direction}: {tokens:,} tokens each, {heads} heads of 128, {dtype_name(dtype)}"
        ring_first = sorted(rows[direction], key=lambda row: not row.case.startswith("ring"))
        yield Table(f"traffic-{name}", title, ring_first, [step.COUNTS_NOTE], plotted)


def _rows(tokens: int, heads: int, settings: Settings) -> Iterator[tuple[str, Row]]:
    world = dist.get_world_size()
    problem = Problem(Shape(tokens * world, tokens * world, heads, heads), settings.attention_dtype, settings.device)
    for split in ((world, 1), (1, world)):
        case, mesh = step.split_name(*split), peers.make_mesh(*split, settings.device)
        for direction in (FORWARD, STEP):
            entries = {
                name: partial(enter, problem, direction)
                for name, enter in peers.contenders_on(mesh, _LIBRARIES).items()
            }
            outcomes = check(f"{case}, {direction}", entries, settings)
            counts = {name: step.counts(outcome) for name, outcome in outcomes.items()}
            for name, outcome in outcomes.items():
                ratios = {
                    f"{short} / diffusers": counts[name].get(column, math.nan) / counts["diffusers"][column]
                    for short, column in (("sent", step.SENT), ("peak", step.PEAK))
                    if counts.get("diffusers")
                }
                yield direction, outcome.row(case, name, counts[name] | ratios)
