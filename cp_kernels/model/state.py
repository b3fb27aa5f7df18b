"""What a parallelized model remembers, and which call this thread is in."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cp_kernels.compat import assume_constant_result
from cp_kernels.model.hosts import HOSTS
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches, Ref
from cp_kernels.peers.address import address_of, own_grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.sharded_tensor import Domain

BACKEND = "cp_triton"  # the name that every host knows this package by
GRAD_REDUCTIONS = ("mean", "sum")
ATTRIBUTE = "_cp_parallelism"

_by_ticket: WeakValueDictionary[int, "Parallelism"] = WeakValueDictionary()
_tickets = itertools.count(1)


class _Running:
    def __init__(self) -> None:
        self.call: Any = None  # the innermost `ShardedCall`
        self.unsharded: tuple[Parallelism, ...] = ()  # the models that this thread alone runs unsharded
        self.invited: Parallelism | None = None  # the model that a pipeline is calling on all ranks


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running = _Running()  # the compiler would lose a write to the thread-local object itself


THREAD = _Thread()


@dataclass(eq=False)
class Transient:
    """The state that a copy of the model does not inherit."""

    # It names the model to the ops at a call's ends. They are declared to write it, so the compiler keeps them all,
    # in their order and out of the backward.
    ticket: Tensor
    domain: Domain  # of its sharded tensors
    is_connected: bool = False  # the grid is this rank's, in this process
    unsharded: int = 0  # how many `unsharded` contexts are open
    deferred: int = 0  # and `no_sync` contexts
    has_shares: bool = False  # some `.grad` may be this rank's share
    keeps_shares: bool = False  # `verify` reduces the gradients itself
    calls: int = 0  # how many sharded ones have begun
    is_stock: bool = True  # all of its modules and hooks are known code
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # of the last call
    wrapper: Ref[nn.Module] = field(default_factory=lambda: Ref(None))  # what `parallelize` was given
    structure: list[Any] = field(default_factory=list)  # the modules that `placed` was made for
    paths: list[str] = field(default_factory=list)  # their names
    hooks: list[Any] = field(default_factory=list)  # and their hooks, for `around_hooks`
    weights: Any = None  # a `weights.Record`, from when they were last compared
    links: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)  # a `ddp.Link` for each DDP
    backward: Any = None  # the `backward.Backward` in progress


class Parallelism:
    """How one model is split. It holds no process group and keeps no module alive, and is copied with the model."""

    def __init__(
        self,
        grid: Grid,
        grad_reduction: str = "mean",
        options: dict[str, Any] | None = None,
        shard_generation: bool = False,
    ) -> None:
        self.grid, self._address = grid, address_of(grid)
        self.grad_reduction = grad_reduction  # "sum" leaves each rank its share of the parameters' gradients
        self.options = options or {}  # for every call of `attention`
        self.shard_generation = shard_generation
        self.tiled_mlp = False
        self.needs_invitation = False  # it is sharded only while it is the thread's `invited` model
        self.heads: tuple[int, int] | None = None  # of the queries and of K/V, if each call may choose its mesh
        self.needs_own_mesh = False  # the first sharded call, which has all ranks, replaces the grid's groups
        self.gathers: Counter[str] = Counter()  # in repeated blocks, by source line
        self.model: Ref[nn.Module] = Ref(None)
        self.adapter: Any = None
        self.patches = Patches()  # those that last until the model is detached
        self.placed = Patches()  # those that are made again when its modules change
        self.around_hooks = Patches()  # and also when their hooks change
        self.transient = self._new_transient()
        self.transient.is_connected = True

    @property
    def active(self) -> bool:
        """Whether a call on this thread is to be sharded."""
        if self.needs_invitation and THREAD.running.invited is not self:
            return False
        return not (self.transient.unsharded or any([each is self for each in THREAD.running.unsharded]))  # noqa: C419

    @property
    def layer_grid(self) -> Grid:
        """For use inside a call, whose root has compared the ranks."""
        return replace(self.grid, checked=False)

    @property
    def domain(self) -> Domain:
        return self.transient.domain

    def modules(self) -> list[nn.Module]:
        """Return the model's modules as its present call found them, which is quicker than walking it again."""
        return [module for each in self.transient.structure if (module := each[0]()) is not None]

    @assume_constant_result
    def connect(self) -> bool:
        """Make the grid this rank's. All ranks call this. Return False for a copy in a process that has no peers."""
        if not self.transient.is_connected:
            if not dist.is_initialized() or self._address is None or dist.get_world_size() == 1:
                return False
            self._find_mesh()
            self.transient.is_connected = True
        if self.needs_own_mesh:
            self._build_mesh()
        return True

    def _find_mesh(self) -> None:
        assert self._address is not None
        if self._address.world == dist.get_world_size():
            if (grid := own_grid(self.grid, self._address)) is not None:
                self._move_to(grid)
                return
            ring, ulysses = self._address.ring.ranks, self._address.ulysses.ranks
            first = ring[0] + ulysses[0] - self._address.rank
            if ring[-1] + ulysses[-1] - self._address.rank - first + 1 == self.grid.world:  # consecutive ranks
                self.needs_own_mesh = True
                return
        raise ValueError(
            f"this model was parallelized over {self.grid.world} of {self._address.world} ranks, on a mesh that this "
            f"rank of {dist.get_world_size()} does not have. Call cp_kernels.parallelize on it again, or "
            "cp_kernels.unparallelize"
        )

    def _build_mesh(self) -> None:
        grid = self.grid
        self._move_to(Grid.of(build_mesh(grid.ring, grid.ulysses, dist.get_world_size() // grid.world)))
        self.needs_own_mesh = False

    def _move_to(self, grid: Grid) -> None:
        self.grid, self._address = grid, address_of(grid)
        self.domain.grid = self.layer_grid

    def _new_transient(self) -> Transient:
        _by_ticket[number := next(_tickets)] = self
        with torch.inference_mode(False):
            domain = Domain(self.layer_grid, self.options, grad_reduction=self.grad_reduction, is_open=False)
            return Transient(torch.tensor(number, device="cpu"), domain)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "transient"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.transient = self._new_transient()


def by_ticket(ticket: int) -> Parallelism | None:
    return _by_ticket.get(ticket)


def all_parallelisms() -> list[Parallelism]:
    """Return those of every parallelized model in this process."""
    return list(_by_ticket.values())


def running(parallelism: Parallelism) -> Any:
    """Return the call of this model that the thread is in, or None."""
    call = THREAD.running.call
    return call if call is not None and call.parallelism is parallelism else None


def parallelism_of(model: nn.Module) -> Parallelism | None:
    """That of this very module. A wrapper has none, even one that forwards attributes."""
    return model.__dict__.get(ATTRIBUTE)


def modules_of(target: Any, caller: str) -> nn.Module:
    """Return `target` if it is a module, or else the models that it holds."""
    if isinstance(target, nn.Module):
        return target
    for host in HOSTS:
        if (models := host.models_of(target)) is not None:
            return models
    raise TypeError(f"{caller} got a {type(target).__name__}; it needs a module, such as a pipeline's transformer")


def parallelized_in(target: Any, caller: str) -> list[tuple[nn.Module, Parallelism]]:
    """The parallelized models in `target`, which may be a wrapper such as DDP's or PEFT's, a pipeline or a trainer."""
    modules = modules_of(target, caller).modules()
    found = [(module, parallelism) for module in modules if (parallelism := parallelism_of(module))]
    if not found:
        raise ValueError(
            f"{caller} got a {type(target).__name__} that is not parallelized; call cp_kernels.parallelize on it first"
        )
    return found
