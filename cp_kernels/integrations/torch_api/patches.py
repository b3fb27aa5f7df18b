"""Everything that relies on torch's private API. Read in torch 2.9 and 2.13."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils import checkpoint

from cp_kernels.integrations.torch_api.scope import Scope, open_scopes
from cp_kernels.integrations.torch_api.sdpa import HEAD_TAIL
from cp_kernels.parallel.grid import Grid

_PACKAGE = "torch.distributed.tensor.experimental"
_HAS_MODULE_STYLE = torch.__version__ >= "2.10"  # which also moved the code


@dataclass
class _State:
    options: Any = None  # torch's `_cp_options`
    balancer: str = HEAD_TAIL  # the class that last laid buffers out
    originals: list[tuple[Any, str, Any]] = field(default_factory=list)  # (owner, name, value); empty when "native"


_state = _State()


def install() -> None:
    if _state.originals:
        return
    try:
        cp = importlib.import_module(f"{_PACKAGE}.{'_context_parallel.' if _HAS_MODULE_STYLE else ''}_attention")
        _state.options = cp._cp_options
        _current_balancer()
        patches = _patches(cp)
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


def _patches(cp: Any) -> list[tuple[Any, str, Any]]:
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

    patches = [
        (cp, "_context_parallel_buffers", note_balancer),
        (cp, "_distribute_function", enter_context),
        (cp, "_restore_function", leave_context),
        (cp, "_templated_ring_attention", _refuse_torchs_ring),
        (checkpoint._CheckpointFrame, "__init__", frame),
        (checkpoint.CheckpointFunction, "forward", staticmethod(reentrant)),
    ]
    if _HAS_MODULE_STYLE:
        apply_style, sdpa = cp._ContextParallel._apply, cp._ContextParallel.AttentionType.SDPA

        def apply(style: Any, module: nn.Module, mesh: DeviceMesh) -> nn.Module:
            if style.attention_type != sdpa:
                return apply_style(style, module, mesh)
            module.register_forward_pre_hook(partial(_enter_module, style, mesh, Grid.of(mesh)), with_kwargs=True)
            module.register_forward_hook(partial(_leave_module, style, mesh), always_call=True)
            return module

        patches.append((cp._ContextParallel, "_apply", apply))
    return patches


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
    backends = _cur_sdpa_kernel_backends()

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
