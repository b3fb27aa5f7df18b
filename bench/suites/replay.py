"""One rank's whole ring schedule on one device, beside a single call of the same arithmetic.

It is `cp_kernels.attention` itself that runs, with the real plan and the real loop. Only the network is replaced.
"""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import cp_kernels
from bench import contenders
from bench.problem import FORWARD, STEP, Problem, Shape, runner
from bench.race import Contender, Trial, race
from bench.results import Row, Table
from bench.settings import Settings, dtype_name
from bench.transport import ScriptedGroup, put, take
from cp_kernels.blocks.registry import NAMES
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.mask import Mask
from cp_kernels.plan.ring import plan_ring
from cp_kernels.runtime.layouts import layout_of

_MASKS = ("full", "causal")
_NOTES = [
    "% of single: the replay's TFLOP/s over those of one call to the same kernel. The replay's time includes copying "
    "what the other ranks would have sent into the receive buffers.",
    "full: the single call is this rank's queries against all keys. causal: the ranks are balanced, and the single "
    "call is a causal square with as many visible pairs, as the GFLOP column shows.",
]


def run(settings: Settings) -> Iterator[Table]:
    tokens, dtype = settings.tokens or (8192 if settings.on_gpu else 256), settings.attention_dtype
    for world in settings.ranks or (8, 64):
        heads = settings.heads or (32 if settings.on_gpu else 8) // (1 if world <= 8 else 2)
        shapes = [Shape(tokens * world, tokens * world, heads, heads, mask) for mask in _MASKS]
        chosen = [shape for shape in shapes if shape.mask in (settings.masks or _MASKS)]
        rows = [row for shape in chosen for row in _rows(shape, world, settings)]
        title = f"Replay of one rank of {world}: {tokens:,} tokens a rank, {heads} heads of 128, {dtype_name(dtype)}"
        yield Table(f"replay-{world}", title, rows, _NOTES, plotted="% of single")


def _rows(whole: Shape, world: int, settings: Settings) -> Iterator[Row]:
    rank = _Rank(whole, world, settings)
    single = rank.problem
    if whole.mask == "causal":
        single = Problem(whole.share(world, settings.device), settings.attention_dtype, settings.device)
    for direction in (FORWARD, STEP):
        case = f"{whole.mask}, {direction}"
        entries: dict[str, Contender] = {}
        for block in NAMES:
            entries[f"replay, block={block}"] = partial(rank.trial, direction, block)
            entries[f"single, block={block}"] = partial(contenders.ours, single, direction, block)
        entries["single, SDPA"] = partial(contenders.sdpa, single, direction)
        with rank.group.installed():
            outcomes = race(f"{world} ranks, {case}", entries, settings)
        for name, outcome in outcomes.items():
            replayed = name.startswith("replay")
            flop = (rank.problem if replayed else single).flop(direction)
            derived = {"GFLOP": flop / 1e9, "TFLOP/s": flop / outcome.seconds / 1e12}
            if replayed:
                speed = outcomes[name.replace("replay", "single")].time_over(outcome)
                derived["% of single"] = 100 * speed * flop / single.flop(direction)
            yield outcome.row(case, name, derived)


class _Rank:
    """The middle rank, which under a causal mask has steps of both kinds: half of the keys, and half of the queries."""

    def __init__(self, whole: Shape, world: int, settings: Settings) -> None:
        grid = Grid(ring=world, ring_rank=world // 2, ring_group="replay")
        causal = whole.mask == "causal"
        self.sharding = (cp_kernels.Sharding.balanced if causal else cp_kernels.Sharding.contiguous)(whole.keys, grid)
        layout = layout_of(self.sharding._encoded, world)
        self.runs = layout[grid.rank]
        shape = Shape(self.sharding.local_length, whole.keys, whole.heads, whole.kv_heads, whole.mask)
        self.problem = Problem(shape, settings.attention_dtype, settings.device, self.sharding.positions())
        plan = plan_ring(layout, layout, Mask(right=0) if causal else Mask(), grid.rank)
        self.group = ScriptedGroup(grid, plan, self.problem.key, self.problem.value)

    def trial(self, direction: str, block: str) -> Trial:
        problem = self.problem
        contenders.require_block(problem, direction, block)
        options = {"sharding": self.sharding, "block": block, **problem.shape.options}

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self.group.rewind()
            return cp_kernels.attention(query, key, value, **options)

        key, value = (take(x, self.runs) for x in (problem.key, problem.value))
        run = runner(attend, direction, problem.query, key, value, problem.dout)

        def check() -> float:
            if direction == FORWARD:
                return problem.check(run())
            with self.group.collecting_gradients() as wholes:
                out, dq, *own = run()
            for whole, gradient in zip(wholes, own, strict=True):
                put(whole, self.runs, gradient)
            return problem.check([out, dq, *wholes])

        return Trial(run, check)
