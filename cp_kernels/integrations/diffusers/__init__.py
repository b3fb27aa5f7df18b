"""diffusers. This file imports none of it, and waits for the user to."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from cp_kernels import patches
from cp_kernels.integrations.diffusers import compat, components
from cp_kernels.integrations.on_import import when_imported, why_not_registered
from cp_kernels.model.hosts import Host, Settings, is_instance
from cp_kernels.model.parallelize import plan as plan_mesh  # `plan` is a submodule here
from cp_kernels.model.state import BACKEND
from cp_kernels.patches import Patches


class Diffusers(Host):
    def owns(self, module: nn.Module) -> bool:
        return is_instance(module, compat.MODELS_MODULE, "ModelMixin")

    def parallelize(self, target: Any, settings: Settings) -> bool:
        is_pipeline = components.is_pipeline(target)
        if is_pipeline and settings.tokens:
            raise ValueError("tokens= is for one model; leave it out for a pipeline, or pass that model")
        if not is_pipeline and (settings.tokens or not self.owns(target)):
            return False
        if reason := _why_not_parallel():
            raise RuntimeError(reason)
        from cp_kernels.integrations.diffusers import autoencoder, pipelines, switch

        if is_pipeline:
            pipelines.parallelize_pipeline(target, settings)
        elif components.is_autoencoder(target):
            grid = plan_mesh(settings, 1, 1)[0].grid
            autoencoder.parallelize_autoencoder(target, grid, settings.grad_reduction, settings.options)
        else:
            switch.parallelize_model(target, settings)
        return True

    def unparallelize(self, target: Any) -> None:
        if self.owns(target) and _why_not_parallel() is None:
            from cp_kernels.integrations.diffusers import pipelines, switch

            switch.unparallelize_model(target)
            pipelines.unmark(target)

    def offloaded(self, model: nn.Module) -> dict[int, Callable[[], Tensor]]:
        return compat.weights_on_disk(model) if "diffusers.hooks.group_offloading" in sys.modules else {}

    def models_of(self, target: Any) -> nn.Module | None:
        return components.models_of(target) if components.is_pipeline(target) else None

    def is_autoencoder(self, module: nn.Module) -> bool:
        return self.owns(module) and components.is_autoencoder(module)

    def has_guidance(self, target: Any) -> bool:
        return components.is_pipeline(target)


def register() -> None:
    when_imported(compat.CONSTANTS_MODULE, lambda: compat.hide_default_backend(BACKEND))
    for module, installer in ((compat.DISPATCH_MODULE, _add_the_backend), (compat.MODELS_MODULE, _patch_models)):
        when_imported(module, partial(patches.install, installer, sys.modules[__name__]))


def set_default_backend(name: str) -> None:
    when_imported(compat.DISPATCH_MODULE, lambda: compat.set_default_backend(name))


def _why_not_parallel() -> str | None:
    return compat.why_not_parallel() or why_not_registered("diffusers")


def _add_the_backend(installed: Patches) -> None:
    from cp_kernels.integrations.diffusers.backend import cp_triton_attention

    compat.add_backend(installed, BACKEND, cp_triton_attention)
    if os.environ.get("DIFFUSERS_ATTN_BACKEND") == BACKEND:
        compat.set_default_backend(BACKEND)


def _patch_models(installed: Patches) -> None:
    """Only what a user can reach before asking this package for anything. `switch` patches the rest on first use."""
    installed.wrap(sys.modules[compat.MODELS_MODULE].ModelMixin, "enable_parallelism", _enable_parallelism)
    compat.let_from_pretrained_take_a_bare_config(installed)


def _enable_parallelism(method: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if reason := _why_not_parallel():
        # diffusers' own backends go on working. Ours, on diffusers' hooks, might attend within a shard.
        compat.refuse_backend(BACKEND, reason)
        return method(model, *args, **kwargs)
    from cp_kernels.integrations.diffusers import switch

    return switch.enable_parallelism(method, model, *args, **kwargs)
