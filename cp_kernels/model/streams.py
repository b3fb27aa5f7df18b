"""The default random generators during a sharded call.

All ranks draw from one *shared* stream, so they take the same branches and drop the same elements of a whole tensor.
Known code that runs on this rank's plain rows draws from the rank's *own* stream, or the shards would repeat each
other's masks. Afterwards the user's generators go on from where they were.

With the model on a GPU, only the GPU's generator is ever a rank's own, so that `torch.rand(1)` agrees in any code.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.model.broadcast import broadcast
from cp_kernels.model.inputs import digest
from cp_kernels.model.state import Parallelism
from cp_kernels.runtime.library import define_op

_CPU = torch.device("cpu")
_SEEDS = 1 << 40


class _Fork:
    """Until `join`, the generators follow `seed`."""

    def __init__(self, device: torch.device, seed: int, rank: int = 0) -> None:
        self.device, self.drew = device, 0
        self._before = states(device)
        self.seeded = _seed(device, seed, rank)

    def has_drawn(self) -> int:
        """A bit for each generator, the CPU's first."""
        pairs = enumerate(zip(states(self.device), self.seeded, strict=False))
        return self.drew | sum(1 << index for index, (now, seeded) in pairs if not torch.equal(now, seeded))

    def join(self) -> int:
        drew = self.has_drawn()
        set_states(self.device, self._before)
        return drew


class _Forks(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Fork] = []


_forks = _Forks()


def seed_of(device: torch.device) -> int:
    """Return a seed that stands for the generators' present states."""
    return digest(b"".join(state.numpy().tobytes() for state in states(device))) % _SEEDS


def depth() -> int:
    return len(_forks.stack)


def fork(device: torch.device, seed: int) -> None:
    """Start a call's shared stream."""
    _forks.stack.append(_Fork(device, seed))


def enter_rows(parallelism: Parallelism) -> None:
    """Start this rank's own stream."""
    device = parallelism.transient.device
    _forks.stack.append(_Fork(device, seed_of(device) ^ _SEEDS, parallelism.grid.rank))


def leave_rows() -> None:
    """Go back to the shared stream, and move it on, so that the next `enter_rows` gets other seeds."""
    own = _forks.stack.pop()
    drew, shared = own.join(), _forks.stack[-1:]  # a recomputation has no call around it
    for each in shared:
        each.drew = drew | each.has_drawn()
    advance(own.device, 1)
    for each in shared:
        each.seeded = states(each.device)


def join(depth: int) -> int:
    """End the streams above `depth`. Return a bit for each generator that was drawn from."""
    drew = 0
    while len(_forks.stack) > depth:
        drew |= _forks.stack.pop().join()
    return drew


def advance(device: torch.device, generators: int) -> None:
    """Draw once from each generator whose bit is set."""
    for index, each in enumerate(_devices(device)):
        if generators >> index & 1:
            torch.rand(1, device=each)


def _seed(device: torch.device, seed: int, rank: int) -> list[Tensor]:
    """Seed the generators, and return their states."""
    seeded = [
        torch.Generator(each).manual_seed(seed ^ _offset(rank, each, device)).get_state() for each in _devices(device)
    ]
    set_states(device, seeded)
    return seeded


def _offset(rank: int, generator: torch.device, device: torch.device) -> int:
    """What sets a rank's own seed apart. The CPU's generator reads only the low 32 bits."""
    is_own = generator != _CPU or device.type in ("cpu", "meta")
    return (0x9E3779B1 * rank) % 2**32 if is_own else 0


def shared_dropout(x: Tensor, p: float, identity: Tensor, name: str) -> Tensor:
    """Return dropout of a whole tensor, with one mask on all ranks whatever the stream. This can be compiled."""
    return x * _SHARED_MASK(x.detach(), p, identity, name) * (1 / (1 - p) if p < 1 else 0)


def _shared_mask(x: Tensor, p: float, identity: Tensor, name: str) -> Tensor:
    if _forks.stack:
        _forks.stack[-1].drew |= 1
    generator = torch.Generator(x.device).manual_seed(digest((int(identity[-1]), name)))
    return _empty_mask(x).bernoulli_(1 - p, generator=generator)


def _empty_mask(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)


_SHARED_MASK = define_op(
    "shared_mask(Tensor x, float p, Tensor identity, str name) -> Tensor", _shared_mask, _empty_mask
)


@contextmanager
def first_ranks_random_state(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, the ranks sample alike. One that had a state of its own gets it back, and the others go on agreeing."""
    own = states(device)
    first = broadcast(model, own)
    set_states(device, first)
    try:
        yield
    finally:
        if not all(map(torch.equal, own, first)):
            set_states(device, own)


def states(device: torch.device) -> list[Tensor]:
    """Return the states of the CPU's default generator and of the accelerator's."""
    return [
        torch.get_rng_state(),
        *(torch.get_device_module(each).get_rng_state(each) for each in _devices(device)[1:]),
    ]


def set_states(device: torch.device, given: list[Tensor]) -> None:
    torch.set_rng_state(given[0])
    for each, state in zip(_devices(device)[1:], given[1:], strict=False):  # a rank may not have started its own
        torch.get_device_module(each).set_rng_state(state, each)


def _devices(device: torch.device) -> list[torch.device]:
    """The CPU and the model's accelerator. An offloaded model may not be there yet."""
    if device.type in ("cpu", "meta"):
        if not torch.cuda.is_initialized():
            return [_CPU]
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the state cannot be set
        return [_CPU]
    return [_CPU, device]
