"""Comparing a model's call between the ranks, once at its root, so that its layers need not."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cp_kernels.integrations import compat
from cp_kernels.integrations.inputs import ALONE, named_leaves, require_same_inputs
from cp_kernels.integrations.state import Parallelism
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import has_peers
from cp_kernels.peers import agreement
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.peers.history import history_of
from cp_kernels.profile import active
from cp_kernels.runtime.library import GRID_SCHEMA, define_op, grid_fields, grid_from
from cp_kernels.runtime.options import read_option

_OPTIONS = ("block", "ops", "schedule")
_SAME = {
    "diffusers": "All ranks must pass the same whole inputs",
    "transformers": "All ranks of a context-parallel group must pass the same whole batch",
}
_REMEDY = {
    "diffusers": "seed the generator alike on each, or use cp_kernels.broadcast",
    "transformers": "give them one sampler (a DistributedSampler with the data-parallel rank and size), or use "
    "cp_kernels.broadcast",
}


def check_forward(parallelism: Parallelism, host: str, model: Any, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Raise on every rank unless all make this call alike.

    Returns:
        A zero, on which compiled code must depend, and the call's identity for `check_backward`.
    """
    tensors, numbers = {}, {}
    for name, leaf in named_leaves(inputs, "").items():
        if isinstance(leaf, Tensor):
            tensors[name] = _local(leaf)
        elif isinstance(leaf, float):  # as a tensor, so that a new value does not recompile
            tensors[name] = torch.ones((), dtype=torch.float64, device="cpu") * leaf
        else:
            numbers[name] = int(leaf) if isinstance(leaf, bool) else leaf
    device_type = device_of(tensors).type
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    settings = {
        "the model": type(model).__name__,
        "the mode": "train" if model.training else "eval",
        "whether gradients are on": "yes" if torch.is_grad_enabled() else "no",
        "the inputs that need a gradient": ", ".join(sorted([name for name, x in tensors.items() if x.requires_grad])),
        "autocast": f"{torch.get_autocast_dtype(device_type)}" if autocast else "off",
        "grad_reduction": parallelism.grad_reduction,
        **{name: parallelism.options.get(name) or "" for name in _OPTIONS},
    }
    return _FORWARD(
        parallelism.ticket,
        [x.detach() for x in tensors.values()],
        list(numbers.values()),
        "\n".join([*tensors, *numbers]),
        "\n".join([f"{name}={value}" for name, value in settings.items()]),
        host,
        *grid_fields(parallelism.grid),
    )


def end_forward(grid: Grid) -> None:
    """Let other threads call. Compiled code does this where it joins the generators."""
    if not torch.compiler.is_compiling() and has_peers(grid):
        history = history_of(grid)
        if history.model_caller is threading.current_thread():
            history.model_caller = None


def check_backward(x: Tensor, identity: Tensor, grid: Grid) -> Tensor:
    """An output, whose backward raises on every rank unless all have come to that of this call."""
    return _CheckedBackward.apply(x, identity, grid) if x.requires_grad and torch.is_grad_enabled() else x


def device_of(inputs: Any) -> torch.device:
    """Where a call runs, as far as its inputs tell."""
    for leaf in named_leaves(inputs, "").values():
        if isinstance(leaf, Tensor) and leaf.device.type != "cpu":
            return leaf.device
    return torch.device("cpu")


class _CheckedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, identity: Tensor, grid: Grid) -> Tensor:
        ctx.grid = grid
        ctx.save_for_backward(identity)
        return x.clone()  # autograd forbids changing a view from here in place, and callers do that to outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        zero = _BACKWARD(_local(gradient).detach(), *ctx.saved_tensors, *grid_fields(ctx.grid))
        return gradient + zero if torch.compiler.is_compiling() else gradient, None, None


def _local(x: Any) -> Tensor:
    return x.to_local() if hasattr(x, "device_mesh") else x


def _forward(
    ticket: Tensor, tensors: list[Tensor], numbers: list[int], names: str, settings: str, host: str, *grid: Any
) -> tuple[Tensor, Tensor]:
    identity = 0
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # values cannot be read
    if agreement.is_enabled() and not capturing:
        facts = dict(line.split("=", 1) for line in settings.split("\n"))
        facts |= {name: read_option(name, facts[name] or None) for name in _OPTIONS}
        facts[active.VARIABLE] = active.fact() or "none"
        inputs = dict(zip(names.splitlines(), [*tensors, *numbers], strict=True))
        with _as_only_caller(grid_from(*grid)):
            identity = require_same_inputs(grid_from(*grid), inputs, _advice(host), facts)
    return _zero(), torch.tensor(identity, device="cpu")


@contextmanager
def _as_only_caller(grid: Grid) -> Iterator[None]:
    """If the check inside passes, the mesh is this thread's until `end_forward`."""
    if not has_peers(grid):
        yield
        return
    history, current = history_of(grid), threading.current_thread()
    with history.lock:
        if (other := history.model_caller) is not None and other is not current and other.is_alive():
            error = ValueError(f"the thread {other.name} is in a model's call on this mesh; make one call at a time")
            agreement.report_failure(grid, error)
            raise error
        yield
        history.model_caller = current


def _backward(gradient: Tensor, identity: Tensor, *grid: Any) -> Tensor:
    if agreement.is_enabled():
        remedy = f"Every rank must run the backward of the same calls, in the same order. {ALONE}"
        calls = require_agreement(grid_from(*grid), {"call": "a model's backward"}, remedy, (int(identity), 0))
        if ranks := [rank for rank, call in enumerate(calls) if call != calls[0]]:
            raise ValueError(f"ranks {ranks} are in the backward of another call than rank 0. {remedy}")
    return _zero()


def _advice(host: str) -> str:
    if compat.in_torch_context_parallel():
        return (
            "torch's context_parallel, which accelerate's cp_size turns on, has split the inputs already. Leave it "
            "off: this model takes whole inputs and splits them itself"
        )
    callers = compat.calling_modules()
    if "transformers.trainer" in callers:
        return (
            f"{_SAME[host]}, and Trainer gives each its own unless you call "
            "cp_kernels.parallelize(trainer). If you did, make its data the same on every rank"
        )
    if any(name.startswith("diffusers.pipelines.") for name in callers):
        remedy = "give the pipeline the same arguments and seed the generator alike, as generator= or by manual_seed"
        return f"{_SAME[host]}: {remedy}. {ALONE}"
    return f"{_SAME[host]}: {_REMEDY[host]}. {ALONE}"


def _zero(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")


_FORWARD = define_op(
    "check_model_forward(Tensor(a!) ticket, Tensor[] tensors, SymInt[] numbers, str names, str settings, str host, "
    f"{GRID_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    lambda *_: (_zero(), _zero()),
)
_BACKWARD = define_op(
    f"check_model_backward(Tensor gradient, Tensor identity, {GRID_SCHEMA}) -> Tensor", _backward, _zero
)
