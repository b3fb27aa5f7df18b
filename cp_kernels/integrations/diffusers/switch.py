"""Keeping a parallel model on the right hooks: ours under "cp_triton", and diffusers' under any other backend."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.hooks import Hooks, attention_modules
from cp_kernels.integrations.diffusers.live import LIVE_MODELS
from cp_kernels.integrations.diffusers.plan import read_plan
from cp_kernels.integrations.state import BACKEND, Parallelism, attach, detach
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh

_SETUP = "_cp_setup"

Method = Callable[..., None]  # diffusers' own, unbound


@dataclass
class _Setup:
    """What the user asked of a model."""

    parallelism: Parallelism
    mesh: DeviceMesh
    cp_plan: dict[str, Any] | None
    backend: str | None  # None follows diffusers' default
    on_diffusers_mesh: bool = False  # diffusers built `mesh`, so ours replaces it under "cp_triton"
    hooks: Hooks | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watch_backend_choices()  # a process may get its first parallel model from a pickle


@functools.cache
def _watch_backend_choices() -> None:
    """Patched on the class, since the backend may be chosen on any model that contains a parallel one."""
    compat.wrap_model_method("set_attention_backend", _set_attention_backend)
    compat.wrap_model_method("reset_attention_backend", _reset_attention_backend)
    compat.after_default_backend_changes(_follow_default)


def parallelize_model(model: Any, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    if getattr(compat.parallel_config(model), "tensor_parallel_config", None) is not None:
        raise ValueError("this model is tensor-parallel, which diffusers does not combine with context parallelism")
    earlier = model.__dict__.get(_SETUP)
    setup = _Setup(parallelism, mesh, earlier and earlier.cp_plan, BACKEND)
    _use_our_hooks(model, setup)
    _watch_backend_choices()
    compat.forget_parallel_config(model)  # an earlier enable_parallelism's, which may be for another mesh


def enable_parallelism(method: Method, model: Any, *, config: Any, cp_plan: dict[str, Any] | None = None) -> None:
    if _SETUP in model.__dict__:
        raise RuntimeError(f"Parallelism is already applied to this {type(model).__name__}; it cannot be enabled twice")
    chosen = (compat.processor_backend(module.processor) for module in attention_modules(model).values())
    backend = next(filter(None, chosen), None)
    context_config = compat.context_config(config)
    ours = context_config is not None and _is_ours(model, backend, cp_plan)
    if ours or (context_config is not None and _only_we_can_split(model, cp_plan)):
        read_plan(model, cp_plan)  # refuse a bad plan while the model is untouched
    ours_to_build = context_config is not None and _leaves_the_mesh_open(context_config)
    with compat.cpu_counts_as_a_device(), _on_our_mesh(context_config) if ours and ours_to_build else nullcontext():
        method(model, config=config, cp_plan={} if ours else cp_plan)
    if context_config is not None:
        mesh = compat.mesh_of(model)
        model.__dict__[_SETUP] = _Setup(
            Parallelism(Grid.of(mesh), "sum"), mesh, cp_plan, backend, on_diffusers_mesh=ours_to_build and not ours
        )
        LIVE_MODELS.add(model)
        _watch_backend_choices()
        _follow_backend(model)


def _leaves_the_mesh_open(config: Any) -> bool:
    """Whether it gives only degrees, for all ranks. Degrees that do not fit are left for diffusers to answer."""
    ranks = config.ring_degree * config.ulysses_degree
    return config.mesh is None and dist.is_initialized() and ranks == dist.get_world_size()


@contextmanager
def _on_our_mesh(config: Any) -> Iterator[None]:
    config.mesh = build_mesh(config.ring_degree, config.ulysses_degree)
    try:
        yield
    finally:
        config.mesh = None  # the user may pass it again, for another backend or another default group


def _set_attention_backend(method: Method, model: Any, backend: str) -> None:
    _choose(model, backend.lower(), lambda: method(model, backend))


def _reset_attention_backend(method: Method, model: Any) -> None:
    _choose(model, None, lambda: method(model))


def _choose(outer: Any, backend: str | None, tell_processors: Callable[[], None]) -> None:
    models = [module for module in outer.modules() if _SETUP in module.__dict__]
    for model in models:
        setup = model.__dict__[_SETUP]
        fits = {"ring", "ulysses"} <= set(setup.mesh.mesh_dim_names or ()) and setup.parallelism.grid.world > 1
        if backend not in (None, BACKEND) and _only_we_can_split(model, setup.cp_plan):
            raise ValueError(
                f'only "{BACKEND}" can split {type(model).__name__}: diffusers needs a `_cp_plan`, and attention '
                "processors that take a backend. For an unsharded call, use cp_kernels.unsharded(model)"
            )
        if not fits and not _is_ours(model, backend, setup.cp_plan):
            raise ValueError(
                f'only "{BACKEND}" can run this model\'s mesh: diffusers needs several ranks and the dims "ring" and '
                '"ulysses". For an unsharded call, use cp_kernels.unsharded(model)'
            )
    tell_processors()
    for model in models:
        model.__dict__[_SETUP].backend = backend
        _follow_backend(model)


def _follow_default() -> None:
    if not torch.compiler.is_compiling():
        for model in [model for model in LIVE_MODELS if _SETUP in model.__dict__]:
            _follow_backend(model)


def _is_ours(model: Any, backend: str | None, cp_plan: dict[str, Any] | None) -> bool:
    if backend is None:
        return compat.default_backend() == BACKEND or _only_we_can_split(model, cp_plan)
    return backend == BACKEND


def _only_we_can_split(model: Any, cp_plan: dict[str, Any] | None) -> bool:
    """diffusers refuses a model with no plan, and lets old-style processors attend within their shards."""
    if cp_plan is None and compat.declared_plan(model) is None:
        return True
    return not any(compat.takes_a_backend(module.processor) for module in attention_modules(model).values())


def _follow_backend(model: Any) -> None:
    setup = model.__dict__[_SETUP]
    ours = _is_ours(model, setup.backend, setup.cp_plan)
    if ours and setup.hooks is None:
        _use_our_hooks(model, setup)
    elif not ours and setup.hooks is not None:
        _use_stock_hooks(model, setup)


def _use_our_hooks(model: Any, setup: _Setup) -> None:
    plan = read_plan(model, setup.cp_plan)
    if (earlier := model.__dict__.get(_SETUP)) and earlier.hooks:
        earlier.hooks.remove()
    compat.remove_stock_hooks(model)
    setup.hooks = Hooks(model, setup.parallelism, plan, replace_mesh=setup.on_diffusers_mesh)
    model.__dict__[_SETUP] = setup
    attach(model, setup.parallelism)


def _use_stock_hooks(model: Any, setup: _Setup) -> None:
    assert setup.hooks is not None
    setup.hooks.remove()
    setup.hooks = None
    detach(model)
    backend = setup.backend and compat.backend_named(setup.backend)
    for module in attention_modules(model).values():
        compat.bind_processor(module.processor, backend, compat.parallel_config(model))
    if compat.parallel_config(model) is None:  # it came through `parallelize`
        grid = setup.parallelism.grid
        compat.configure_without_hooks(model, grid.ring, grid.ulysses, setup.mesh)
    compat.add_stock_hooks(model, setup.cp_plan)
    if setup.parallelism.grad_reduction == "mean":
        warnings.warn(
            f'off "{BACKEND}", the ranks\' gradients must be summed, as in diffusers, and no longer averaged',
            stacklevel=2,
        )
