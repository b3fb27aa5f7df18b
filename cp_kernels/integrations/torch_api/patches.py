"""Everything that relies on torch's private API. Read in torch 2.9 and 2.13."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import sdpa_kernel
from torch.utils import checkpoint

from cp_kernels.integrations.torch_api.scope import Scope, open_scopes
from cp_kernels.integrations.torch_api.sdpa import HEAD_TAIL
from cp_kernels.parallel.mesh import Grid

_PACKAGE = "torch.distributed.tensor.experimental"

Patch = tuple[Any, str, Any]  # (owner, name, value)


@dataclass
class _State:
    options: Any = None  # torch's `_cp_options`
    balancer: str = HEAD_TAIL  # the class that last laid buffers out
    originals: list[Patch] = field(default_factory=list)  # empty when "native"


_state = _State()


def install() -> None:
    if _state.originals:
        return
    try:
        has_style = find_spec(f"{_PACKAGE}._context_parallel") is not None  # 2.10 added that with `_ContextParallel`
        cp = import_module(f"{_PACKAGE}._context_parallel._attention" if has_style else f"{_PACKAGE}._attention")
        _state.options = cp._cp_options
        _as_now(print)  # reads the remaining private names, so that one that has moved fails here
        patches = _patches(cp) + (_style_patches(cp) if has_style else [])
        originals = [(owner, name, vars(owner)[name]) for owner, name, _ in patches]
    except (ImportError, AttributeError, KeyError) as error:
        raise RuntimeError(
            f"the private API of context parallelism has moved in torch {torch.__version__} ({error!r}); use a torch "
            "that this package supports, or cp_kernels.attention, which needs none of it"
        ) from error
    _state.originals = originals
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def uninstall() -> None:
    if open_scopes:
        raise RuntimeError("the attention backend cannot change inside context_parallel(); change it outside")
    while _state.originals:
        setattr(*_state.originals.pop())


def _patches(cp: Any) -> list[Patch]:
    shard_buffers, restore_function = cp._context_parallel_buffers, cp._restore_function
    start_frame, run_reentrant = checkpoint._CheckpointFrame.__init__, checkpoint.CheckpointFunction.forward

    def note_balancer(mesh: DeviceMesh, buffers: Any, dims: Any, load_balancer: Any = None) -> Any:
        if load_balancer is not None and not isinstance(load_balancer, torch.Tensor):  # 2.9 passes head-tail indices
            _state.balancer = type(load_balancer).__name__
        return shard_buffers(mesh, buffers, dims, load_balancer)

    def enter_context(function: Any, owner: Any, mesh: DeviceMesh, *_: Any) -> None:
        Scope(Grid.of(mesh), _current_balancer()).open()

    def leave_context(function: Any, owner: Any) -> None:
        if open_scopes:
            open_scopes[-1].close()
        else:
            restore_function(function, owner)  # the context was entered before `install`

    def frame(self: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start_frame(self, _as_now(recompute), *args, **kwargs)

    def reentrant(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        return run_reentrant(ctx, _as_now(function), *args)

    return [
        (cp, "_context_parallel_buffers", note_balancer),
        (cp, "_distribute_function", enter_context),
        (cp, "_restore_function", leave_context),
        (cp, "_templated_ring_attention", _refuse_torchs_ring),
        (checkpoint._CheckpointFrame, "__init__", frame),
        (checkpoint.CheckpointFunction, "forward", staticmethod(reentrant)),
    ]


def _style_patches(cp: Any) -> list[Patch]:
    apply_style, sdpa = cp._ContextParallel._apply, cp._ContextParallel.AttentionType.SDPA

    def apply(style: Any, module: nn.Module, mesh: DeviceMesh) -> nn.Module:
        if style.attention_type != sdpa:
            return apply_style(style, module, mesh)
        module.register_forward_pre_hook(partial(_enter_module, style, mesh, Grid.of(mesh)), with_kwargs=True)
        module.register_forward_hook(partial(_leave_module, style, mesh), always_call=True)
        return module

    return [(cp._ContextParallel, "_apply", apply)]


def _current_balancer() -> str | None:
    return _state.balancer if _state.options.enable_load_balance else None


def _enter_module(style: Any, mesh: DeviceMesh, grid: Grid, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not _state.originals:
        return style.sdpa_input_fn(module, args, kwargs, mesh)
    Scope(grid, _current_balancer(), module).open()
    return None


def _leave_module(style: Any, mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    if open_scopes and open_scopes[-1].module is module:
        open_scopes[-1].close()
    elif output is not None:  # None: an earlier hook raised
        return style.sdpa_output_fn(module, args, output, mesh)
    return None


def _as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to run under the present scope, layout and kernels even if a checkpoint calls it after they end."""
    scope = open_scopes[-1] if open_scopes else None
    layout = _state.options.enable_load_balance, _state.balancer
    backends = torch.nn.attention._cur_sdpa_kernel_backends()

    def run(*args: Any, **kwargs: Any) -> Any:
        later = _state.options.enable_load_balance, _state.balancer
        _state.options.enable_load_balance, _state.balancer = layout
        if scope:
            Scope(scope.grid, scope.balancer).open()
        try:
            with sdpa_kernel(backends):
                return function(*args, **kwargs)
        finally:
            if scope:
                open_scopes[-1].close()
            _state.options.enable_load_balance, _state.balancer = later

    return run


def _refuse_torchs_ring(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        'this call would run torch\'s own ring although the backend is "cp_triton"; call '
        "cp_kernels.set_attention_backend before parallelize_module or context_parallel"
    )
