"""The planner's time for layouts of many runs and masks of many rectangles."""

from collections.abc import Callable
from functools import partial

import torch

from bench.race import Trial, race
from bench.results import Table
from bench.settings import Settings
from cp_kernels import Mask, Sharding
from cp_kernels.api.mask import read_mask
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan import mask as planned_mask
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Staging
from cp_kernels.runtime import layouts
from cp_kernels.runtime.spec import decode_mask

_RANKS, _RANK = 8, 4
_GRID = Grid(ring=_RANKS, ring_rank=_RANK, ring_group="unused", checked=False)
_BLOCK = 128

# A sharding, a mask, and the pairs that the rank's queries see.
Input = tuple[Sharding, Mask, int]


def table(settings: Settings) -> Table:
    tokens = settings.tokens or 4096
    inputs = {
        f"a causal stripe of {tokens:,} tokens": partial(_stripe, tokens),
        f"a causal cat of {tokens * 600 // 4096} parts": partial(_cat, tokens * 600 // 4096),
        f"{tokens // 4:,} x {tokens // 4:,} blocks at 10% density": partial(_blocks, tokens // 4),
    }
    outcomes = race("planning", {name: partial(_trial, make) for name, make in inputs.items()}, settings)
    rows = [outcome.row("uncached", name, {}) for name, outcome in outcomes.items()]
    return Table("host-planning-masks", f"Planning both directions for one of {_RANKS} ranks", rows)


def _stripe(length: int) -> Input:
    return _causal(Sharding.from_positions([range(rank, length, _RANKS) for rank in range(_RANKS)], _GRID))


def _cat(parts: int) -> Input:
    return _causal(Sharding.cat(*[Sharding.contiguous(100, _GRID)] * max(parts, 1)))


def _causal(sharding: Sharding) -> Input:
    return sharding, Mask.causal(), int((sharding.positions() + 1).sum())


def _blocks(blocks: int) -> Input:
    matrix = torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(0)) < 0.1
    sharding = Sharding.contiguous(blocks * _BLOCK, _GRID)
    return sharding, Mask.blocks(matrix, _BLOCK), int(matrix.sum(dim=1)[sharding.positions() // _BLOCK].sum()) * _BLOCK


def _trial(make: Callable[[], Input]) -> Trial:
    sharding, mask, pairs = make()

    def plan() -> list[Schedule]:
        planned_mask._regions.cache_clear()
        layout = layouts.decode.__wrapped__(layouts.as_bytes(sharding._encoded), _RANKS)
        ring = RingPlan(layout, layout, decode_mask.__wrapped__(*read_mask(False, None, None, mask).key()), _RANK)
        return [ring.schedule(Staging.ring(_RANKS), backward) for backward in (False, True)]

    def check() -> float:
        if (planned := sum(block.pairs for step in plan()[0].steps for block in step.blocks)) != pairs:
            raise AssertionError(f"the plan has {planned} pairs, not {pairs}")
        return 0

    return Trial(plan, check)
