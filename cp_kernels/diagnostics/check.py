"""The checks behind `cp-kernels check`: each kernel, forward and backward, against the unsharded reference."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cp_kernels import ops
from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.blocks import registry
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.diagnostics.reference import error_ratios
from cp_kernels.parallel import network
from cp_kernels.parallel.agreement import gather_reports
from cp_kernels.parallel.communicators import build_mesh
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan import hardware

PASSED, FAILED, UNAVAILABLE = "passed", "failed", "unavailable"
TIMEOUT = timedelta(minutes=2)
_BATCH, _HEADS, _KV_HEADS, _HEAD_DIM = 2, 4, 2, 64
_FREE_CALLS = hardware.CPU._replace(latency=0, call_seconds=0, message_seconds=0)  # so even small calls are split


class Result(NamedTuple):
    kind: str  # the argument that chooses the kernel: "block" or "ops"
    kernel: str
    mesh: str
    status: str
    detail: str


def run_checks(device: torch.device) -> Iterator[Result]:
    """Every rank of the default group calls this, and gets the same results."""
    grids = _grids(dist.get_world_size())
    everyone = _reporting_grid(dist.get_world_size())
    for kind, names in (("block", registry.NAMES), ("ops", ops.NAMES)):
        for name in names:
            label, missing = _availability(kind, name, device)
            reports = gather_reports(everyone, {"kernel": label or "", **missing})
            if any(report != reports[0] for report in reports):
                found = ", ".join(f"rank {rank}: {report['kernel'] or 'none'}" for rank, report in enumerate(reports))
                yield Result(kind, name, "", FAILED, f"the ranks' installations differ ({found}); make them alike")
                continue
            yield from (Result(kind, kernel, "", UNAVAILABLE, reason) for kernel, reason in missing.items())
            # A kernel that fails alone is not tried on a mesh, where it could leave the other ranks waiting.
            for grid in grids if label else ():
                status, detail = _verdict(grid, everyone, device, {kind: name})
                yield Result(kind, label or name, _describe(grid), status, detail)
                if status == FAILED:
                    break


def _grids(world: int) -> list[Grid]:
    rings = [world, 1] if world > 1 else []
    if world > 2 and world % 2 == 0:
        rings.append(2)
    return [Grid(), *(Grid.of(build_mesh(ring, world // ring)) for ring in rings)]


def _reporting_grid(world: int) -> Grid:
    """A group for the reports, apart from those under test."""
    name = dist.new_group(timeout=TIMEOUT).group_name if world > 1 else ""
    return Grid(ring=world, ring_rank=dist.get_rank(), ring_group=name)


def _describe(grid: Grid) -> str:
    return "one device" if grid.world == 1 else f"ring {grid.ring} x ulysses {grid.ulysses}, {dist.get_backend()}"


def _dtype(device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def _availability(kind: str, name: str, device: torch.device) -> tuple[str | None, dict[str, str]]:
    """The kernel that this name gives here, if any, and why not the ones before it."""
    if kind == "ops":
        reason = ops.why_not(name, device)
        return (name, {}) if reason is None else (None, {name: reason})
    call = KernelRequest(device, _dtype(device), _HEAD_DIM, _HEAD_DIM, causal=True)
    missing: dict[str, str] = {}
    for kernel in registry.FAMILIES[name]:
        if (reason := kernel.why_not(call)) is None:
            return kernel.name, {} if name == "native" else missing  # native's others are for other devices
        missing[kernel.name] = reason
    return None, missing if len(set(missing.values())) > 1 else {name: next(iter(missing.values()))}


def _verdict(grid: Grid, everyone: Grid, device: torch.device, choice: dict[str, str]) -> tuple[str, str]:
    try:
        ratios = [_compare(grid, device, causal, choice) for causal in (False, True)]
        wrong = [
            f"{name} is {ratio:.3g} times its limit"
            for some in ratios
            for name, ratio in some.items()
            if not ratio <= 1
        ]
        worst = max(ratio for some in ratios for ratio in some.values())
        report = {FAILED: f"the error in {wrong[0]}"} if wrong else {PASSED: f"largest error: {worst:.2f} of its limit"}
    except Exception as error:
        report = {FAILED: f"{type(error).__name__}: {error}"}
    reports = gather_reports(everyone, report)
    for rank, report in enumerate(reports):
        if FAILED in report:
            return FAILED, f"rank {rank}: {report[FAILED]}"
    return PASSED, reports[0][PASSED]


def _compare(grid: Grid, device: torch.device, causal: bool, choice: dict[str, str]) -> dict[str, float]:
    """An odd length with GQA: balanced and causal, or contiguous with padding.

    The causal call is staged, and goes in groups of heads as large calls do, so that a ring's and Ulysses' messages
    overlap. The other takes one peer at a time.
    """
    batch, times = (1, grid.ulysses) if causal and grid.ulysses > 1 else (_BATCH, 1)
    length, generator = max(149, 4 * grid.world + 1), torch.Generator().manual_seed(0)
    whole = [
        torch.randn(batch, length, heads * times, _HEAD_DIM, generator=generator).to(device, _dtype(device))
        for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)
    ]
    valid = torch.arange(length, device=device) < torch.tensor([[length], [length // 3]], device=device)
    sharding = Sharding.balanced(length, grid) if causal else Sharding.contiguous(length, grid)
    query, key, value = (sharding.split(x).requires_grad_() for x in whole[:3])
    # A block is checked with the ops that users get, and ops with the block that needs nothing installed.
    options: dict[str, Any] = {"block": "native", "ops": "auto", "causal": causal, **choice}
    options["key_mask"] = None if causal else sharding.split(valid)
    options["schedule"] = "staged" if causal else "ring"
    dout = sharding.split(whole[3]).transpose(1, 2).contiguous().transpose(1, 2)  # not in out's strides
    real = network.connect(grid, device)
    with network.using(grid, real._replace(hardware=_FREE_CALLS) if causal else real):
        out = attention(query, key, value, sharding=sharding, **options)
        local = out.detach(), *torch.autograd.grad(out, (query, key, value), dout)
    results = {name: sharding.gather(x) for name, x in zip(("out", "dq", "dk", "dv"), local, strict=True)}
    return error_ratios(results, *whole, causal=causal, key_mask=None if causal else valid)
