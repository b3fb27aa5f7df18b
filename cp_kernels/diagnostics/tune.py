"""The measurements behind `cp-kernels tune`. Every rank of the default group makes them, and gets the same profile.

Each candidate is first compared with the fp64 reference at a small size, and one that fails is left out. A default is
replaced only by a candidate that is faster by `MARGIN` in three rounds out of four.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cp_kernels.blocks import proof, registry
from cp_kernels.blocks.contract import Kernel
from cp_kernels.diagnostics import links, problem, progress, timing
from cp_kernels.diagnostics.check import gloo_warning
from cp_kernels.diagnostics.timing import Contender, Outcome, Trial
from cp_kernels.parallel import network
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.plan.choice import choose_degrees
from cp_kernels.profile import active
from cp_kernels.profile.records import BlockTime, Machine, MeshTime, Profile, Rates, ScheduleName, Shape

PHASES = ("compute", "links", "block kernels", "meshes")  # what each progress update begins with
MARGIN = 1.02  # what a contender must gain to come before one that is the default
_RACE_SECONDS = {"cuda": 5.0, "cpu": 4.0}
_BLOCK_SECONDS = {"cuda": 0.05, "cpu": 0.15}  # for the fastest kernel's call. The slowest can take 50 times as long.
_FILLING = {"cuda": (16384, 8), "cpu": (1024, 2)}  # the tokens and the heads that fill a device
_COPY_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}
_CHECKED_TOKENS = {"cuda": 8192, "cpu": 512}
_SLACK = 2  # a real call's time over its arithmetic's and its messages' at the measured rates

_Split = tuple[int, int, ScheduleName]  # ring, ulysses


class Standing(NamedTuple):
    name: str
    seconds: float  # NaN if it is out
    spread: float
    status: str
    reason: str


class Ranking(NamedTuple):
    shape: Shape  # what was timed
    standings: list[Standing]  # best first, and those that are out last


class Tuning(NamedTuple):
    profile: Profile
    blocks: Ranking
    meshes: Ranking
    warnings: list[str]


def tune(shape: Shape, seconds: float, device: torch.device) -> Iterator[Tuning]:
    """Yield the tuning for `shape`. A sequence whose meshes would take over `seconds` is halved until it fits.

    Raises:
        RuntimeError: No block kernel, or no mesh, takes the shape.
    """
    names, per_node = (
        timing.from_all_ranks(active.device_name(device)),
        timing.from_all_ranks(network.ranks_per_node(device)),
    )
    backend = network.backend_of(device if dist.get_backend() == "nccl" else torch.device("cpu"))
    machine = Machine(tuple(sorted(set(names))), backend, len(names), max(per_node))
    with active.using(None):
        rates = _rates(shape, device)
    profile = Profile(machine, shape, rates, links.cost_model_links(device) if machine.ranks > 1 else (), (), ())

    degrees = choose_degrees(machine.ranks, shape.heads, shape.kv_heads, machine.ranks_per_node)
    blocks = _race_blocks(profile, degrees, device)
    profile = replace(
        profile, blocks=tuple(BlockTime(*standing[:2]) for standing in _timed_standings(blocks, "kernel"))
    )

    splits = {_name(split): split for split in _splits(machine.ranks, degrees)}
    calls = len(splits) * (1 + timing.FEWEST_ROUNDS) * (2 if device.type == "cuda" else 1)  # a GPU's samples lead in
    timed = _shortened(shape, seconds / calls / _SLACK, partial(_mesh_seconds, profile))
    with active.using(profile):  # so that `auto` plans by the measured rates, and takes the best kernel
        meshes = _race_meshes(timed, splits, device)
    times = tuple(MeshTime(*splits[standing.name], standing.seconds) for standing in _timed_standings(meshes, "mesh"))

    warnings = list(filter(None, [gloo_warning(device)]))
    if timed != shape:
        warnings.append(
            f"the meshes were timed at {timed.tokens:,} tokens, since {shape.tokens:,} would take too long, so longer "
            f"calls keep the cost model's schedule. For the whole length, pass --seconds "
            f"{math.ceil(calls * _SLACK * _mesh_seconds(profile, shape))}"
        )
    yield Tuning(replace(profile, shape=timed, meshes=times), blocks, meshes, warnings)


def rank(outcomes: Mapping[str, Outcome]) -> list[Standing]:
    """Order outcomes that come with the defaults first. Each place goes to the first that no other clearly beats."""
    left, order = [name for name, outcome in outcomes.items() if outcome.samples], []
    while left:
        order.append(min(left, key=lambda name: sum(_beats(outcomes[other], outcomes[name]) for other in left)))
        left.remove(order[-1])
    entries = ((name, outcomes[name]) for name in dict.fromkeys([*order, *outcomes]))
    return [Standing(name, each.seconds, each.spread, each.status, each.reason) for name, each in entries]


def _beats(one: Outcome, other: Outcome) -> bool:
    """Return whether it is faster in three rounds of four, which noise seldom makes it."""
    wins = [MARGIN * own < theirs for own, theirs in zip(one.samples, other.samples, strict=False)]
    return 4 * sum(wins) >= 3 * len(wins)


def _rates(shape: Shape, device: torch.device) -> Rates:
    """Measure the cost model's rates, at a fixed length: a short call would measure only the host."""
    progress.tell("compute")
    tokens, heads = _FILLING[device.type]
    filling = Shape(tokens, 1, heads, heads, shape.head_dim, shape.dtype, training=shape.training)
    source, target = torch.zeros(2, _COPY_BYTES[device.type], dtype=torch.uint8, device=device)
    attend = partial(problem.caller(filling, Grid(), device), block="auto")
    seconds = timing.medians("compute", {"attention": attend, "copy": partial(target.copy_, source)}, device, 1.0)
    return Rates(problem.flop(filling) / seconds["attention"], 2 * source.numel() / seconds["copy"])


def _race_blocks(profile: Profile, degrees: tuple[int, int], device: torch.device) -> Ranking:
    """Time the block kernels on one device, with a rank's queries and heads, or fewer if they are slow."""
    shape, (ring, ulysses) = profile.shape, degrees
    per_kv, kv_heads = shape.heads // shape.kv_heads, math.ceil(shape.kv_heads / ulysses)
    own = _with_tokens(shape, math.ceil(shape.tokens / ring))._replace(heads=per_kv, kv_heads=1)
    affordable = _BLOCK_SECONDS[device.type] * profile.rates.flop_rate
    kv_heads = max(min(kv_heads, int(affordable / problem.flop(own))), 1)
    own = _shortened(own._replace(heads=per_kv * kv_heads, kv_heads=kv_heads), affordable, problem.flop)
    call = problem.caller(own, Grid(), device)
    checked = _narrowed(_with_tokens(own, min(own.tokens, _CHECKED_TOKENS[device.type])))
    request = registry.request_of(shape, device)

    def contender(kernel: Kernel) -> Trial:
        if reason := kernel.why_not(request):
            raise timing.Unavailable(reason)
        alone = replace(profile, blocks=(BlockTime(kernel.name, 1.0),))
        run = partial(_under, alone, call, block="auto")

        def check() -> float:
            if fault := proof.fault_of(kernel, request):  # `auto` would run another kernel under this one's name
                raise timing.WrongResult(fault)
            error = _under(alone, _require_right, shape=checked, grid=Grid(), device=device)
            run()  # it compiles and plans, which must not count as being far behind
            return error

        return Trial(run, check)

    # A node with other GPUs would put them in another order.
    kernels = {kernel.name: kernel for kernel in registry.contenders(request)}
    contenders = {name: partial(contender, kernels[name]) for name in timing.from_all_ranks(list(kernels))[0]}
    return Ranking(own, rank(timing.race("block kernels", contenders, device, _RACE_SECONDS[device.type])))


def _race_meshes(shape: Shape, splits: Mapping[str, _Split], device: torch.device) -> Ranking:
    calls: dict[Grid, Callable[..., object]] = {}  # a mesh's schedules share their inputs
    checked = _narrowed(_with_tokens(shape, min(shape.tokens, max(149, 4 * dist.get_world_size() + 1))))

    def contender(ring: int, ulysses: int, schedule: ScheduleName) -> Trial:
        grid = Grid.of(build_mesh(ring, ulysses))
        if grid not in calls:
            calls[grid] = problem.caller(shape, grid, device)
        run = partial(calls[grid], block="auto", schedule=schedule)
        return Trial(run, partial(_require_right, checked, grid, device, schedule=schedule))

    contenders: dict[str, Contender] = {name: partial(contender, *split) for name, split in splits.items()}
    outcomes = {name: Outcome() for name in contenders}
    timing.check("meshes", contenders, outcomes)
    timing.time_in_rounds("meshes", outcomes, device, _RACE_SECONDS[device.type])  # its first sample is the warm-up
    return Ranking(shape, rank(outcomes))


def _splits(world: int, default: tuple[int, int]) -> Iterator[_Split]:
    """Yield the degrees and schedules to time, the defaults first."""
    schedules: tuple[ScheduleName, ...] = ("auto", "ring", "staged")
    for ring, ulysses in sorted(links.splits(world), key=lambda degrees: degrees != default):
        yield from ((ring, ulysses, schedule) for schedule in (schedules if ring > 1 else schedules[:1]))


def _name(split: _Split) -> str:
    ring, ulysses, schedule = split
    return f"ring {ring} x ulysses {ulysses}" + (f", schedule={schedule}" if ring > 1 else "")


def _under(profile: Profile, function: Callable[..., Any], **arguments: Any) -> Any:
    with active.using(profile):
        return function(**arguments)


def _require_right(shape: Shape, grid: Grid, device: torch.device, **options: Any) -> float:
    ratios = problem.errors(shape, grid, device, rule=problem.norm_ratios, block="auto", **options)
    if fault := problem.first_fault(ratios):
        raise timing.WrongResult(fault)
    return max(ratios.values())


def _timed_standings(ranking: Ranking, what: str) -> list[Standing]:
    if timed := [standing for standing in ranking.standings if not standing.status]:
        return timed
    reasons = "; ".join(f"{standing.name}: {standing.reason}" for standing in ranking.standings)
    raise RuntimeError(f"no {what} takes this shape. {reasons}")


def _mesh_seconds(profile: Profile, shape: Shape) -> float:
    """Estimate a call's seconds: a rank's arithmetic, and all K/V and their gradients over the slowest link."""
    slowest = min(profile.links, key=lambda link: link.rate, default=None)
    key_value_bytes = (
        2 * shape.batch * shape.tokens * shape.kv_heads * shape.head_dim * getattr(torch, shape.dtype).itemsize
    )
    sending = (3 if shape.training else 1) * key_value_bytes / slowest.rate if slowest else 0
    return problem.flop(shape) / profile.machine.ranks / profile.rates.flop_rate + sending


def _shortened(shape: Shape, limit: float, cost: Callable[[Shape], float]) -> Shape:
    while cost(shape) > limit and shape.tokens > 1024:
        shape = _with_tokens(shape, math.ceil(shape.tokens / 2))
    return shape


def _with_tokens(shape: Shape, tokens: int) -> Shape:
    """Return the shape at another length. Its documents stay about as long, and a window still hides some keys."""
    documents = shape.documents and max(shape.documents * tokens // shape.tokens, min(shape.documents, 2))
    window = shape.window and (shape.window if shape.window < tokens else max(tokens // 2, 1))
    return shape._replace(tokens=tokens, window=window, documents=documents)


def _narrowed(shape: Shape) -> Shape:
    """Return it with few heads, so that the reference is quick."""
    kv_heads = min(shape.kv_heads, 2)
    return shape._replace(
        batch=min(shape.batch, 2), heads=kv_heads * min(shape.heads // shape.kv_heads, 2), kv_heads=kv_heads
    )
