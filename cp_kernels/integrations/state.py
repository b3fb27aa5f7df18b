"""What a parallelized model remembers."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.parallel.mesh import Grid

BACKEND = "cp_triton"  # the name that every host knows this package by
GRAD_REDUCTIONS = ("mean", "sum")


def _new_ticket() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device="cpu")


@dataclass
class Parallelism:
    """Plain data with no process group, so a deep copy of the model gets one of its own."""

    grid: Grid
    grad_reduction: str = "mean"  # how the ranks' parameter gradients combine into the unsharded one
    options: dict[str, Any] = field(default_factory=dict)  # for every call of `attention`
    shard_generation: bool = False
    active: bool = True  # False inside `unsharded`
    compared: int | None = None  # the model's structure when its weights were last compared
    gathers: Counter[str] = field(default_factory=Counter, compare=False)  # in repeated blocks, by source line
    # Names the call in progress. The ops at a call's ends are declared to write it, so the compiler keeps them all,
    # in their order and out of the backward.
    ticket: Tensor = field(default_factory=_new_ticket, compare=False, repr=False)

    @property
    def layer_grid(self) -> Grid:
        """For use inside a call, whose root has compared the ranks."""
        return replace(self.grid, checked=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, compared=None, ticket=_new_ticket())  # a copy has weights and calls of its own


def attach(model: nn.Module, parallelism: Parallelism) -> None:
    model.__dict__["_cp_parallelism"] = parallelism


def detach(model: nn.Module) -> None:
    model.__dict__.pop("_cp_parallelism", None)


def parallelism_of(model: nn.Module) -> Parallelism | None:
    """That of this very module. A wrapper has none, even one that forwards attributes."""
    return model.__dict__.get("_cp_parallelism")


def parallelized_in(model: nn.Module, caller: str) -> list[tuple[nn.Module, Parallelism]]:
    """The parallelized models at or below `model`, which may be a wrapper such as DDP's or PEFT's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} got a {type(model).__name__}; it needs a module, such as a pipeline's transformer")
    found = [(module, parallelism) for module in model.modules() if (parallelism := parallelism_of(module))]
    if not found:
        raise ValueError(
            f"{caller} got a {type(model).__name__} that is not parallelized; call cp_kernels.parallelize on it first"
        )
    return found
