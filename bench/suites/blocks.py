"""TFLOP/s of every block kernel on one device, for each mask, beside flash-attn, SDPA and FlexAttention."""

from collections.abc import Iterator
from functools import partial

from bench import cold_cache, contenders, flash, goals
from bench.problem import BACKWARD, FORWARD, MASKS, Problem, Shape
from bench.race import Contender, race
from bench.results import Row, Table
from bench.settings import Settings, dtype_name
from bench.variants import triton_variants
from cp_kernels.blocks.registry import NAMES

_NOTES = [
    "Only visible pairs count as work: 4 x head_dim FLOP each forward, and 2.5 times that backward.",
    "padding: a key mask that hides the last 2% of the keys.",
    "window: causal, over a quarter of the sequence. documents: 12 causal documents of log-normal lengths.",
    "prefix: causal, but the first quarter sees itself both ways.",
    "video: blocks of 128 that see their frame, their neighbourhood in the other frames, and one block of text.",
    "Rows without block= are other libraries' own calls, and the best peer is the fastest of them. flash-attn is given "
    "the keys without their padding.",
    cold_cache.NOTE,
]


def run(settings: Settings) -> Iterator[Table]:
    tokens = settings.tokens or (16384 if settings.on_gpu else 2048)
    heads = settings.heads or (16 if settings.on_gpu else 4)
    dtype = settings.attention_dtype
    shapes = [Shape(tokens, tokens, heads, heads, mask) for mask in settings.masks or MASKS]
    problems = [Problem(shape, dtype, settings.device) for shape in shapes]
    for direction in (FORWARD, BACKWARD):
        rows = [row for problem in problems for row in _rows(problem, direction, settings)]
        title = f"Block kernels, {direction}: {tokens:,} tokens, {heads} heads of 128, {dtype_name(dtype)}"
        name = f"blocks-{direction}"
        yield Table(name, title, rows, [*_NOTES, *goals.verdicts(name, rows, settings)], plotted="TFLOP/s")


def _rows(problem: Problem, direction: str, settings: Settings) -> Iterator[Row]:
    entries: dict[str, Contender] = {
        f"block={name}": partial(contenders.ours, problem, direction, name) for name in ("auto", *NAMES)
    }
    entries |= triton_variants(problem, direction)
    peers = flash.contenders(problem, direction)
    peers["SDPA"] = partial(contenders.sdpa, problem, direction)
    peers["FlexAttention"] = partial(contenders.flex, problem, direction)
    outcomes = race(f"{problem.shape.mask}, {direction}", entries | peers, settings, cold=True)
    for name, outcome in outcomes.items():
        derived = {
            "TFLOP/s": problem.flop(direction) / outcome.seconds / 1e12,
            "time / best peer": outcome.time_over(outcomes.fastest(peers)),
            "time / SDPA": outcome.time_over(outcomes["SDPA"]),
            "time / Flex": outcome.time_over(outcomes["FlexAttention"]),
        }
        yield outcome.row(problem.shape.mask, name, derived)
