"""diffusers. This file imports none of it, and waits for the user to."""

import os
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.on_import import when_imported
from cp_kernels.integrations.state import BACKEND, Parallelism


def register() -> None:
    when_imported(compat.CONSTANTS_MODULE, lambda: compat.hide_default_backend(BACKEND))
    when_imported(compat.DISPATCH_MODULE, _add_the_backend)
    when_imported(compat.MODELS_MODULE, _patch_models)


def parallelize_model(model: nn.Module, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    from cp_kernels.integrations.diffusers import switch

    switch.parallelize_model(model, parallelism, mesh)


def set_default_backend(name: str) -> None:
    when_imported(compat.DISPATCH_MODULE, lambda: compat.set_default_backend(name))


def _add_the_backend() -> None:
    from cp_kernels.integrations.diffusers.backend import cp_triton_attention

    compat.add_backend(BACKEND, cp_triton_attention)
    if os.environ.get("DIFFUSERS_ATTN_BACKEND") == BACKEND:
        compat.set_default_backend(BACKEND)


def _patch_models() -> None:
    """Only what a user can reach before asking this package for anything. `switch` patches the rest on first use."""
    compat.let_from_pretrained_take_a_bare_config()
    compat.wrap_model_method("enable_parallelism", _enable_parallelism)


def _enable_parallelism(*args: Any, **kwargs: Any) -> None:
    from cp_kernels.integrations.diffusers import switch

    switch.enable_parallelism(*args, **kwargs)
