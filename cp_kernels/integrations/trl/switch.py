"""Running sharded inside a stretch of a trainer's code that is otherwise unsharded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from cp_kernels.model.state import parallelized_in


def set_active(model: nn.Module, active: bool) -> None:
    """Open or close an `unsharded` context."""
    for _, parallelism in parallelized_in(model, "parallelize"):
        parallelism.transient.unsharded += -1 if active else 1


@contextmanager
def sharded(model: nn.Module) -> Iterator[None]:
    set_active(model, True)
    try:
        yield
    finally:
        set_active(model, False)
