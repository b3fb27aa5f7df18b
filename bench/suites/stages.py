"""What staging saves a ring: partial outputs, and the ranks' waiting for each other on packed documents."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import cp_kernels
from bench import peers, ranks
from bench.masks import long_tailed_documents, visible_keys
from bench.problem import FORWARD, PRODUCTS, STEP, runner
from bench.race import Trial, from_all_ranks, race
from bench.results import Row, Table
from bench.settings import Settings
from bench.sleeping import SleepingKernel
from cp_kernels.plan.choice import SCHEDULES

_DOCUMENTS, _DRAWS = 24, 3
_FORWARD_SECONDS = 0.5  # a rank's mean sleep at the default length: long beside the time of the ranks' Python
_DEFAULT_TOKENS = 8192
_OUTPUTS, _WAITING = "partial outputs a query", "time / mean work"


def run(settings: Settings) -> Iterator[Table]:
    settings = replace(settings, device=torch.device("cpu"))
    yield from ranks.on_own_ranks(
        partial(_tables, settings.tokens or _DEFAULT_TOKENS, settings), settings.ranks or (8,)
    )


def _tables(tokens: int, settings: Settings) -> Iterator[Table]:
    world = dist.get_world_size()
    mesh, length = peers.make_mesh(world, 1, settings.device), tokens * world

    rows = [_partial_outputs(length, mesh, causal, schedule) for causal in (False, True) for schedule in SCHEDULES]
    note = "The rows that a vendor's kernel writes and the merge reads, over the queries. Causal is balanced."
    yield Table(f"stages-outputs-{world}", f"Partial outputs on a ring of {world}", rows, [note], plotted=_OUTPUTS)

    rows = [row for seed in range(_DRAWS) for row in _waiting(length, mesh, seed, settings)]
    title = f"Waiting on a ring of {world}: {length:,} tokens in {_DOCUMENTS} long-tailed causal documents"
    note = "The block kernel sleeps in proportion to its visible pairs. No schedule can beat the busiest rank's work."
    yield Table(f"stages-documents-{world}", title, rows, [note], plotted=_WAITING)


def _partial_outputs(length: int, mesh: DeviceMesh, causal: bool, schedule: str) -> Row:
    sharding = (cp_kernels.Sharding.balanced if causal else cp_kernels.Sharding.contiguous)(length, mesh)
    kernel = SleepingKernel(0)
    with kernel.as_native():
        _trial(kernel, sharding, FORWARD, schedule, causal=causal).check()
    counts = from_all_ranks(kernel.partial_outputs / sharding.local_length)
    values = {_OUTPUTS: statistics.mean(counts), "on the busiest rank": max(counts)}
    return Row("causal" if causal else "full", f"schedule={schedule}", values)


def _waiting(length: int, mesh: DeviceMesh, seed: int, settings: Settings) -> Iterator[Row]:
    documents = long_tailed_documents(length, _DOCUMENTS, seed)
    sharding = cp_kernels.Sharding.balanced(length, mesh, cu_seqlens=documents)
    pairs = from_all_ranks(_pairs(sharding, causal=True, cu_seqlens=documents))
    mean_seconds = _FORWARD_SECONDS * min(sharding.length / len(pairs) / _DEFAULT_TOKENS, 1)
    kernel = SleepingKernel(mean_seconds / statistics.mean(pairs))
    for direction in (FORWARD, STEP):
        case, work = f"draw {seed}, {direction}", mean_seconds * PRODUCTS[direction] / PRODUCTS[FORWARD]
        entries = {
            f"schedule={schedule}": partial(
                _trial, kernel, sharding, direction, schedule, causal=True, cu_seqlens=documents
            )
            for schedule in SCHEDULES
        }
        with kernel.as_native():
            outcomes = race(case, entries, settings)
        for name, outcome in outcomes.items():
            derived = {_WAITING: outcome.seconds / work, "busiest / mean work": max(pairs) / statistics.mean(pairs)}
            yield outcome.row(case, name, derived)


def _trial(kernel: SleepingKernel, sharding: cp_kernels.Sharding, direction: str, schedule: str, **mask: Any) -> Trial:
    x = sharding.positions().float().view(1, -1, 1, 1)
    attend = partial(cp_kernels.attention, sharding=sharding, block="native", schedule=schedule, **mask)
    run = runner(attend, direction, x, x, x, x)

    def check() -> float:
        kernel.checks_keys, before = True, kernel.pairs
        run()
        kernel.checks_keys = False
        if kernel.pairs - before != (right := _pairs(sharding, **mask)):
            raise AssertionError(f"the kernel was given {kernel.pairs - before} pairs, not {right}")
        return 0

    return Trial(run, check)


def _pairs(sharding: cp_kernels.Sharding, **mask: Any) -> int:
    first, last = visible_keys(sharding.positions(), sharding.length, **mask)
    return int((last - first + 1).sum())
