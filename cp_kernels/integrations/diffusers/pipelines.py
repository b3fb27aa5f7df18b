"""A pipeline's models, and one random state for all of its ranks."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.first_rank import first_ranks_random_state
from cp_kernels.integrations.state import parallelism_of

# Where each is defined. One that was never imported has no instances.
_PIPELINES = {
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
    "diffusers.modular_pipelines.modular_pipeline": "ModularPipeline",
}
_MARK = "_cp_shares_random_state"


def is_pipeline(value: object) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(place), name, ())) for place, name in _PIPELINES.items())


def models_of(pipeline: Any) -> nn.ModuleList:
    """Its transformers, then its ControlNets."""
    from diffusers import ModelMixin

    transformers: list[nn.Module] = []
    controlnets: list[nn.Module] = []
    for name, component in pipeline.components.items():
        parts = component.modules() if isinstance(component, nn.Module) else ()
        model = next((part for part in parts if isinstance(part, ModelMixin)), None)  # it may be compiled or wrapped
        if model is None:
            continue
        if "controlnet" in name:
            controlnets += getattr(model, "nets", [model])
        elif "transformer" in name or type(model).__module__.startswith("diffusers.models.transformers."):
            transformers.append(model)
    if not transformers:
        raise ValueError(
            f"{type(pipeline).__name__} has no transformer to split. Load its components first; or, to split another "
            "of its models, pass that model"
        )
    return nn.ModuleList(dict.fromkeys(transformers + controlnets))


def share_random_state(pipeline: Any) -> None:
    """Python looks `__call__` up on the class, so that is wrapped. Its other instances behave as before."""
    vars(pipeline)[_MARK] = True
    call = type(pipeline).__call__
    if hasattr(call, _MARK):
        return

    @functools.wraps(call)
    def shared_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _MARK not in vars(self):
            return call(self, *args, **kwargs)
        with _first_ranks_state(self):
            return call(self, *args, **kwargs)

    setattr(shared_call, _MARK, True)
    type(pipeline).__call__ = shared_call


@contextmanager
def _first_ranks_state(pipeline: Any) -> Iterator[None]:
    model = next((m for m in models_of(pipeline) if (found := parallelism_of(m)) and found.active), None)
    if model is None:
        yield
        return
    with first_ranks_random_state(model, compat.execution_device(pipeline)):
        yield
