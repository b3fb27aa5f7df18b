"""diffusers. This file imports none of it, and waits for the user to."""

import os
import sys
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.on_import import when_imported
from cp_kernels.integrations.state import BACKEND, Parallelism

_CONSTANTS = "diffusers.utils.constants"
_DISPATCH = "diffusers.models.attention_dispatch"


def register() -> None:
    when_imported(_CONSTANTS, _hide_the_default)
    when_imported(_DISPATCH, _add_the_backend)
    when_imported("diffusers.models.modeling_utils", _patch_models)


def parallelize_model(model: nn.Module, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    from cp_kernels.integrations.diffusers import switch

    switch.parallelize_model(model, parallelism, mesh)


def set_default_backend(name: str) -> None:
    def set_default() -> None:
        dispatch = sys.modules[_DISPATCH]
        dispatch._AttentionBackendRegistry.set_active_backend(dispatch.AttentionBackendName(name))

    when_imported(_DISPATCH, set_default)


def _hide_the_default() -> None:
    """diffusers looks its default up while it is imported, before a backend can be added."""
    constants: Any = sys.modules[_CONSTANTS]
    if constants.DIFFUSERS_ATTN_BACKEND == BACKEND:
        constants.DIFFUSERS_ATTN_BACKEND = "native"


def _add_the_backend() -> None:
    from cp_kernels.integrations.diffusers.backend import cp_triton_attention

    dispatch = sys.modules[_DISPATCH]
    # The names are a closed enum, so the member goes straight into its tables.
    names = dispatch.AttentionBackendName
    member = str.__new__(names, BACKEND)
    member._name_, member._value_ = BACKEND.upper(), BACKEND
    type.__setattr__(names, member._name_, member)
    names._member_map_[member._name_] = names._value2member_map_[BACKEND] = member
    names._member_names_.append(member._name_)
    dispatch._AttentionBackendRegistry.register(member, supports_context_parallel=True)(cp_triton_attention)
    if os.environ.get("DIFFUSERS_ATTN_BACKEND") == BACKEND:
        dispatch._AttentionBackendRegistry.set_active_backend(member)


def _patch_models() -> None:
    from cp_kernels.integrations.diffusers import switch

    switch.patch_diffusers()
