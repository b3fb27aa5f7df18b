"""Measuring one attention problem on a mesh. Every rank makes these calls."""

import math
from dataclasses import replace

import torch.distributed as dist

from bench import contenders
from bench.meter import Meter
from bench.problem import STEP, Problem
from bench.race import Outcome, Trial, from_all_ranks

FLOOR = "floor"
COLLECTIVES, SENT, PEAK = "collectives", "MB sent", "peak MB"
COUNTS_NOTE = (
    "Counts are the largest of any rank. A point-to-point send counts as one collective. Peak memory is that of the "
    "tensors that the call makes, its results included."
)


def split_name(ring: int, ulysses: int) -> str:
    return " x ".join(f"{name} {size}" for name, size in (("ring", ring), ("Ulysses", ulysses)) if size > 1)


def floor(problem: Problem, ulysses: int) -> Trial:
    """A rank's arithmetic as one call with nothing to send, in the shape that Ulysses would give it."""
    shape, fewer = problem.shape, math.gcd(ulysses, problem.shape.kv_heads)
    gathered = replace(shape, heads=shape.heads // fewer, kv_heads=shape.kv_heads // fewer)
    share = gathered.share(dist.get_world_size() // fewer, problem.device)
    return contenders.ours(Problem(share, problem.dtype, problem.device), STEP)


def counts(outcome: Outcome) -> dict[str, float]:
    """From one more run, which is not timed."""
    if outcome.trial is None:
        return {}
    meter = Meter()
    with outcome.attempt(), meter:
        outcome.trial.run()
    collectives, sent, peak = map(
        max, zip(*from_all_ranks((meter.collectives, meter.sent_bytes, meter.peak_bytes)), strict=True)
    )
    return {COLLECTIVES: collectives, SENT: sent / 1e6, PEAK: peak / 1e6}
