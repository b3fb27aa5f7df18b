"""A pipeline's models, and one random state for all of its ranks."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from cp_kernels import patches
from cp_kernels.integrations.diffusers import compat
from cp_kernels.model.hosts import is_instance
from cp_kernels.model.state import parallelism_of
from cp_kernels.model.streams import first_ranks_random_state
from cp_kernels.patches import Installer, Patches

MARK = "_cp_pipelines"


def is_pipeline(value: object) -> bool:
    return is_instance(value, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline") or is_instance(
        value, "diffusers.modular_pipelines.modular_pipeline", "ModularPipeline"
    )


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


class Pipelines:
    """Marks a parallelized pipeline's model. Every pipeline that holds that model shares the first rank's random state.

    Python looks `__call__` up on the class, so each such pipeline's class is patched. Other instances are as before.
    """

    def __init__(self) -> None:
        self._classes: list[type] = []

    def add(self, kind: type) -> None:
        self._classes += [kind] * (kind not in self._classes)
        patches.install(_watch_new_pipelines, self)
        patches.install(_patch_of(kind), self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._classes = []
        for kind in state["_classes"]:
            self.add(kind)


def share_random_state(pipeline: Any) -> None:
    for model in models_of(pipeline):
        vars(model).setdefault(MARK, Pipelines()).add(type(pipeline))


def _marked(components: Iterable[Any]) -> list[nn.Module]:
    return [part for each in components if isinstance(each, nn.Module) for part in each.modules() if MARK in vars(part)]


def _watch_new_pipelines(patches: Patches) -> None:
    """Every constructor registers its components, also under `from_pipe`."""
    from diffusers import DiffusionPipeline

    def register_modules(register: Callable[..., None], pipeline: Any, /, **components: Any) -> None:
        register(pipeline, **components)
        for model in _marked(components.values()):
            vars(model)[MARK].add(type(pipeline))

    patches.wrap(DiffusionPipeline, "register_modules", register_modules)


@functools.cache
def _patch_of(kind: type) -> Installer:
    return lambda patches: patches.wrap(kind, "__call__", _call)


def _call(call: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = next((m for m in _marked(vars(pipeline).values()) if (found := parallelism_of(m)) and found.active), None)
    if model is None:
        return call(pipeline, *args, **kwargs)
    with first_ranks_random_state(model, compat.execution_device(pipeline)):
        return call(pipeline, *args, **kwargs)
