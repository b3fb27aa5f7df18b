"""A `Program` is all of a call that the next one like it can use again. One key finds it.

Finding one or not changes nothing that a rank sends, so the ranks need not have the same ones.
"""

import ctypes
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from cp_kernels.blocks import registry, sdpa_flags
from cp_kernels.ops.graphs import WARM_UP, refuse_capture
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import connect, has_peers
from cp_kernels.parallel.runner import Gradients, Inputs, Results, Runner
from cp_kernels.peers.state import peers_of
from cp_kernels.plan.ring import RingPlan
from cp_kernels.profile import active
from cp_kernels.runtime import call, compat, padding
from cp_kernels.runtime.call_agreement import Comparison
from cp_kernels.runtime.plans import plan_of
from cp_kernels.runtime.spec import Spec, flatten

_T = TypeVar("_T")

_MOST_OF_A_PLAN = 16  # programs, which differ in their batch, heads or options
_VARIABLES = tuple(b"CP_KERNELS_" + name for name in (b"BLOCK", b"OPS", b"SCHEDULE", b"CHECK", b"PROFILE"))
# `os.environ` writes through to the C library's, which is several times faster to read.
_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.PyDLL(None)))

_logger = logging.getLogger("cp_kernels")
_programs: WeakValueDictionary[Hashable, "Program"] = WeakValueDictionary()  # each lives as long as its plan
find = _programs.get
_have_run: WeakSet[RingPlan] = WeakSet()


class Program:
    """A call's checked arguments but for its tensors, what the ranks compare, and its runner.

    The runner is made in the first pass, after the ranks have agreed. The program is then kept under `key`, unless it
    depends on a seed or on a tensor's values.

    Attributes:
        settings: The spec's fields after `inputs`.
        takes_as_given: Validation passes these calls' tensors on as they are.
    """

    def __init__(self, spec: Spec, key: Hashable | None, takes_as_given: bool = False) -> None:
        self.settings, self.training, self.takes_as_given = spec[1:], spec.training, takes_as_given
        self._key, self._comparison = key if call.is_steady(spec) else None, Comparison(spec)
        self._runner: Runner | None = None

    def spec(self, inputs: Inputs) -> Spec:
        return Spec(inputs, *self.settings)

    def forward(self, inputs: Inputs) -> tuple[Results, int]:
        """Return the results, and the pass's number, which its backward hands back."""
        return self._run("forward", 0, call.forward, inputs)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor, forward_number: int = 0) -> Gradients:
        return self._run("backward", forward_number, call.backward, inputs, results, dout)[0]

    def _run(self, direction: str, forward_number: int, body: Callable[..., _T], *arguments: Any) -> tuple[_T, int]:
        inputs, comparison = arguments[0], self._comparison
        with comparison.lock:
            if inputs.query.is_cuda and torch.cuda.is_current_stream_capturing():
                number, runner = 0, self._for_a_graph(self.spec(inputs))
            else:
                number, seed, keeps_a_plan = comparison.agree(inputs, direction, forward_number)
                runner = self._runner or self._prepare(self.spec(inputs), seed, keeps_a_plan)
            result = compat.as_kernel(inputs.query, body, runner, *arguments)
            for listener in comparison.listeners:
                listener()
        return result, number

    def _prepare(self, spec: Spec, seed: int, keeps_a_plan: bool) -> Runner:
        if keeps_a_plan and spec.key_states is None:  # that rank would not answer where its padding is
            spec = spec._replace(key_states=padding.unknown_states(1))
        self._runner = call.prepare(spec, seed, replays=self._key is not None)
        if spec.inputs.query.shape[0]:
            _have_run.add((plan := plan_of(spec)).ring)
            if self._key is not None:
                plan.programs[:] = [*plan.programs[1 - _MOST_OF_A_PLAN :], self]
                _programs[self._key] = self
        return self._runner

    def _for_a_graph(self, spec: Spec) -> Runner:
        """The ranks do not meet: they have in the warm-up, and a replay could not. Nor is a new runner kept."""
        if spec.drawn_seed is not None:
            refuse_capture("dropout, since each replay would drop the same weights", "pass dropout=0")
        if spec.inputs.key_mask is not None and spec.inputs.key_mask.is_cpu:
            refuse_capture("a key_mask on the CPU, which no replay would read", "move it to the GPU")
        if (grid := spec.placement.grid).world > 1 and plan_of(spec).ring not in _have_run:
            refuse_capture("the first call with these shardings and this mask, in which NCCL connects", WARM_UP)
        connect(grid, spec.inputs.query.device)  # which refuses a mesh whose tensors pass through the host
        return self._runner or call.prepare(spec, spec.options.dropout_seed or 0)


def program_of(spec: Spec) -> Program:
    """Return the program that is kept for calls of this spec, or a new one."""
    if not call.is_steady(spec):
        return Program(spec, None)
    key = key_of(spec.inputs, spec.placement.grid, *flatten(spec)[len(spec.inputs) :])
    return find(key) or Program(spec, key)


def key_of(tensors: Sequence[Tensor | None], grid: Grid, *settings: Any) -> Hashable | None:
    """Return all that a program depends on, or None for a call that is to be prepared anew.

    That is the process's state, the kind of each of `tensors`, and the values of the `settings`, CPU tensors too.
    """
    if (grid.ring_group or grid.ulysses_group) and not has_peers(grid):
        return None
    if compat.may_have_tangents() or _logger.isEnabledFor(logging.DEBUG):  # which refuses or reports each call
        return None
    key: list[object] = [
        (grid.ring_group or grid.ulysses_group) and peers_of(grid),  # a group's name may come back as another's
        *vars(grid).values(),
        *map(_getenv, _VARIABLES),
        tuple(active.overrides),
        sdpa_flags.read(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_grad_enabled(),
        compat.autocast_dtype(tensors[0]),
    ]
    for x in tensors:
        key.append(x if x is None else (x.shape, x.dtype, x.device, x.requires_grad))
    for each in settings:
        if isinstance(each, Tensor):
            each = each.numpy().tobytes()
        key.append(tuple(each) if isinstance(each, list) else each)
    return tuple(key)


def forget() -> None:
    """Have every call prepared anew. For a change that no key holds, such as one to the kernels that exist."""
    _programs.clear()
    registry.choose.cache_clear()
