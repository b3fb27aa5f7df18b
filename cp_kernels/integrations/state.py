"""What a parallelized model remembers."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from cp_kernels.parallel.mesh import Grid

BACKEND = "cp_triton"  # the name that every host knows this package by
GRAD_REDUCTIONS = ("mean", "sum")


@dataclass
class Parallelism:
    """Plain data with no process group, so a deep copy of the model gets one of its own."""

    grid: Grid
    grad_reduction: str = "mean"  # how the ranks' parameter gradients combine into the unsharded one
    options: dict[str, Any] = field(default_factory=dict)  # for every call of `attention`
    active: bool = True  # False inside `unsharded`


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
