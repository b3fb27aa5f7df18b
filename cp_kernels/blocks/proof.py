"""The proof that `auto` asks of a kernel: one small forward and backward, compared with plain torch on the CPU.

It plays one rank of a ring of two, and sends nothing. So, as in a real call, a launch sees only some of a query's keys,
and backward gets the merged out and lse. It finds faults, not rounding, which `cp-kernels check` measures.

Ranks whose proofs differ each take their own kernel. No message depends on the kernel, so they stay in step. No proof
runs for an explicit `block=`, or while a CUDA graph is captured: an unproved kernel is then used with a warning.
"""

import logging
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks import chunked, cudnn_faults, sparse
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.blocks.contract import (
    EMPTY,
    FULL,
    PATTERN_BITS,
    Dropout,
    Kernel,
    KernelRequest,
    Keys,
    Merged,
    Scoring,
    Sparsity,
)
from cp_kernels.blocks.vendor import VendorKernel
from cp_kernels.ops import select_ops
from cp_kernels.plan.mask import UNBOUNDED, Visibility
from cp_kernels.plan.ring import RingPlan
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Staging

_logger = logging.getLogger("cp_kernels")

TOLERANCE = 0.05  # of a token's error, over the sum of its own norm and the mean norm
_TRUSTED = (chunked.KERNEL, cpu_flash.KERNEL, sparse.PLAIN, sparse.CPU_FLASH)  # the tests run these for real
_BATCH, _KV_HEADS = 2, 2
_HALVES = (((0, 140),), ((140, 290),))  # more than a tile on each rank, and no multiple of one
_QUARTERS = (((0, 70), (140, 210)), ((70, 140), (210, 290)))  # so that both steps have several documents
_DOCUMENTS, _WINDOW, _LEFT_PADDING = (0, 100, 180, 290), 50, 160
_CHOSEN_SIZE = 64
_PACKAGES = ("cp-kernels", "torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "kernels")

_faults: dict[tuple[Kernel, KernelRequest], str | None] = {}
_used_unproven: set[tuple[Kernel, KernelRequest]] = set()


class Problem(NamedTuple):
    schedule: Schedule
    query: Tensor
    keys: list[Keys]  # for each step
    sinks: Tensor | None
    dout: Tensor | None  # None for a forward alone
    value_dim: int
    scoring: Scoring

    def to(self, device: torch.device, dtype: torch.dtype) -> "Problem":
        """Masks and sinks keep their dtypes."""

        def moved(x: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
            return None if x is None else x.to(device, dtype)

        keys = [
            Keys(key.to(device, dtype), value.to(device, dtype), moved(mask), moved(bias, dtype))
            for key, value, mask, bias in self.keys
        ]
        query, sinks, dout = self.query.to(device, dtype), moved(self.sinks), moved(self.dout, dtype)
        if (sparsity := self.scoring.sparsity) is not None:
            sparsity = sparsity._replace(states=sparsity.states.to(device), patterns=moved(sparsity.patterns))
        scoring = self.scoring._replace(sparsity=sparsity)
        return self._replace(query=query, keys=keys, sinks=sinks, dout=dout, scoring=scoring)


def fault_of(kernel: Kernel, request: KernelRequest) -> str | None:
    """What is wrong with the kernel on this kind of call, or None. A process runs each proof once, and logs a failure.

    That waits for the device, so while a CUDA graph is captured a kernel with no proof yet passes, with a warning.
    """
    if kernel in _TRUSTED:
        return None
    kind = request._replace(sdpa_flags=(True, True, True), few_masked_keys=False)
    if (kernel, kind) not in _faults:
        if request.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _warn_unproven(kernel, kind)
            return None
        fault = _prove(kernel, kind)
        if fault is None and kind.key_mask and isinstance(kernel, VendorKernel):  # which leaves most keys unmasked
            fault = _prove(kernel, kind._replace(key_mask=None, key_mask_per_head=False))
        if fault is not None:
            _logger.warning(_report(kernel, kind, fault))
        _faults[kernel, kind] = fault
    return _faults[kernel, kind]


def problem_for(request: KernelRequest) -> Problem:
    """A small call with all that the request has, on the CPU. It draws from a generator of its own."""
    generator, heads = torch.Generator(device="cpu").manual_seed(0), _KV_HEADS * request.heads_per_kv

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(request.dtype)

    def key_mask(positions: Tensor) -> Tensor:
        """The last batch row has left padding, so some of its queries see no key."""
        values = normal(_BATCH, heads if request.key_mask_per_head else 1, len(positions)).float()
        values[-1].masked_fill_(positions < _LEFT_PADDING, -torch.inf)
        return values > -1 if request.key_mask == "bool" else values

    def sparsity() -> Sparsity:
        """Blocks that are empty, full or, if the call has such, partial."""
        draw, blocks = partial(torch.randint, generator=generator, device="cpu"), -(-_DOCUMENTS[-1] // _CHOSEN_SIZE)
        if request.chosen == "whole":
            return Sparsity(draw(3, (_BATCH, heads, blocks, blocks)).bool().byte(), None, _CHOSEN_SIZE, _CHOSEN_SIZE)
        patterns = draw(-(2**31), 2**31, (4, _CHOSEN_SIZE, _CHOSEN_SIZE // PATTERN_BITS)).int()
        patterns[EMPTY], patterns[FULL] = -1, 0
        return Sparsity(draw(4, (_BATCH, heads, blocks, blocks)).int(), patterns, _CHOSEN_SIZE, _CHOSEN_SIZE)

    left, right = _WINDOW if request.window else UNBOUNDED, 0 if request.causal else UNBOUNDED
    layout, documents = (_QUARTERS, _DOCUMENTS) if request.documents else (_HALVES, None)
    schedule = RingPlan(layout, layout, Visibility(left, right, documents), 1).schedule(Staging.ring(2))
    keys = [
        Keys(
            normal(_BATCH, step.keys, _KV_HEADS, request.head_dim),
            normal(_BATCH, step.keys, _KV_HEADS, request.value_dim),
            key_mask(torch.cat([torch.arange(*run, device="cpu") for run in step.positions]))
            if request.key_mask
            else None,
            normal(1, heads, schedule.queries, step.keys) if request.bias else None,
        )
        for step in schedule.steps
    ]
    return Problem(
        schedule,
        normal(_BATCH, schedule.queries, heads, request.head_dim),
        keys,
        normal(heads).float() + 4 if request.sinks else None,  # as heavy as all the keys
        normal(_BATCH, schedule.queries, heads, request.value_dim) if request.training else None,
        request.value_dim,
        Scoring(  # not the default scale, which a kernel that ignored it would use
            1.5 * request.head_dim**-0.5,
            2.0 if request.softcap else None,
            Dropout(0.25, 1) if request.dropout else None,
            sparsity() if request.chosen else None,
        ),
    )


def solve(kernel: Kernel, problem: Problem) -> Iterator[tuple[str, Tensor]]:
    """Each result with its name, as (batch, tokens, ...)."""
    schedule, query, keys, sinks, dout, value_dim, scoring = problem
    ops = select_ops("torch", query.device)
    forward = kernel.start_forward(schedule, query, value_dim, sinks, scoring, ops)
    for index, some in enumerate(keys):
        forward.step(index, some)
    out, lse = forward.finish()
    yield from (("out", out), ("exp(lse)", lse.mT.exp()))
    if dout is not None:
        backward = kernel.start_backward(schedule, query, Merged(out, dout, lse), scoring, ops)
        dks, dvs = zip(*(backward.step(index, some) for index, some in enumerate(keys)), strict=True)
        yield "dq", backward.finish()
        yield "dk", torch.cat([dk.float() for dk in dks], dim=1)
        yield "dv", torch.cat([dv.float() for dv in dvs], dim=1)


def relative_error(result: Tensor, right: Tensor) -> float:
    """Of the worst token; NaN if the result has one."""
    errors, norms = (x.flatten(2).norm(dim=2) for x in (result.float() - right, right))
    return (errors / (norms + norms.mean())).max().item()


def _prove(kernel: Kernel, request: KernelRequest) -> str | None:
    problem, cpu = problem_for(request), torch.device("cpu")
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(request.device.type, enabled=False):
        expected = dict(solve(sparse.PLAIN if request.chosen else chunked.KERNEL, problem.to(cpu, torch.float32)))
        on_device = problem.to(request.device, request.dtype)
        try:
            for name, result in solve(kernel, on_device):
                if not (error := relative_error(result.to(cpu), expected[name])) <= TOLERANCE:
                    return f"its {name} has a relative error of {error:.2g}, where {TOLERANCE} is allowed"
        except torch.OutOfMemoryError:  # which says nothing about the kernel
            raise
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
    return None


def _warn_unproven(kernel: Kernel, kind: KernelRequest) -> None:
    if (kernel, kind) not in _used_unproven:
        _used_unproven.add((kernel, kind))
        _logger.warning(
            "cp-kernels uses the block kernel %r without comparing it with plain torch, since a CUDA graph is being "
            "captured. Make the same call once before the capture.",
            kernel.name,
        )


def _report(kernel: Kernel, kind: KernelRequest, fault: str) -> str:
    defaults = KernelRequest._field_defaults | {"training": None}
    facts = (f"{name}={value}" for name, value in kind._asdict().items() if value != defaults.get(name))
    versions = [f"{name} {each.version}" for name in _PACKAGES for each in metadata.distributions(name=name)]
    machine = "no GPU"
    if kind.device.type == "cuda":
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        machine = f"{torch.cuda.get_device_name(kind.device)}, {toolkit}, cuDNN {cudnn_faults.version()}"
    return (
        f"cp-kernels passes over the block kernel {kernel.name!r}, which failed a comparison with plain torch. Results "
        "stay exact, but may come more slowly. Please paste this into a bug report:\n"
        f"  fault:    {fault}\n"
        f"  call:     {', '.join(facts)}\n"
        f"  machine:  {machine}\n"
        f"  packages: {', '.join(versions)}"
    )
