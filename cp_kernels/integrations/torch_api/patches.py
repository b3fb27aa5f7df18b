"""What torch's context parallelism does while the backend is "cp_triton"."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import sdpa_kernel

from cp_kernels import patches
from cp_kernels.integrations.torch_api import compat
from cp_kernels.integrations.torch_api.layout import BufferLayout
from cp_kernels.integrations.torch_api.scope import Scope, open_scopes
from cp_kernels.parallel.mesh import Grid


@dataclass(eq=False)
class _State:
    layout: BufferLayout = field(default_factory=BufferLayout)  # of the buffers that were last laid out
    is_unused: bool = False  # no scope has opened since
    is_installed: bool = False
    warned_of_flex: bool = False


_state = _State()


def install() -> None:
    patches.install(_patch, _state)
    _state.is_installed = True


def _patch(installed: patches.Patches) -> None:
    compat.load()
    for patch in (
        compat.balancer_patches(_note_balancer)
        + compat.context_patches(_enter_context, _leave_context)
        + compat.ring_patches(_refuse_torchs_ring)
        + compat.checkpoint_patches(_as_now)
        + compat.style_patches(_add_module_hooks)
        + compat.flex_patches(_warn_of_flex)
    ):
        installed.set(*patch)


def uninstall() -> None:
    if open_scopes:
        raise RuntimeError("the attention backend cannot change inside context_parallel(); change it outside")
    patches.release(_state)
    _state.is_installed = False


def _note_balancer(mesh: DeviceMesh, indices: torch.Tensor | None) -> None:
    layout = BufferLayout() if indices is None else BufferLayout.of(indices, Grid.of(mesh))
    is_ambiguous = _state.is_unused and (_state.layout.is_ambiguous or not layout.is_same_order(_state.layout))
    _state.layout, _state.is_unused = replace(layout, is_ambiguous=is_ambiguous), True


def _warn_of_flex() -> None:
    if not _state.warned_of_flex:
        _state.warned_of_flex = True
        warnings.warn(
            'the backend is "cp_triton", but this model takes torch\'s FlexAttention path, where none of its kernels '
            "run. In torchtitan, use cp_kernels.integrations.torchtitan.RingAttentionTransform; elsewhere, "
            "cp_kernels.attention",
            stacklevel=2,
        )


def _enter_context(mesh: DeviceMesh) -> None:
    Scope(Grid.of(mesh), _use_layout()).open()


def _leave_context() -> bool:
    if not open_scopes:  # the context was entered before `install`
        return False
    open_scopes[-1].close()
    return True


def _add_module_hooks(style: Any, module: nn.Module, mesh: DeviceMesh) -> None:
    module.register_forward_pre_hook(partial(_enter_module, style, mesh, Grid.of(mesh)), with_kwargs=True)
    module.register_forward_hook(partial(_leave_module, style, mesh), always_call=True)


def _use_layout() -> BufferLayout | None:
    _state.is_unused = False
    return _state.layout if compat.load_balancing() else None


def _enter_module(style: Any, mesh: DeviceMesh, grid: Grid, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not _state.is_installed:
        return compat.stock_input_hook(style, mesh, module, args, kwargs)
    Scope(grid, _use_layout(), module).open()
    return None


def _leave_module(style: Any, mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    if open_scopes and open_scopes[-1].module is module:
        open_scopes[-1].close()
    elif output is not None:  # None: an earlier hook raised
        return compat.stock_output_hook(style, mesh, module, args, output)
    return None


def _as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to run under the present scope, layout and kernels even if a checkpoint calls it after they end."""
    scope = open_scopes[-1] if open_scopes else None
    layout, backends = (compat.load_balancing(), _state.layout), compat.allowed_sdpa_backends()

    def run(*args: Any, **kwargs: Any) -> Any:
        later = compat.load_balancing(), _state.layout
        _set_layout(*layout)
        if scope:
            Scope(scope.grid, scope.layout).open()
        try:
            with sdpa_kernel(backends):
                return function(*args, **kwargs)
        finally:
            if scope:
                open_scopes[-1].close()
            _set_layout(*later)

    return run


def _set_layout(load_balancing: bool, layout: BufferLayout) -> None:
    compat.set_load_balancing(load_balancing)
    _state.layout = layout


def _refuse_torchs_ring(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        'this call would run torch\'s own ring although the backend is "cp_triton"; call '
        "cp_kernels.set_attention_backend before parallelize_module or context_parallel"
    )
