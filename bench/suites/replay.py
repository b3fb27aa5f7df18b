"""One rank's whole ring or Ulysses on one device, beside a single call of the same arithmetic.

It is `cp_kernels.attention` itself that runs, with the real plan and the real loop. Only the network is replaced.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor

import cp_kernels
from bench import cold_cache, contenders, flash, goals
from bench.problem import FORWARD, STEP, Problem, Shape, runner
from bench.race import Contender, Trial, race
from bench.results import Row, Table
from bench.settings import Settings, dtype_name
from bench.suites.attention import MODELS
from bench.transport import RecordedUlysses, ScriptedRing, StandIn, WholeKeys, put, take
from cp_kernels.blocks.registry import NAMES
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import Network, device_hardware, using
from cp_kernels.plan.choice import SCHEDULES, Workload, choose_staging
from cp_kernels.plan.cost import Sizes
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.runtime.layouts import layout_of

_MOST_RANKS_FOR_ALL_CASES = 8  # beyond that, the single call of the other cases is too large to check
_QUERY_HEADS_PER_KV = 4
_NOTES = [
    "% of single: the replay's TFLOP/s over those of one call to the same kernel. The replay's time includes copying "
    "what the other ranks would have sent into the receive buffers, except 'without copies', which is checked with "
    "them and then timed on whatever those buffers hold.",
    "% of best: the replay's TFLOP/s over those of the fastest single call, ours or another library's.",
    cold_cache.NOTE,
    'Rows that name no block or no schedule take "auto", which plans for links within a node.',
    "The copies run at the memory's speed, so a slow link does not show, nor the multiprocessors that NCCL takes.",
]
_RING_NOTE = (
    "full: the single call is this rank's queries against all keys. causal: the ranks are balanced, and the single "
    "call is a causal square with as many visible pairs, as the GFLOP column shows. documents: it is the whole "
    f"sequence with a share of the heads. GQA: {_QUERY_HEADS_PER_KV} query heads for each K/V head."
)


class _Rank(Protocol):
    def flop(self, direction: str) -> float: ...

    def trial(self, direction: str, block: str = "auto", schedule: str = "auto", copies: bool = True) -> Trial: ...


def run(settings: Settings) -> Iterator[Table]:
    wants_flux = "flux" in (settings.shapes or ("flux",))
    for world in settings.ranks or (8, 64):
        yield _ring_table(world, settings)
        if MODELS["flux"].heads % world == 0 and "full" in (settings.masks or ("full",)) and wants_flux:
            yield _ulysses_table(world, settings)


def _ring_table(world: int, settings: Settings) -> Table:
    tokens, dtype = settings.tokens or (8192 if settings.on_gpu else 256), settings.attention_dtype
    heads = settings.heads or (32 if settings.on_gpu else 8) // (1 if world <= 8 else 2)
    shapes = {mask: Shape(tokens * world, tokens * world, heads, heads, mask) for mask in ("full", "causal")}
    if world <= _MOST_RANKS_FOR_ALL_CASES:
        shapes["documents"] = replace(shapes["causal"], mask="documents")
        if heads % _QUERY_HEADS_PER_KV == 0:
            shapes["causal GQA"] = replace(shapes["causal"], kv_heads=heads // _QUERY_HEADS_PER_KV)
    rows: list[Row] = []
    for name, shape in shapes.items():
        if shape.mask in (settings.masks or (shape.mask,)):
            rank = _RingRank(shape, world, settings)
            single = (
                rank.problem if name == "full" else Problem(shape.share(world, settings.device), dtype, settings.device)
            )
            # A vendor's kernel would build a plan for each of the many shapes that documents are cut into.
            blocks = () if name == "documents" else NAMES
            rows += _rows(name, rank, single, blocks, SCHEDULES, settings)
    title = f"Replay of one rank of {world}: {tokens:,} tokens a rank, {heads} heads of 128, {dtype_name(dtype)}"
    notes = [*_NOTES, _RING_NOTE, *goals.verdicts(f"replay-{world}", rows, settings)]
    return Table(f"replay-{world}", title, rows, notes, plotted="% of single")


def _ulysses_table(world: int, settings: Settings) -> Table:
    flux, dtype = MODELS["flux"], settings.attention_dtype
    length = world * (settings.tokens or (flux.gpu_length // world if settings.on_gpu else 64))
    whole = Problem(Shape(length, length, flux.heads, flux.heads), dtype, settings.device)
    single = Problem(Shape(length, length, flux.heads // world, flux.heads // world), dtype, settings.device)
    rows = list(_rows("Flux", _UlyssesRank(whole, world), single, NAMES, (), settings))
    title = f"Replay of one Ulysses rank of {world}: {length:,} tokens, {flux.heads} heads of 128, {dtype_name(dtype)}"
    note = "The single call is all tokens with this rank's heads."
    return Table(f"replay-ulysses-{world}", title, rows, [*_NOTES, note], plotted="% of single")


def _rows(
    name: str, rank: _Rank, single: Problem, blocks: tuple[str, ...], schedules: tuple[str, ...], settings: Settings
) -> Iterator[Row]:
    for direction in (FORWARD, STEP):
        case = f"{name}, {direction}"
        entries: dict[str, Contender] = {"replay": partial(rank.trial, direction)}
        entries |= {f"replay, schedule={each}": partial(rank.trial, direction, schedule=each) for each in schedules}
        entries["replay, without copies"] = partial(rank.trial, direction, copies=False)
        entries["single"] = partial(contenders.ours, single, direction)
        for block in blocks:
            entries[f"replay, block={block}"] = partial(rank.trial, direction, block)
            entries[f"single, block={block}"] = partial(contenders.ours, single, direction, block)
        if blocks:
            entries["single, SDPA"] = partial(contenders.sdpa, single, direction)
        entries |= {f"single, {peer}": enter for peer, enter in flash.contenders(single, direction).items()}
        yield from _raced(case, entries, rank.flop(direction), single.flop(direction), settings)


def _raced(case: str, entries: dict[str, Contender], flop: float, single_flop: float, settings: Settings) -> list[Row]:
    """The contenders' tensors end with this call, before the next race makes its own."""
    outcomes, rows = race(case, entries, settings, cold=True), []
    best = outcomes.fastest(entry for entry in entries if entry.startswith("single"))
    for entry, outcome in outcomes.items():
        replayed = entry.startswith("replay")
        own_flop = flop if replayed else single_flop
        derived = {"GFLOP": own_flop / 1e9, "TFLOP/s": own_flop / outcome.seconds / 1e12}
        if replayed:
            alone = outcomes[entry.replace("replay", "single") if "block=" in entry else "single"]
            for column, other in (("% of single", alone), ("% of best", best)):
                derived[column] = 100 * other.time_over(outcome) * flop / single_flop
        rows.append(outcome.row(case, entry, derived))
    return rows


class _RingRank:
    """The middle rank, which under a causal mask has steps of both kinds: half of the keys, and half of the queries."""

    def __init__(self, whole: Shape, world: int, settings: Settings) -> None:
        self.grid = Grid(ring=world, ring_rank=world // 2, ring_group="replay")
        causal, documents = whole.options["causal"], whole.options.get("cu_seqlens")
        balanced = partial(cp_kernels.Sharding.balanced, cu_seqlens=documents)
        self.sharding = (balanced if causal else cp_kernels.Sharding.contiguous)(whole.keys, self.grid)
        self.layout = layout_of(self.sharding._encoded, world)
        shape = replace(whole, queries=self.sharding.local_length)
        self.problem = Problem(shape, settings.attention_dtype, settings.device, self.sharding.positions())
        mask = Visibility(right=0 if causal else UNBOUNDED, documents=tuple(documents) if documents else None)
        self.plan = RingPlan(self.layout, self.layout, mask, self.grid.rank)
        self.work = Workload.of(self.layout, self.layout, mask)
        self.whole = WholeKeys(self.problem.key, self.problem.value, self.layout, self.grid.rank)

    def flop(self, direction: str) -> float:
        return self.problem.flop(direction)

    def trial(self, direction: str, block: str = "auto", schedule: str = "auto", copies: bool = True) -> Trial:
        problem, shape, runs = self.problem, self.problem.shape, self.layout[self.grid.rank]
        contenders.require_block(problem, direction, block)
        hardware = device_hardware(problem.device)
        sizes = Sizes(1, shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim, problem.dtype.itemsize)
        directions = (False,) if direction == FORWARD else (False, True)
        stagings = [choose_staging(schedule, self.work, sizes, hardware, backward) for backward in directions]
        ring = ScriptedRing(self.plan, self.grid.rank, self.whole, stagings)

        attend = partial(cp_kernels.attention, sharding=self.sharding, block=block, schedule=schedule, **shape.options)
        key, value = (take(x, runs) for x in (problem.key, problem.value))
        step = runner(attend, direction, problem.query, key, value, problem.dout)
        run = partial(_run_on, self.grid, Network(ring, None, hardware), ring, step)

        def check() -> float:
            if direction == FORWARD:
                return problem.check(run())
            with ring.collecting_gradients() as wholes:
                out, dq, *own = run()
            for whole, gradient in zip(wholes, own, strict=True):
                put(whole, runs, gradient)
            return problem.check([out, dq, *wholes])

        return Trial(partial(run, copies), check)


class _UlyssesRank:
    def __init__(self, whole: Problem, world: int) -> None:
        self.whole, self.world = whole, world

    def flop(self, direction: str) -> float:
        return self.whole.flop(direction) / self.world

    def trial(self, direction: str, block: str = "auto", schedule: str = "auto", copies: bool = True) -> Trial:
        whole = self.whole
        contenders.require_block(whole, direction, block)

        def as_rank(transport: StandIn) -> tuple[Callable[..., Any], Tensor]:
            grid = Grid(ulysses=self.world, ulysses_rank=transport.rank, ulysses_group="replay")
            sharding = cp_kernels.Sharding.contiguous(whole.shape.keys, grid)
            attend = partial(cp_kernels.attention, sharding=sharding, block=block, schedule=schedule)
            step = runner(attend, direction, *map(sharding.split, (whole.query, whole.key, whole.value, whole.dout)))
            network = Network(None, transport, device_hardware(whole.device))
            return partial(_run_on, grid, network, transport, step), sharding.positions(whole.device)

        run, rows = as_rank(RecordedUlysses.record(self.world, 0, whole.device, lambda each: as_rank(each)[0]()))
        return Trial(partial(run, copies), lambda: whole.check(run(), rows))


def _run_on(grid: Grid, network: Network, transport: StandIn, step: Callable[[], Any], copies: bool = True) -> Any:
    transport.copies = copies
    with using(grid, network):
        return step()
