"""The default random generators during a sharded call.

Shards of uneven size draw different amounts, and even ones would repeat each other's masks. So the call draws from a
stream of this rank's own, and the generators then go on from where they were. A checkpoint saves and restores that
stream as it would any other. Both ends are ops, so that compiled code runs them on every call.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.compat import tree_leaves
from cp_kernels.integrations import compat
from cp_kernels.integrations.call_check import end_forward
from cp_kernels.integrations.inputs import ALONE, digest
from cp_kernels.integrations.state import Parallelism
from cp_kernels.peers import agreement
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.runtime.library import GRID_SCHEMA, define_op, grid_fields, grid_from

_CPU = torch.device("cpu")


class _Fork(NamedTuple):
    device: torch.device
    seed: int  # a digest of `before`
    before: Tensor  # the generator's state
    seeded: Tensor  # and that of this rank's stream, before any draw


_forks: dict[int, list[_Fork]] = {}  # of the calls in progress, by ticket
_tickets = itertools.count(1)


def fork_generators(parallelism: Parallelism, device: torch.device, training: bool) -> Tensor:
    """Start this rank's stream. Compiled code that draws must depend on the result, which is zero."""
    if training and torch.compiler.is_compiling():
        compat.keep_compiled_order()  # Inductor's seeds depend on nothing, so it would draw them before the fork
    return _FORK(parallelism.ticket, device, parallelism.grid.rank)


def join_generators(parallelism: Parallelism, outputs: Any) -> None:
    """End it, once `outputs` are computed. They are None if the call raised, and then nothing is sent."""
    if outputs is None:
        _restore(parallelism.ticket)
        end_forward(parallelism.grid)
    else:
        tensors = [x.detach() for x in tree_leaves(outputs) if isinstance(x, Tensor) and not hasattr(x, "device_mesh")]
        _JOIN(parallelism.ticket, tensors if torch.compiler.is_compiling() else [], *grid_fields(parallelism.grid))


def shared_seed(parallelism: Parallelism) -> int:
    """For the call in progress. It is the same on ranks whose generators agreed. This cannot be compiled."""
    return digest([fork.seed for fork in _forks.get(int(parallelism.ticket), ())])


def take_first_ranks_stream(parallelism: Parallelism) -> None:
    """For the rest of the call, all ranks draw alike. Sharded tensors need that, and derive their own masks."""
    seed, forks = shared_seed(parallelism), _forks[int(parallelism.ticket)]
    if agreement.is_enabled():
        seed = require_agreement(parallelism.grid, {"call": "a forward's seed"}, ALONE, (seed, 0))[0][0]
    for index, fork in enumerate(forks):
        _seed(fork.device, (seed, index))
        forks[index] = fork._replace(seeded=_state(fork.device))


def default_states(device: torch.device) -> list[Tensor]:
    return [_state(each) for each in _devices(device)]


def set_default_states(device: torch.device, states: list[Tensor]) -> None:
    for each, state in zip(_devices(device), states, strict=False):  # a rank may not have started its accelerator
        _set_state(each, state)


@contextmanager
def shared_stream(key: object, device: torch.device) -> Iterator[None]:
    """Inside, the device's draws depend only on `key`."""
    if device not in _devices(device):
        yield
        return
    own = _state(device)
    _seed(device, key)
    try:
        yield
    finally:
        _set_state(device, own)
        torch.rand(1, device=device)  # the call has drawn, so the next needs another seed


def _fork(ticket: Tensor, device: torch.device, rank: int) -> Tensor:
    forks = []
    for each in _devices(device):
        before = _state(each)
        seed = digest(before.numpy().tobytes())
        _seed(each, (seed, rank))
        forks.append(_Fork(each, seed, before, _state(each)))
    _forks.pop(int(ticket), None)  # left by a compiled call that raised
    _forks[number := next(_tickets)] = forks
    ticket.numpy()[...] = number
    return _zero()


def _join(ticket: Tensor, outputs: list[Tensor], *grid: Any) -> None:
    forks = _forks.get(int(ticket), [])
    on_cpu, on_device = (
        int(any(not torch.equal(_state(fork.device), fork.seeded) for fork in some)) for some in (forks[:1], forks[1:])
    )
    _restore(ticket)
    drawn = [[on_cpu, on_device]]
    if agreement.is_enabled():  # an expert's dropout may have run on some ranks only
        remedy = "The model's call failed on some ranks only; restart them all"
        drawn = require_agreement(grid_from(*grid), {"call": "a forward's end"}, remedy, (on_cpu, on_device))
    end_forward(grid_from(*grid))
    for index, fork in enumerate(forks):
        if any(flags[index] for flags in drawn):
            torch.rand(1, device=fork.device)  # so that the next call gets another stream


def _restore(ticket: Tensor) -> None:
    for fork in _forks.pop(int(ticket), ()):
        _set_state(fork.device, fork.before)


def _devices(device: torch.device) -> list[torch.device]:
    """The CPU and the model's accelerator. An offloaded model's inputs may not be there yet."""
    if device.type in ("cpu", "meta"):
        if not torch.cuda.is_initialized():
            return [_CPU]
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the state cannot be set
        return [_CPU]
    return [_CPU, device]


def _seed(device: torch.device, key: object) -> None:
    _set_state(device, torch.Generator(device).manual_seed(digest(key)).get_state())


def _state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device == _CPU else torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device == _CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _zero(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")


_FORK = define_op("fork_generators(Tensor(a!) ticket, Device device, int rank) -> Tensor", _fork, _zero)
_JOIN = define_op(f"join_generators(Tensor(a!) ticket, Tensor[] outputs, {GRID_SCHEMA}) -> ()", _join, lambda *_: None)
