"""The default random generators during a sharded call.

All ranks draw from one *shared* stream, so they take the same branches and drop the same elements of a whole tensor.
Known code that runs on this rank's tokens draws from the rank's *own* stream, or the shards would repeat each other's
masks. Where unknown code sits inside known code or the reverse, a `_Scope` changes between the two. Afterwards the
user's generators go on from where they were.

With the model on a GPU, only the GPU's generator is ever a rank's own, so that `torch.rand(1)` agrees in any code.

A stream's kind is part of its seed. Every checkpoint saves and restores the generators, so a recomputation finds it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.model import compat
from cp_kernels.model.broadcast import broadcast
from cp_kernels.model.inputs import digest
from cp_kernels.model.state import Parallelism
from cp_kernels.patches import Patches
from cp_kernels.runtime.library import define_op

_CPU = torch.device("cpu")
# A seed is a key, a bit for an own stream, and above those a tag if scopes are to act on the stream.
_OWN, _TAG_SHIFT, _TAG = 1 << 40, 41, 0x2CF5A9


class _Fork:
    """Until `join`, the generators follow `seed`."""

    def __init__(self, device: torch.device, seed: int, rank: int = 0, owner: object = None) -> None:
        self.device, self.owner, self.drew = device, owner, 0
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
    return digest(b"".join(state.numpy().tobytes() for state in states(device))) % _OWN


def depth() -> int:
    return len(_forks.stack)


def fork(device: torch.device, seed: int) -> None:
    """Start a call's shared stream."""
    _forks.stack.append(_Fork(device, seed))


def enter_rows(parallelism: Parallelism, is_own: bool, has_scopes: bool) -> None:
    device = parallelism.transient.device
    seed = seed_of(device) | is_own * _OWN | (has_scopes * _TAG) << _TAG_SHIFT
    _forks.stack.append(_Fork(device, seed, parallelism.grid.rank))


def leave_rows() -> None:
    """Go back to the shared stream, and move it on, so that the next `enter_rows` gets other seeds."""
    drew = _forks.stack.pop().join()
    if _forks.stack:  # a recomputation has no call around it
        shared = _forks.stack[-1]
        shared.drew = drew | shared.has_drawn()
        advance(shared.device, 1)
        shared.seeded = states(shared.device)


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
        torch.Generator(each).manual_seed(seed ^ _offset(seed, rank, each, device)).get_state()
        for each in _devices(device)
    ]
    set_states(device, seeded)
    return seeded


def _offset(seed: int, rank: int, generator: torch.device, device: torch.device) -> int:
    """What sets a rank's own seed apart. The CPU's generator reads only the low 32 bits."""
    is_own = seed & _OWN and (generator != _CPU or device.type in ("cpu", "meta"))
    return (0x9E3779B1 * rank) % 2**32 if is_own else 0


class _Scope:
    """A pair of hooks, between which the ranks draw from their own streams or from the shared one."""

    def __init__(self, parallelism: Parallelism, name: str, is_own: bool) -> None:
        self._parallelism, self._name, self._is_own = parallelism, name, is_own

    def enter(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        seed, device = self._current_seed(), self._parallelism.transient.device
        if seed >> _TAG_SHIFT != _TAG or bool(seed & _OWN) == self._is_own:
            return
        # On their own streams the ranks have drawn different amounts, so only the seed is common to them.
        key = seed_of(device) | _OWN if self._is_own else digest((seed, self._name)) % _OWN
        _forks.stack.append(_Fork(device, key | _TAG << _TAG_SHIFT, self._parallelism.grid.rank, self))

    def leave(self, *_: Any) -> None:
        """If anything drew, move the outer stream on, so that the next visit draws other numbers."""
        if torch.compiler.is_compiling() or not _forks.stack or _forks.stack[-1].owner is not self:
            return
        inner = _forks.stack.pop()
        if (drew := inner.join()) and not self._is_own:
            key = digest(self._current_seed()) % _OWN
            _seed(inner.device, key | _OWN | _TAG << _TAG_SHIFT, self._parallelism.grid.rank)
        else:
            advance(inner.device, drew)

    def around(self, call_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.enter()
        try:
            return call_module(*args, **kwargs)
        finally:
            self.leave()

    def _current_seed(self) -> int:
        seed = torch.initial_seed()
        return seed ^ _offset(seed, self._parallelism.grid.rank, _CPU, self._parallelism.transient.device)


def place_scopes(model: nn.Module, parallelism: Parallelism, placed: Patches) -> None:
    """Put a scope wherever known code calls unknown code, or the reverse. A stock model gets none."""
    adapter, entries = parallelism.adapter, parallelism.adapter.entries(model)

    def around_forward(module: nn.Module, scope: _Scope) -> None:
        placed.add_hooks(module.register_forward_pre_hook(scope.enter))
        placed.add_hooks(module.register_forward_hook(scope.leave, prepend=True, always_call=True))

    def around_hooks(module: nn.Module, scope: _Scope) -> None:
        """The forward stays on its stream, so its recomputation draws alike once those hooks are gone."""
        placed.add_hooks(module.register_forward_pre_hook(scope.enter, prepend=True))
        placed.add_hooks(module.register_forward_pre_hook(scope.leave))
        placed.add_hooks(module.register_forward_hook(scope.enter, prepend=True))
        placed.add_hooks(module.register_forward_hook(scope.leave, always_call=True))

    def visit(module: nn.Module, name: str, is_own: bool) -> None:
        if module in entries:  # `use_own_stream` chooses
            is_own = adapter.is_known(module)
        elif compat.is_compiled(module):  # whose code cannot change streams in mid-graph
            if (needs_own := needs_own_stream(adapter, list(module.modules()))) != is_own:
                compat.around_compiled_calls(module, placed, _Scope(parallelism, name, needs_own).around)
            return
        elif not isinstance(module, nn.ModuleList | nn.ModuleDict):
            if is_own and not all(map(adapter.is_known_code, compat.hooks_on(module))):
                around_hooks(module, _Scope(parallelism, f"the hooks of {name}", is_own=False))
            if adapter.is_known(module) != is_own:
                around_forward(module, _Scope(parallelism, name, is_own := not is_own))
        for child_name, child in module.named_children():
            visit(child, f"{name}.{child_name}", is_own)

    visit(model, "", True)


def needs_own_stream(adapter: Any, modules: list[nn.Module]) -> bool:
    """Whether to run all of these modules on the rank's own stream, where there can be no scopes among them."""
    return all(map(adapter.is_known, modules)) or any(isinstance(each, nn.Dropout) and each.p for each in modules)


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
