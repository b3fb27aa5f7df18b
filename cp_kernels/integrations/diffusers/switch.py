"""Keeping a parallel model on the right hooks: ours under "cp_triton", and diffusers' under any other backend."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.hooks.context_parallel import apply_context_parallel
from diffusers.models._modeling_parallel import ContextParallelConfig
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.models.modeling_utils import ModelMixin
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.diffusers.hooks import Hooks, attention_modules
from cp_kernels.integrations.diffusers.live import LIVE_MODELS
from cp_kernels.integrations.diffusers.plan import read_plan
from cp_kernels.integrations.diffusers.stock import cpu_counts_as_a_device, remove_stock_hooks
from cp_kernels.integrations.state import BACKEND, Parallelism, attach, detach
from cp_kernels.parallel.mesh import Grid

_REQUEST = "_cp_request"
_enable_parallelism = ModelMixin.enable_parallelism
_set_attention_backend = ModelMixin.set_attention_backend
_reset_attention_backend = ModelMixin.reset_attention_backend


@dataclass
class _Request:
    """What the user asked of a model."""

    parallelism: Parallelism
    mesh: DeviceMesh
    cp_plan: dict[str, Any] | None
    backend: str | None  # None follows diffusers' default
    hooks: Hooks | None = None


def patch_diffusers() -> None:
    ContextParallelConfig.tensor_parallel_config = None  # from_pretrained of 0.43 reads it from a bare config
    ModelMixin.enable_parallelism = enable_parallelism
    ModelMixin.set_attention_backend = set_attention_backend
    ModelMixin.reset_attention_backend = reset_attention_backend
    ModelMixin._set_gradient_checkpointing = _then_refresh(ModelMixin._set_gradient_checkpointing)
    set_default = _AttentionBackendRegistry.set_active_backend

    def set_active_backend(backend: str) -> None:
        set_default(backend)
        if not torch.compiler.is_compiling():
            for model in [model for model in LIVE_MODELS if _REQUEST in model.__dict__]:
                _follow_backend(model)

    _AttentionBackendRegistry.set_active_backend = staticmethod(set_active_backend)


def parallelize_model(model: Any, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    if getattr(model._parallel_config, "tensor_parallel_config", None) is not None:
        raise ValueError("this model is tensor-parallel, which diffusers does not combine with context parallelism")
    earlier = model.__dict__.get(_REQUEST)
    request = _Request(parallelism, mesh, earlier and earlier.cp_plan, BACKEND)
    _use_our_hooks(model, request)
    model._parallel_config = None  # an earlier enable_parallelism's, which may be for another mesh


@functools.wraps(_enable_parallelism)
def enable_parallelism(self: Any, *, config: Any, cp_plan: dict[str, Any] | None = None) -> None:
    if _REQUEST in self.__dict__:
        raise RuntimeError(f"Parallelism is already applied to this {type(self).__name__}; it cannot be enabled twice")
    chosen = (getattr(module.processor, "_attention_backend", None) for module in attention_modules(self).values())
    backend = next(filter(None, chosen), None)
    is_context = getattr(
        config, "context_parallel_config", config if isinstance(config, ContextParallelConfig) else None
    )
    ours = is_context and _is_ours(backend)
    if ours:
        read_plan(self, cp_plan)  # refuse a bad plan while the model is untouched
    with cpu_counts_as_a_device():
        _enable_parallelism(self, config=config, cp_plan={} if ours else cp_plan)
    if is_context:
        mesh = self._parallel_config.context_parallel_config._mesh
        self.__dict__[_REQUEST] = _Request(Parallelism(Grid.of(mesh), "sum"), mesh, cp_plan, backend)
        LIVE_MODELS.add(self)
        _follow_backend(self)


@functools.wraps(_set_attention_backend)
def set_attention_backend(self: Any, backend: str) -> None:
    _choose(self, backend.lower(), lambda: _set_attention_backend(self, backend))


@functools.wraps(_reset_attention_backend)
def reset_attention_backend(self: Any) -> None:
    _choose(self, None, lambda: _reset_attention_backend(self))


def _choose(outer: Any, backend: str | None, tell_processors: Callable[[], None]) -> None:
    models = [module for module in outer.modules() if _REQUEST in module.__dict__]
    for model in models:
        request = model.__dict__[_REQUEST]
        fits = {"ring", "ulysses"} <= set(request.mesh.mesh_dim_names or ()) and request.parallelism.grid.world > 1
        if not fits and not _is_ours(backend):
            raise ValueError(
                f'only "{BACKEND}" can run this model\'s mesh: diffusers needs several ranks and the dims "ring" and '
                '"ulysses". For an unsharded call, use cp_kernels.unsharded(model)'
            )
    tell_processors()
    for model in models:
        model.__dict__[_REQUEST].backend = backend
        _follow_backend(model)


def _then_refresh(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def patched(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if (request := self.__dict__.get(_REQUEST)) and request.hooks:
            request.hooks.refresh()

    return patched


def _is_ours(backend: str | None) -> bool:
    return (backend or _AttentionBackendRegistry._active_backend) == BACKEND


def _follow_backend(model: Any) -> None:
    request = model.__dict__[_REQUEST]
    if _is_ours(request.backend) and request.hooks is None:
        _use_our_hooks(model, request)
    elif not _is_ours(request.backend) and request.hooks is not None:
        _use_stock_hooks(model, request)


def _use_our_hooks(model: Any, request: _Request) -> None:
    plan = read_plan(model, request.cp_plan)
    if not attention_modules(model):
        raise ValueError(f'{type(model).__name__} has no attention processor, so it cannot use "{BACKEND}"')
    if (earlier := model.__dict__.get(_REQUEST)) and earlier.hooks:
        earlier.hooks.remove()
    remove_stock_hooks(model)
    request.hooks = Hooks(model, request.parallelism, plan)
    model.__dict__[_REQUEST] = request
    attach(model, request.parallelism)


def _use_stock_hooks(model: Any, request: _Request) -> None:
    assert request.hooks is not None
    request.hooks.remove()
    request.hooks = None
    detach(model)
    for module in attention_modules(model).values():
        module.processor._attention_backend = request.backend and AttentionBackendName(request.backend)
    if model._parallel_config is None:  # it came through `parallelize`
        grid = request.parallelism.grid
        config = ContextParallelConfig(ring_degree=grid.ring, ulysses_degree=grid.ulysses, mesh=request.mesh)
        with cpu_counts_as_a_device():
            _enable_parallelism(model, config=config, cp_plan={})
    for module in attention_modules(model).values():
        module.processor._parallel_config = model._parallel_config
    apply_context_parallel(model, model._parallel_config.context_parallel_config, request.cp_plan or model._cp_plan)
    if request.parallelism.grad_reduction == "mean":
        warnings.warn(
            f'off "{BACKEND}", the ranks\' gradients must be summed, as in diffusers, and no longer averaged',
            stacklevel=2,
        )
