"""Predicted time and memory up to 512 ranks and 4M tokens, and the same predictions held against a slow link."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from bench import peers, ranks, step
from bench.prediction import RANKS_PER_NODE, predict, with_rates
from bench.problem import BACKWARD, FORWARD, STEP, Problem, Shape
from bench.race import race
from bench.results import Row, Table
from bench.settings import Rates, Settings
from bench.suites.attention import MODELS, shape_of
from cp_kernels.diagnostics import progress
from cp_kernels.diagnostics.links import splits
from cp_kernels.plan import hardware
from cp_kernels.plan.choice import choose_degrees

_LENGTHS = {"256k": 1 << 18, "1M": 1 << 20, "4M": 1 << 22}
_LINKS = (1.5, 0.4)  # Gbit/s: one that the arithmetic can hide, and one that it cannot
# The degrees that move the same bytes here, and TFLOP/s on each GPU, forward and backward.
_PUBLISHED: dict[str, tuple[tuple[int, int], int, int]] = {
    "Ulysses": ((1, 8), 600, 580),
    "all-gather": ((8, 1), 600, 515),
    "MagiAttention": ((8, 1), 645, 530),
}


def run(settings: Settings) -> Iterator[Table]:
    yield _predictions(settings)
    yield beside_published()
    settings = replace(settings, device=torch.device("cpu"))
    shape = shape_of(MODELS["slow-link"], 2, settings)
    links = (settings.link,) if settings.link else _LINKS
    rows = [row for link in links for row in ranks.on_own_ranks(partial(_measured, shape, link, settings), [2], link)]
    title = f"The prediction beside a measurement: 2 CPU ranks, {shape.keys // 2:,} tokens a rank, {shape.heads} heads"
    notes = [
        "The prediction is given the floor's measured FLOP/s, and each rank's half of the link's nominal rate.",
        "After a pause the link lets 1 MB through at once, which the prediction does not know.",
    ]
    yield Table("scale-check", title, rows, notes, plotted="predicted / measured")


def _predictions(settings: Settings) -> Table:
    llama, rates, rows = MODELS["llama"], settings.rates, []
    worlds = settings.ranks or (8, 16, 32, 64, 128, 256, 512)
    for index, world in enumerate(worlds):
        progress.tell(f"predicting {world} ranks", index, len(worlds))
        default = choose_degrees(world, llama.heads, llama.kv_heads, RANKS_PER_NODE)
        for label, length in _LENGTHS.items():
            shape = Shape(length, length, llama.heads, llama.kv_heads, llama.mask)
            for name, split in (("default split", default), ("ring only", (world, 1))):
                prediction = predict(shape, *split, itemsize=2, hardware=with_rates(hardware.H100, rates, *split))
                values = {
                    "ranks": world,
                    "Ulysses": split[1],
                    "predicted ms": prediction.seconds * 1e3,
                    "predicted % of floor's speed": 100 * prediction.floor_seconds / prediction.seconds,
                    "predicted GB at most": prediction.peak_bytes / 1e9,
                }
                rows.append(Row(f"{label} tokens", name, values))
    rows.sort(key=lambda row: (list(_LENGTHS).index(row.case.split()[0]), row.contender))
    notes = [
        f"Not measured. It assumes {rates.tflops:g} TFLOP/s, and that a rank sends {rates.node_gbit:g} Gbit/s within "
        f"its node of {RANKS_PER_NODE} and {rates.network_gbit:g} Gbit/s beyond it.",
        'The rest is what schedule="auto" assumes of an H100. Memory is a bound, and leaves out the inputs.',
    ]
    title = f"PREDICTION: one Llama layer's attention, {STEP}, causal, 32 heads (8 K/V) of 128, bfloat16"
    return Table("scale", title, rows, notes, plotted="predicted % of floor's speed", against="ranks")


def beside_published() -> Table:
    shape, rows = Shape(65536, 65536, 64, 8, "causal"), []
    forward_flop = 4 * shape.keys**2 / 2 * shape.heads * shape.head_dim / 8
    for name, (split, *published) in _PUBLISHED.items():
        prediction = predict(shape, *split, itemsize=2, hardware=hardware.H100)
        backward_seconds = prediction.seconds - prediction.forward_seconds
        rates = forward_flop / prediction.forward_seconds / 1e12, 2.5 * forward_flop / backward_seconds / 1e12
        for direction, ours, theirs in zip((FORWARD, BACKWARD), rates, published, strict=True):
            values = {"predicted TFLOP/s": ours, "published TFLOP/s": theirs, "predicted / published": ours / theirs}
            rows.append(Row(f"{step.split_name(*split)}, {direction}", name, values))
    notes = ["Published: read off the charts of MagiAttention's cp_benchmark.md. Backward is fitted to it."]
    title = "The prediction beside other libraries' speeds: 8 H100s, 8,192 tokens each, causal, 64 heads (8 K/V)"
    return Table("scale-published", title, rows, notes, plotted="predicted / published")


def _measured(shape: Shape, link: float, settings: Settings) -> Iterator[Row]:
    world, problem = dist.get_world_size(), Problem(shape, settings.attention_dtype, settings.device)
    for ring, ulysses in splits(world):
        name = step.split_name(ring, ulysses)
        entries = {
            name: partial(peers.ours, problem, STEP, peers.make_mesh(ring, ulysses, settings.device)),
            step.FLOOR: partial(step.floor, problem, ulysses),
        }
        outcomes = race(f"{link:g} Gbit/s, {name}", entries, settings)
        measured, floor = outcomes[name], outcomes[step.FLOOR]
        rates = Rates(problem.flop(STEP) / world / floor.seconds / 1e12, link / world, link / world)
        prediction = predict(
            shape, ring, ulysses, problem.dtype.itemsize, with_rates(hardware.CPU, rates, ring, ulysses), hardware.CPU
        )
        derived = {
            "floor ms": floor.seconds * 1e3,
            "predicted ms": prediction.seconds * 1e3,
            "predicted / measured": prediction.seconds / measured.seconds,
            step.PEAK: step.counts(measured).get(step.PEAK, math.nan),
            "predicted MB at most": prediction.peak_bytes / 1e6,
        }
        yield (floor if floor.status else measured).row(f"{link:g} Gbit/s", name, derived)
