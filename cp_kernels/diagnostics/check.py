"""The checks behind `cp-kernels check`. Every rank of the default group runs them, and gets the same findings.

Each says its name through `progress` before it starts.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from cp_kernels import ops
from cp_kernels.api.sharding import Sharding
from cp_kernels.blocks import registry
from cp_kernels.diagnostics import links, problem, progress
from cp_kernels.diagnostics.timing import FAILED, UNAVAILABLE, from_all_ranks
from cp_kernels.parallel import network
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.plan import hardware
from cp_kernels.profile.records import Shape

PASSED = "passed"
TIMEOUT = timedelta(minutes=2)
_LONG_TOKENS = 4099  # a rank
_MASKED_TOKENS = 1031
_MOST_TOKENS = 1 << 18  # every rank holds the whole sequence
_FAULTY_KEYS = 704  # 64 past a multiple of 128, where cuDNN's backward can overflow
_FREE_CALLS = hardware.CPU._replace(latency=0, call_seconds=0, message_seconds=0)  # so even small calls are split
SHARED_GPU = "ranks that share a GPU"


class Result(NamedTuple):
    kind: str  # the argument that chooses what is checked: "block", "ops" or "mesh"
    kernel: str
    mesh: str
    status: str
    detail: str


class Notice(NamedTuple):
    warning: str


Finding = Result | Notice | links.PairRate | links.Overlap


class _Case(NamedTuple):
    name: str
    shape: Shape
    schedule: str
    low_logits: bool = False
    in_groups: bool = False  # of heads, as large calls go, so that a ring's and Ulysses' messages overlap


def check_everything(device: torch.device) -> Iterator[Finding]:
    """Yield all findings. The links come early, so that their figures are there if a kernel hangs."""
    world = dist.get_world_size()
    if warning := gloo_warning(device):
        yield Notice(warning)
    if world > 1:
        yield from links.pair_rates(device)
    results = []
    for result in run_checks(device):
        results.append(result)
        yield result
    if world > 1 and device.type == "cuda":
        yield from check_own_mesh(device)
    if world > 1 and not any(result.status == FAILED for result in results):
        yield links.ring_overlap(device)


def check_shared_gpu(device: torch.device) -> Iterator[Result]:
    """Run the network's checks, at small sizes: the ranks time-share the GPU, and NCCL's kernels wait busily."""
    for grid in _grids()[1:]:
        cases = [*_basic_cases(grid, device), *_mask_cases(grid, device)]
        yield _check_kernel("block", "auto", "auto", grid, device, cases, SHARED_GPU)
    yield from check_own_mesh(device, SHARED_GPU)


def gloo_warning(device: torch.device) -> str | None:
    if device.type != "cuda" or dist.get_backend() != "gloo" or dist.get_world_size() == 1:
        return None
    cause = f"{network.ranks_per_node(device)} ranks share this node's {torch.cuda.device_count()} GPU(s)"
    cause = cause if dist.is_nccl_available() else "this build of torch has no NCCL"
    return f"the GPUs fell back to gloo, since {cause}. Tensors travel through the host, so no figure here is NCCL's"


def run_checks(device: torch.device, thorough: bool | None = None) -> Iterator[Result]:
    """Yield a result for each kernel on each mesh. By default the block kernels are checked thoroughly on a GPU."""
    thorough = device.type == "cuda" if thorough is None else thorough
    grids = _grids()
    for kind, names in (("block", registry.NAMES), ("ops", ops.NAMES)):
        for name in names:
            progress.tell(f"{kind}={name}: whether it is installed")
            label, missing = _availability(kind, name, device)
            labels = from_all_ranks(label)
            if len(set(labels)) > 1:
                found = ", ".join(f"rank {rank}: {each or 'none'}" for rank, each in enumerate(labels))
                yield Result(kind, name, "", FAILED, f"the ranks' installations differ ({found}); make them alike")
                continue
            yield from (
                Result(kind, kernel, "", UNAVAILABLE, why) for kernel, why in from_all_ranks(missing)[0].items()
            )
            # A kernel that fails alone is not tried on a mesh, where it could leave the other ranks waiting.
            for grid in grids if label else ():
                cases = _basic_cases(grid, device)
                if thorough and kind == "block":
                    cases += [*_mask_cases(grid, device), *_hard_cases(grid, device)]
                yield (result := _check_kernel(kind, name, label or name, grid, device, cases))
                if result.status == FAILED:
                    break


def check_own_mesh(device: torch.device, note: str = "") -> Iterator[Result]:
    """Check a mesh whose groups have torch's defaults, and the one collective that attention never uses."""
    progress.tell("init_device_mesh")
    ring, names, on_nccl = _rings(dist.get_world_size())[-1], ("ring", "ulysses"), dist.get_backend() == "nccl"
    mesh = init_device_mesh(
        "cuda" if on_nccl else "cpu",
        (ring, dist.get_world_size() // ring),
        mesh_dim_names=names,
        backend_override=None if on_nccl else dict.fromkeys(names, "gloo"),  # or torch would add NCCL
    )
    grid = Grid.of(mesh)
    result = _check_kernel("block", "auto", "DeviceMesh", grid, device, _basic_cases(grid, device), note)
    yield result._replace(kind="mesh")
    where = _describe(grid, note)
    progress.tell(f"reduce-scatter, {where}")
    fault, _ = _on_all_ranks(partial(_reduce_scatter_errors, grid, device))
    yield Result("mesh", "reduce-scatter", where, FAILED if fault else PASSED, fault or "exact")


def _rings(world: int) -> list[int]:
    """Return the ring degrees that give Ulysses alone, a ring alone, and both."""
    return ([1, world] if world > 1 else []) + ([2] if world > 2 and world % 2 == 0 else [])


def _grids() -> list[Grid]:
    progress.tell("building the meshes")
    world = dist.get_world_size()
    return [Grid(), *(Grid.of(build_mesh(ring, world // ring)) for ring in _rings(world))]


def _describe(grid: Grid, note: str) -> str:
    name = "one device" if grid.world == 1 else f"ring {grid.ring} x ulysses {grid.ulysses}, {dist.get_backend()}"
    return f"{name}, {note}" if note else name


def _basic_cases(grid: Grid, device: torch.device) -> list[_Case]:
    """Return the cases that every kernel runs: an odd length with GQA."""
    shape = Shape(max(149, 4 * grid.world + 1), 2, 4, 2, 64, problem.half_dtype(device))
    wide = shape._replace(batch=1, heads=4 * grid.ulysses, kv_heads=2 * grid.ulysses) if grid.ulysses > 1 else shape
    return [
        _Case("padding", shape._replace(padding=True), "ring"),
        _Case("causal", wide._replace(causal=True), "staged", in_groups=True),
    ]


def _mask_cases(grid: Grid, device: torch.device) -> list[_Case]:
    shape = Shape(max(_MASKED_TOKENS, 16 * grid.world + 1), 1, 4, 2, 128, problem.half_dtype(device), causal=True)
    shapes = {"documents": shape._replace(documents=7), "a window": shape._replace(window=shape.tokens // 5)}
    return [_Case(name, each, schedule) for name, each in shapes.items() for schedule in _schedules(grid)]


def _hard_cases(grid: Grid, device: torch.device) -> list[_Case]:
    long = Shape(min(_LONG_TOKENS * grid.world, _MOST_TOKENS), 1, 8, 4, 128, problem.half_dtype(device), causal=True)
    low = Shape(min(_FAULTY_KEYS * grid.ring, _MOST_TOKENS), 2, 4, 2, 128, long.dtype)  # a ring's step has those keys
    return [
        *(_Case(f"{long.tokens // grid.world:,} tokens a rank", long, schedule) for schedule in _schedules(grid)),
        _Case("logits near -120", low, "ring", low_logits=True),
        _Case("logits near -120, with padding", low._replace(padding=True), "ring", low_logits=True),
    ]


def _schedules(grid: Grid) -> tuple[str, ...]:
    return ("ring", "staged") if grid.ring > 2 else ("ring",)  # with one peer they are the same


def _availability(kind: str, name: str, device: torch.device) -> tuple[str | None, dict[str, str]]:
    """Return the kernel that this name gives here, if any, and why not the ones before it."""
    if kind == "ops":
        reason = ops.why_not(name, device)
        return (name, {}) if reason is None else (None, {name: reason})
    request = registry.request_of(_basic_cases(Grid(), device)[-1].shape, device)
    missing: dict[str, str] = {}
    for kernel in registry.FAMILIES[name]:
        if (reason := kernel.why_not(request)) is None:
            return kernel.name, missing if name == "flash" else {}  # the other families' are for other calls
        missing[kernel.name] = reason
    return None, missing if len(set(missing.values())) > 1 else {name: next(iter(missing.values()))}


def _check_kernel(
    kind: str, name: str, label: str, grid: Grid, device: torch.device, cases: Sequence[_Case], note: str = ""
) -> Result:
    # A block is checked with the ops that users get, and ops with the block that needs nothing installed.
    options, where = {"block": "native", "ops": "auto", kind: name}, _describe(grid, note)
    worst, declined = 0.0, set()
    for case in cases:
        progress.tell(f"{kind}={name}, {where}: {case.name}" + (f", schedule={case.schedule}" if grid.ring > 1 else ""))
        if any(from_all_ranks(_declines(options["block"], case.shape, device))):
            declined.add(case.name)
            continue
        fault, largest = _on_all_ranks(partial(_errors, case, grid, device, options))
        if fault:
            return Result(kind, label, where, FAILED, f"{fault} ({case.name}, schedule={case.schedule})")
        worst = max(worst, largest)
    skipped = f"; it declines {', '.join(sorted(declined))}" if declined else ""
    return Result(kind, label, where, PASSED, f"largest error: {worst:.2f} of its limit{skipped}")


def _declines(block: str, shape: Shape, device: torch.device) -> bool:
    request = registry.request_of(shape, device)
    return block != "auto" and all(kernel.why_not(request) for kernel in registry.FAMILIES[block])


def _on_all_ranks(errors: Callable[[], dict[str, float]]) -> tuple[str | None, float]:
    """Return the first fault of any rank, and the largest error."""
    try:
        ratios = errors()
        report = problem.first_fault(ratios), max(ratios.values())
    except Exception as error:
        report = f"{type(error).__name__}: {error}", 0.0
    reports = from_all_ranks(report)
    faults = (f"rank {rank}: {fault}" for rank, (fault, _) in enumerate(reports) if fault)
    return next(faults, None), max(largest for _, largest in reports)


def _errors(case: _Case, grid: Grid, device: torch.device, options: dict[str, Any]) -> dict[str, float]:
    compare = partial(problem.errors, case.shape, grid, device, case.low_logits, schedule=case.schedule, **options)
    if not case.in_groups:
        return compare()
    with network.using(grid, network.connect(grid, device)._replace(hardware=_FREE_CALLS)):
        return compare()


def _reduce_scatter_errors(grid: Grid, device: torch.device) -> dict[str, float]:
    """Return the errors of a reduce-scatter, the gradient of `gather`, on small integers that add up exactly."""
    sharding = Sharding.contiguous(1031 * grid.world + 1, grid)
    local = torch.zeros(1, sharding.local_length, 64, device=device, requires_grad=True)
    pattern = (torch.arange(sharding.length * 64, device=device) % 61).view(1, -1, 64).float()
    (found,) = torch.autograd.grad(sharding.gather(local), local, pattern * (grid.rank + 1))
    right = sharding.split(pattern) * (grid.world * (grid.world + 1) // 2)
    return {"the sum": 0.0 if torch.equal(found, right) else torch.inf}
