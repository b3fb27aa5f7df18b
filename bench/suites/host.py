"""What the host does: Python's time for a call, the ranks' check, the planner's time, and how evenly it shares work."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cp_kernels
from bench import agreement, planning, ranks
from bench.problem import BACKWARD, FORWARD, STEP, Problem, Shape, long_tailed_documents, runner, visible_keys
from bench.race import Trial, race
from bench.results import Row, Table
from bench.settings import Settings
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan import balance
from cp_kernels.plan.mask import Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.runs import Layout, Runs
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Staging

_CALL_TOKENS = 16
_PLAN_RANKS, _PLAN_DOCUMENTS = 64, 2000
_BALANCE_RANKS, _BALANCE_SEEDS = 8, 10


def run(settings: Settings) -> Iterator[Table]:
    yield _calls(settings)
    on_cpu = replace(settings, device=torch.device("cpu"))
    yield from ranks.on_own_ranks(partial(agreement.tables, on_cpu), settings.ranks or (2,))
    yield _planning(settings.tokens or 16384, on_cpu)
    yield planning.table(on_cpu)
    yield _balance(settings.tokens or 8192)


def _calls(settings: Settings) -> Table:
    sharding = cp_kernels.Sharding.contiguous(_CALL_TOKENS, None)
    rows = []
    for mask in ("full", "causal"):
        problem = Problem(Shape(_CALL_TOKENS, _CALL_TOKENS, 1, 1, mask), settings.attention_dtype, settings.device)
        attend = partial(cp_kernels.attention, sharding=sharding, **problem.shape.options)
        for direction in (FORWARD, BACKWARD, STEP):
            case = f"{mask}, {direction}"
            entries = {
                "cp_kernels": partial(problem.trial, attend, direction),
                "kernel": partial(_bare_kernel, problem, direction),
            }
            outcomes = race(case, entries, settings)
            beyond = {"us beyond the kernel": 1e6 * (outcomes["cp_kernels"].seconds - outcomes["kernel"].seconds)}
            rows += [outcome.row(case, name, {} if name == "kernel" else beyond) for name, outcome in outcomes.items()]
    note = f"One head of {_CALL_TOKENS} tokens, so the time is the host's. kernel: SDPA, with no transposes around it."
    title = "Python's time for a call with a given sharding, on one device"
    return Table("host-call", title, rows, [note], plotted="us beyond the kernel")


def _bare_kernel(problem: Problem, direction: str) -> Trial:
    attend = partial(scaled_dot_product_attention, is_causal=problem.shape.mask == "causal")
    tensors = (problem.query, problem.key, problem.value, problem.dout)
    run = runner(attend, direction, *(x.transpose(1, 2) for x in tensors))
    return Trial(run, lambda: problem.check([x.transpose(1, 2) for x in run()]))


def _planning(tokens: int, settings: Settings) -> Table:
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


def _balance(tokens: int) -> Table:
    length = tokens * _BALANCE_RANKS
    grids = [Grid(ring=_BALANCE_RANKS, ring_rank=rank, ring_group="unused") for rank in range(_BALANCE_RANKS)]
    cases: dict[str, list[list[int] | None]] = {"causal": [None]}
    for count in (8, 32, 128):
        cases[f"{count} documents"] = [long_tailed_documents(length, count, seed) for seed in range(_BALANCE_SEEDS)]

    def imbalance(balanced: bool, documents: list[int] | None) -> float:
        shard = (
            partial(cp_kernels.Sharding.balanced, cu_seqlens=documents) if balanced else cp_kernels.Sharding.contiguous
        )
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
