"""The planner: its time for many documents, runs and rectangles, and how evenly it shares the work."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from bench.masks import long_tailed_documents, visible_keys
from bench.race import Trial, race
from bench.results import Row, Table
from bench.settings import Settings
from cp_kernels import Mask, Sharding
from cp_kernels.api.mask import read_mask
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan import balance
from cp_kernels.plan import mask as planned_mask
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Layout, Runs
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Staging
from cp_kernels.runtime import layouts
from cp_kernels.runtime.spec import decode_mask

_RANKS, _RANK = 8, 4
_GRID = Grid(ring=_RANKS, ring_rank=_RANK, ring_group="unused", checked=False)
_BLOCK = 128
_PLAN_RANKS, _PLAN_DOCUMENTS = 64, 2000
_BALANCE_RANKS, _BALANCE_SEEDS = 8, 10

# A sharding, a mask, and the pairs that the rank's queries see.
Input = tuple[Sharding, Mask, int]


def tables(settings: Settings) -> Iterator[Table]:
    yield _documents_table(settings.tokens or 16384, settings)
    yield _layouts_table(settings.tokens or 4096, settings)
    yield _balance_table(settings.tokens or 8192)


def _layouts_table(tokens: int, settings: Settings) -> Table:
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


def _documents_table(tokens: int, settings: Settings) -> Table:
    length, rank = tokens * _PLAN_RANKS, _PLAN_RANKS // 2
    documents = long_tailed_documents(length, _PLAN_DOCUMENTS)
    mask = Visibility(right=0, documents=tuple(documents))
    lay_out = partial(balance.balanced.__wrapped__, length, _PLAN_RANKS, 1, mask)  # past the cache
    balanced, contiguous = lay_out(), balance.in_rank_order([tokens] * _PLAN_RANKS)

    def trial(layout: Callable[[], Layout]) -> Trial:
        def plan() -> list[Schedule]:
            runs = layout()
            ring = RingPlan(runs, runs, mask, rank)
            return [ring.schedule(Staging.ring(_PLAN_RANKS), backward) for backward in (False, True)]

        def check() -> float:
            planned = sum(block.pairs for step in plan()[0].steps for block in step.blocks)
            if planned != (right := _pairs(_positions(layout()[rank]), length, documents)):
                raise AssertionError(f"the plan has {planned} pairs, not {right}")
            return 0

        return Trial(plan, check)

    entries = {
        "plan, given a contiguous sharding": partial(trial, lambda: contiguous),
        "plan, given a balanced sharding": partial(trial, lambda: balanced),
        "Sharding.balanced, then the plan": partial(trial, lay_out),
    }
    rows = [outcome.row("uncached", name, {}) for name, outcome in race("planning", entries, settings).items()]
    title = f"Planning {length:,} tokens in {_PLAN_DOCUMENTS:,} causal documents for one of {_PLAN_RANKS} ranks"
    return Table("host-planning", title, rows)


def _balance_table(tokens: int) -> Table:
    length = tokens * _BALANCE_RANKS
    grids = [Grid(ring=_BALANCE_RANKS, ring_rank=rank, ring_group="unused") for rank in range(_BALANCE_RANKS)]
    cases: dict[str, list[list[int] | None]] = {"causal": [None]}
    for count in (8, 32, 128):
        cases[f"{count} documents"] = [long_tailed_documents(length, count, seed) for seed in range(_BALANCE_SEEDS)]

    def imbalance(balanced: bool, documents: list[int] | None) -> float:
        shard = partial(Sharding.balanced, cu_seqlens=documents) if balanced else Sharding.contiguous
        work = [_pairs(shard(length, grid).positions(), length, documents) for grid in grids]
        return max(work) / statistics.mean(work)

    rows = []
    for case, draws in cases.items():
        for name in ("balanced", "contiguous"):
            ratios = [imbalance(name == "balanced", documents) for documents in draws]
            rows.append(Row(case, f"Sharding.{name}", {"median": statistics.median(ratios), "worst": max(ratios)}))
    title = f"The busiest rank's work over the mean: {_BALANCE_RANKS} ranks, {length:,} tokens"
    note = f"Documents are causal, with log-normal lengths, drawn {_BALANCE_SEEDS} times."
    return Table("host-balance", title, rows, [note], plotted="worst")


def _positions(runs: Runs) -> Tensor:
    return torch.cat([torch.arange(*run) for run in runs])


def _pairs(positions: Tensor, length: int, documents: list[int] | None) -> int:
    first, last = visible_keys(positions, length, causal=True, cu_seqlens=documents)
    return int((last - first + 1).sum())
