"""The models of a pipeline, by their role."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from cp_kernels.model.hosts import is_instance

_DENOISERS = ("diffusers.models.transformers.", "diffusers.models.unets.")


def is_pipeline(value: object) -> bool:
    return is_instance(value, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline") or is_instance(
        value, "diffusers.modular_pipelines.modular_pipeline", "ModularPipeline"
    )


def is_autoencoder(model: nn.Module) -> bool:
    return callable(getattr(type(model), "decode", None))


def denoisers(pipeline: Any) -> dict[nn.Module, nn.Module]:
    """Return its transformers and UNets, by the component that the pipeline calls, which may be a wrapper."""
    return {
        component: model
        for name, component, model in _models(pipeline)
        if "controlnet" not in name and ("transformer" in name or type(model).__module__.startswith(_DENOISERS))
    }


def controlnets(pipeline: Any) -> dict[nn.Module, list[nn.Module]]:
    """Return its ControlNets, by the component that the pipeline calls."""
    found = ((component, model) for name, component, model in _models(pipeline) if "controlnet" in name)
    return {component: list(getattr(model, "nets", [model])) for component, model in found}


def autoencoders(pipeline: Any) -> list[nn.Module]:
    return list(dict.fromkeys(model for _, _, model in _models(pipeline) if is_autoencoder(model)))


def models_of(pipeline: Any) -> nn.ModuleList:
    """Return its denoisers, then its ControlNets, then its autoencoders."""
    if not (found := list(denoisers(pipeline).values())):
        raise ValueError(
            f"{type(pipeline).__name__} has no transformer or UNet to split. Load its components first; or, to split "
            "another of its models, pass that model"
        )
    found += [model for models in controlnets(pipeline).values() for model in models]
    return nn.ModuleList(dict.fromkeys(found + autoencoders(pipeline)))


def _models(pipeline: Any) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Yield each component's name, the component, and diffusers' model in it, which may be compiled or wrapped."""
    from diffusers import ModelMixin

    for name, component in pipeline.components.items():
        parts = component.modules() if isinstance(component, nn.Module) else ()
        if (model := next((part for part in parts if isinstance(part, ModelMixin)), None)) is not None:
            yield name, component, model
