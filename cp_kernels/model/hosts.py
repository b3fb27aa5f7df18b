"""What the model layer asks of the libraries that it serves. `integrations/` fills `HOSTS`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Settings:
    """The arguments of `parallelize`."""

    ring: int | None
    ulysses: int | None
    mesh: DeviceMesh | None
    grad_reduction: str
    options: dict[str, Any]
    accelerator: Any
    shard_generation: bool
    tokens: dict[str, int] | None = None
    tiled_mlp: bool = False
    guidance: int = 1


class Reducer(NamedTuple):
    """A library's own averaging of a parameter's gradient."""

    ranks: frozenset[int]  # the global ranks that it averages over, as far as they are known
    # Set if the library partitions the parameter's state, and takes its gradient as soon as that arrives.
    stored: Tensor | None = None  # this rank's copy or shard of the parameter
    shard: int = 0  # which one it is


class Host:
    """A library. Each answer defaults to "nothing of mine"."""

    # Attributes of its modules that change what they compute, and that all ranks must set alike.
    attributes: frozenset[str] = frozenset()

    def owns(self, module: nn.Module) -> bool:
        """Return whether it is one of this library's models."""
        return False

    def knows(self, module: nn.Module) -> bool | None:
        """Return whether one of this library's layers may run on a rank's plain rows. None for any other module."""
        return None

    def parallelize(self, target: Any, settings: Settings) -> bool:
        """Parallelize `target` if it is this library's, and return whether it was."""
        return False

    def unparallelize(self, target: Any) -> None:
        """Undo what `parallelize` did to `target`, beyond the hooks of its models."""

    def models_of(self, target: Any) -> nn.Module | None:
        """Return the models inside an object that is no module, such as a pipeline."""
        return None

    def offloaded(self, model: nn.Module) -> dict[int, Callable[[], Tensor]]:
        """Return a function that loads the values of each weight that is only a placeholder, by the weight's id."""
        return {}

    def is_autoencoder(self, module: nn.Module) -> bool:
        """Beside other models in a wrapper, such a one is left whole: scripts call it on one rank, for previews."""
        return False

    def has_guidance(self, target: Any) -> bool:
        """Whether `guidance=2` means anything for `target`."""
        return False

    def reducer_of(self, parameter: Tensor) -> Reducer | None:
        return None


HOSTS: list[Host] = []


def reducer_of(parameter: Tensor) -> Reducer | None:
    for host in HOSTS:
        if (reducer := host.reducer_of(parameter)) is not None:
            return reducer
    return None


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: a class whose module was never imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
