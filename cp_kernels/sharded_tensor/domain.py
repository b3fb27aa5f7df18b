"""`Domain`: what the sharded tensors of one model share."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cp_kernels.parallel.mesh import Grid

_by_number: WeakValueDictionary[int, "Domain"] = WeakValueDictionary()
_numbers = itertools.count()
_listeners: list[Callable[["Domain"], None]] = []


@dataclass(eq=False)
class Domain:
    """A model's mesh and options, and the state of its present call."""

    grid: Grid
    options: dict[str, Any] = field(default_factory=dict)  # for every call of `attention`
    on_gather: Callable[[str], None] | None = None  # gets the name of an op that needed a whole tensor
    on_whole: Callable[[Tensor], None] | None = None  # gets each whole tensor that was made from shards, in training
    grad_reduction: str = "mean"  # how the ranks' gradients combine into the unsharded one
    training: bool = True  # whether a backward may follow
    is_open: bool = True  # the model is running. Otherwise a sharded tensor is gathered when it is first used.
    shapes: tuple[torch.Size, ...] = ()  # of the call's inputs, by which tokens are told from other rows
    has_images: bool = False  # the model splits rows of pixels, and a reshape may move some to another rank
    number: int = field(default_factory=_numbers.__next__)  # its name in a compiled graph

    def __post_init__(self) -> None:
        _by_number[self.number] = self

    @property
    def gradient_factor(self) -> int:
        """The gradient of a rank's rows over their unsharded gradient."""
        return self.grid.world if self.grad_reduction == "mean" else 1

    def note_whole(self, x: Tensor) -> Tensor:
        """Return `x`, a whole tensor that was made from shards. A loss may be made of it alone."""
        if self.on_whole is not None and x.requires_grad and not torch.compiler.is_compiling():
            self.on_whole(x)
        return x


def domain_numbered(number: int) -> Domain:
    for listener in _listeners:
        listener(_by_number[number])
    return _by_number[number]


@contextmanager
def looked_up(listener: Callable[[Domain], None]) -> Iterator[None]:
    """Inside, `listener` gets each domain that is asked for by its number."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
