"""Keeping a parallel model on the right hooks: ours under "cp_triton", and diffusers' under any other backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from math import gcd
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ModelMixin
from torch import Tensor

from cp_kernels import patches
from cp_kernels.compat import tree_leaves
from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.adapter import DiffusersAdapter, attention_modules
from cp_kernels.integrations.diffusers.plan import read_plan
from cp_kernels.integrations.diffusers.setup import ATTRIBUTE, Setup, parallel_models, setup_of
from cp_kernels.model.adapter import attach, detach
from cp_kernels.model.hosts import Settings
from cp_kernels.model.parallelize import plan
from cp_kernels.model.state import BACKEND, Parallelism, parallelism_of
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches, Ref
from cp_kernels.peers.communicators import build_mesh

Method = Callable[..., None]  # diffusers' own, unbound


def _watch_backend_choices(installed: Patches) -> None:
    """Patched on the class, since the backend may be chosen on any model that contains a parallel one."""
    installed.wrap(ModelMixin, "set_attention_backend", _set_attention_backend)
    installed.wrap(ModelMixin, "reset_attention_backend", _reset_attention_backend)
    compat.after_default_backend_changes(installed, _follow_default)


def heads_of(model: Any) -> tuple[int, int]:
    """Return its numbers of query heads and of K/V heads. Without any, 1: a ring suits any model."""
    config = getattr(model, "config", None)
    heads = getattr(config, "num_attention_heads", None) or 1
    heads = heads if isinstance(heads, int) else gcd(*heads)  # a UNet has a number for each level
    return heads, getattr(config, "num_key_value_heads", None) or heads


def parallelize_model(model: Any, settings: Settings) -> None:
    if getattr(compat.parallel_config(model), "tensor_parallel_config", None) is not None:
        raise ValueError("this model is tensor-parallel, which diffusers does not combine with context parallelism")
    earlier, (parallelism, mesh) = setup_of(model), plan(settings, *heads_of(model))
    cp_plan = None if earlier is None else earlier.cp_plan
    read_plan(model, cp_plan)  # refuse a bad plan while the model is untouched
    unparallelize_model(model)
    stock_backend = _chosen_backend(model)
    vars(model)[ATTRIBUTE] = Setup(
        Ref(model), parallelism, mesh, cp_plan, BACKEND, stock_backend, True, _watch_backend_choices
    )
    _follow_backend(model)


def unparallelize_model(model: Any) -> None:
    if (setup := vars(model).pop(ATTRIBUTE, None)) is None:
        return
    detach(model)
    setup.off_backend.undo()
    compat.remove_stock_hooks(model)
    compat.forget_parallel_config(model)
    for module in attention_modules(model).values():
        compat.unbind_processor(module.processor, setup.stock_backend and compat.backend_named(setup.stock_backend))
    patches.release(setup)


def _chosen_backend(model: Any) -> str | None:
    chosen = (compat.processor_backend(module.processor) for module in attention_modules(model).values())
    return next(filter(None, chosen), None)


def enable_parallelism(method: Method, model: Any, *, config: Any, cp_plan: dict[str, Any] | None = None) -> None:
    if setup_of(model) is not None:
        raise RuntimeError(f"Parallelism is already applied to this {type(model).__name__}; it cannot be enabled twice")
    backend = _chosen_backend(model)
    context_config = compat.context_config(config)
    ours = context_config is not None and _is_ours(model, backend, cp_plan)
    if ours or (context_config is not None and _only_we_can_split(model, cp_plan)):
        read_plan(model, cp_plan)  # refuse a bad plan while the model is untouched
    ours_to_build = context_config is not None and _leaves_the_mesh_open(context_config)
    with compat.cpu_counts_as_a_device(), _on_our_mesh(context_config) if ours and ours_to_build else nullcontext():
        method(model, config=config, cp_plan={} if ours else cp_plan)
    if context_config is not None:
        mesh = compat.mesh_of(model)
        parallelism = Parallelism(Grid.of(mesh))
        parallelism.needs_own_mesh = ours_to_build and not ours  # one rank alone may choose "cp_triton" later
        vars(model)[ATTRIBUTE] = Setup(
            Ref(model), parallelism, mesh, cp_plan, backend, backend, False, _watch_backend_choices
        )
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
    models = {module: setup for module in outer.modules() if (setup := setup_of(module)) is not None}
    for model, setup in models.items():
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
    for model, setup in models.items():
        setup.backend = setup.stock_backend = backend
        _follow_backend(model)


def _follow_default() -> None:
    if not torch.compiler.is_compiling():
        for model in parallel_models():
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
    setup = vars(model)[ATTRIBUTE]
    ours, is_attached = _is_ours(model, setup.backend, setup.cp_plan), parallelism_of(model) is not None
    if ours and not is_attached:
        cp_plan = read_plan(model, setup.cp_plan)
        setup.off_backend.undo()
        compat.remove_stock_hooks(model)
        attach(model, setup.parallelism, DiffusersAdapter(model, setup.parallelism, cp_plan, not setup.by_parallelize))
    elif is_attached and not ours:
        _use_stock_hooks(model, setup)


def _use_stock_hooks(model: Any, setup: Setup) -> None:
    detach(model)
    backend = setup.backend and compat.backend_named(setup.backend)
    for module in attention_modules(model).values():
        compat.bind_processor(module.processor, backend, compat.parallel_config(model))
    if compat.parallel_config(model) is None:
        grid = setup.parallelism.grid
        compat.configure_without_hooks(model, grid.ring, grid.ulysses, setup.mesh)
    compat.add_stock_hooks(model, setup.cp_plan)
    if setup.by_parallelize and setup.parallelism.grad_reduction == "mean":
        setup.off_backend.add_hooks(model.register_forward_hook(_refuse_backward))


def _refuse_backward(model: Any, args: Any, output: Any) -> None:
    def refuse(_: Tensor) -> None:
        raise RuntimeError(
            f'off "{BACKEND}", diffusers leaves each rank only its share of the gradients. To train, call '
            f'model.set_attention_backend("{BACKEND}"), or cp_kernels.unparallelize(model)'
        )

    for x in tree_leaves(output):
        if isinstance(x, Tensor) and x.requires_grad:
            x.register_hook(refuse)
