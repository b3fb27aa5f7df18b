"""diffusers. This file imports none of it, and waits for the user to."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.on_import import when_imported, why_not_registered
from cp_kernels.integrations.state import BACKEND, Parallelism


def register() -> None:
    when_imported(compat.CONSTANTS_MODULE, lambda: compat.hide_default_backend(BACKEND))
    when_imported(compat.DISPATCH_MODULE, _add_the_backend)
    when_imported(compat.MODELS_MODULE, _patch_models)


def parallelize_model(model: nn.Module, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    if reason := _why_not_parallel():
        raise RuntimeError(reason)
    from cp_kernels.integrations.diffusers import switch

    switch.parallelize_model(model, parallelism, mesh)


def set_default_backend(name: str) -> None:
    when_imported(compat.DISPATCH_MODULE, lambda: compat.set_default_backend(name))


def _why_not_parallel() -> str | None:
    return compat.why_not_parallel() or why_not_registered("diffusers")


def _add_the_backend() -> None:
    from cp_kernels.integrations.diffusers.backend import cp_triton_attention

    compat.add_backend(BACKEND, cp_triton_attention)
    if os.environ.get("DIFFUSERS_ATTN_BACKEND") == BACKEND:
        compat.set_default_backend(BACKEND)


def _patch_models() -> None:
    """Only what a user can reach before asking this package for anything. `switch` patches the rest on first use."""
    compat.wrap_model_method("enable_parallelism", _enable_parallelism)
    compat.let_from_pretrained_take_a_bare_config()


def _enable_parallelism(method: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if reason := _why_not_parallel():
        # diffusers' own backends go on working. Ours, on diffusers' hooks, might attend within a shard.
        compat.refuse_backend(BACKEND, reason)
        return method(model, *args, **kwargs)
    from cp_kernels.integrations.diffusers import switch

    return switch.enable_parallelism(method, model, *args, **kwargs)
