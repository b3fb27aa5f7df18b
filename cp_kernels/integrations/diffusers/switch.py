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

_SETUP = "_cp_setup"
_enable_parallelism = ModelMixin.enable_parallelism
_set_attention_backend = ModelMixin.set_attention_backend
_reset_attention_backend = ModelMixin.reset_attention_backend


@dataclass
class _Setup:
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
            for model in [model for model in LIVE_MODELS if _SETUP in model.__dict__]:
                _follow_backend(model)

    _AttentionBackendRegistry.set_active_backend = staticmethod(set_active_backend)


def parallelize_model(model: Any, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    if getattr(model._parallel_config, "tensor_parallel_config", None) is not None:
        raise ValueError("this model is tensor-parallel, which diffusers does not combine with context parallelism")
    earlier = model.__dict__.get(_SETUP)
    setup = _Setup(parallelism, mesh, earlier and earlier.cp_plan, BACKEND)
    _use_our_hooks(model, setup)
    model._parallel_config = None  # an earlier enable_parallelism's, which may be for another mesh


@functools.wraps(_enable_parallelism)
def enable_parallelism(self: Any, *, config: Any, cp_plan: dict[str, Any] | None = None) -> None:
    if _SETUP in self.__dict__:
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
        self.__dict__[_SETUP] = _Setup(Parallelism(Grid.of(mesh), "sum"), mesh, cp_plan, backend)
        LIVE_MODELS.add(self)
        _follow_backend(self)


@functools.wraps(_set_attention_backend)
def set_attention_backend(self: Any, backend: str) -> None:
    _choose(self, backend.lower(), lambda: _set_attention_backend(self, backend))


@functools.wraps(_reset_attention_backend)
def reset_attention_backend(self: Any) -> None:
    _choose(self, None, lambda: _reset_attention_backend(self))


def _choose(outer: Any, backend: str | None, tell_processors: Callable[[], None]) -> None:
    models = [module for module in outer.modules() if _SETUP in module.__dict__]
    for model in models:
        setup = model.__dict__[_SETUP]
        fits = {"ring", "ulysses"} <= set(setup.mesh.mesh_dim_names or ()) and setup.parallelism.grid.world > 1
        if not fits and not _is_ours(backend):
            raise ValueError(
                f'only "{BACKEND}" can run this model\'s mesh: diffusers needs several ranks and the dims "ring" and '
                '"ulysses". For an unsharded call, use cp_kernels.unsharded(model)'
            )
    tell_processors()
    for model in models:
        model.__dict__[_SETUP].backend = backend
        _follow_backend(model)


def _then_refresh(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def patched(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if (setup := self.__dict__.get(_SETUP)) and setup.hooks:
            setup.hooks.refresh()

    return patched


def _is_ours(backend: str | None) -> bool:
    return (backend or _AttentionBackendRegistry._active_backend) == BACKEND


def _follow_backend(model: Any) -> None:
    setup = model.__dict__[_SETUP]
    if _is_ours(setup.backend) and setup.hooks is None:
        _use_our_hooks(model, setup)
    elif not _is_ours(setup.backend) and setup.hooks is not None:
        _use_stock_hooks(model, setup)


def _use_our_hooks(model: Any, setup: _Setup) -> None:
    plan = read_plan(model, setup.cp_plan)
    if not attention_modules(model):
        raise ValueError(f'{type(model).__name__} has no attention processor, so it cannot use "{BACKEND}"')
    if (earlier := model.__dict__.get(_SETUP)) and earlier.hooks:
        earlier.hooks.remove()
    remove_stock_hooks(model)
    setup.hooks = Hooks(model, setup.parallelism, plan)
    model.__dict__[_SETUP] = setup
    attach(model, setup.parallelism)


def _use_stock_hooks(model: Any, setup: _Setup) -> None:
    assert setup.hooks is not None
    setup.hooks.remove()
    setup.hooks = None
    detach(model)
    for module in attention_modules(model).values():
        module.processor._attention_backend = setup.backend and AttentionBackendName(setup.backend)
    if model._parallel_config is None:  # it came through `parallelize`
        grid = setup.parallelism.grid
        config = ContextParallelConfig(ring_degree=grid.ring, ulysses_degree=grid.ulysses, mesh=setup.mesh)
        with cpu_counts_as_a_device():
            _enable_parallelism(model, config=config, cp_plan={})
    for module in attention_modules(model).values():
        module.processor._parallel_config = model._parallel_config
    apply_context_parallel(model, model._parallel_config.context_parallel_config, setup.cp_plan or model._cp_plan)
    if setup.parallelism.grad_reduction == "mean":
        warnings.warn(
            f'off "{BACKEND}", the ranks\' gradients must be summed, as in diffusers, and no longer averaged',
            stacklevel=2,
        )
