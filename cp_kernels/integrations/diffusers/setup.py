"""What the user asked of a diffusers model. It stays with the model on any backend."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels import patches
from cp_kernels.model.state import Parallelism
from cp_kernels.patches import Installer, Patches, Ref

ATTRIBUTE = "_cp_setup"

_setups: WeakSet["Setup"] = WeakSet()


@dataclass(eq=False)
class Setup:
    model: Ref[nn.Module]
    parallelism: Parallelism
    mesh: DeviceMesh
    cp_plan: dict[str, Any] | None
    backend: str | None  # None follows diffusers' default
    stock_backend: str | None  # the one that `unparallelize` gives back
    by_parallelize: bool  # and not by `enable_parallelism`
    installer: Installer  # of the patches that it needs
    off_backend: Patches = field(default_factory=Patches)  # those on the model while it has diffusers' own hooks

    def __post_init__(self) -> None:
        _setups.add(self)
        patches.install(self.installer, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # a process may get its first parallel model from a pickle


def setup_of(model: nn.Module) -> Setup | None:
    return vars(model).get(ATTRIBUTE)


def parallel_models() -> list[nn.Module]:
    """Return the models of this process that are context-parallel, on any backend."""
    return [model for setup in _setups if (model := setup.model()) is not None and setup_of(model) is setup]
