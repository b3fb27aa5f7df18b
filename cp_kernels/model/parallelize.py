"""`parallelize`, `unparallelize` and `unsharded`, for the objects of any host."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.model import blocks, compat, generic
from cp_kernels.model.adapter import attach, detach
from cp_kernels.model.hosts import HOSTS, Settings
from cp_kernels.model.state import GRAD_REDUCTIONS, THREAD, Parallelism, modules_of, parallelism_of, parallelized_in
from cp_kernels.model.tiled_mlp import find as find_mlps
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import ranks_per_node
from cp_kernels.patches import Ref
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.peers.degrees import default_degrees
from cp_kernels.plan.choice import choose_degrees
from cp_kernels.runtime.options import read_option

Model = TypeVar("Model")

_HOST = torch.device("cpu")  # without a launcher, all ranks then count as one node


def parallelize(
    model: Model,
    *,
    ring: int | None = None,
    ulysses: int | None = None,
    mesh: DeviceMesh | None = None,
    grad_reduction: str = "mean",
    block: str | None = None,
    ops: str | None = None,
    schedule: str | None = None,
    accelerator: Any = None,
    shard_generation: bool = False,
    tokens: Mapping[str, int] | None = None,
    guidance: int = 1,
    tiled_mlp: bool = False,
) -> Model:
    """Split a model's sequence over the ranks, in place. Every rank calls this.

    The ranks then pass the model the same whole inputs, and get the same whole outputs and gradients. An autoencoder's
    `encode` and `decode` are split by rows. Of a diffusers pipeline, each transformer, UNet and ControlNet is split,
    and the autoencoder where the pipeline itself uses it; its calls use the first rank's random state.

    Args:
        model: any `nn.Module` that attends, a diffusers autoencoder or pipeline, or a `Trainer` of transformers or TRL.
        ring, ulysses: the degrees, whose product is the world size. One left out is 1. With neither and no mesh,
            they are chosen from the model's heads and the ranks on each node, and a language model's call takes one
            ring instead if its mask suits that. With a trainer or an accelerator, the ranks that they leave over are
            data-parallel.
        mesh: instead of degrees, a mesh with the dims "ring" and/or "ulysses". Its other dims are left alone.
        grad_reduction: with "mean", each parameter's `.grad` is whole after a backward. With "sum" it is this
            rank's share, for a framework that sums gradients over the ranks.
        block, ops, schedule: as for `attention`.
        accelerator: accelerate's, before its `prepare`. It then counts a group that shares a batch as one process.
        shard_generation: whether a transformers model's `generate` splits its prefill and its cache over the ranks,
            which must then all make the call. Otherwise each rank generates alone.
        tokens: where the sequence is, if that cannot be told. `{"x": 1}` is dim 1 of the argument `x` of the model's
            forward, and `{"blocks.0": 1}` is dim 1 of that submodule's first tensor argument.
        guidance: for a pipeline, 2 gives the conditional and the unconditional pass half of the ranks each. `ring` and
            `ulysses` are then the degrees of one half. A call without guidance uses all ranks for the sequence.
        tiled_mlp: whether the MLPs run on a tile of tokens at a time, and again in backward, so that their
            activations do not grow with the length.

    Returns:
        The model that it was given.

    Raises:
        TypeError: The model is none of those.
        ValueError: The degrees do not fit the world, an option is unknown, or `tokens` names nothing.
        NotImplementedError: The model has no attention to split, or `guidance=2` cannot serve the pipeline.
        RuntimeError: There is no process group.
    """
    if grad_reduction not in GRAD_REDUCTIONS:
        raise ValueError(f'grad_reduction is {grad_reduction!r}; it must be "mean" or "sum"')
    options = {"block": block, "ops": ops, "schedule": schedule}
    for name, value in options.items():
        read_option(name, value)
    generates = isinstance(model, nn.Module) and any(hasattr(module, "generate") for module in model.modules())
    if shard_generation and not (generates and accelerator is None):
        raise ValueError(
            f"shard_generation needs a transformers model that generates, and no accelerator; leave it out for "
            f"this {type(model).__name__}"
        )
    if tiled_mlp and isinstance(model, nn.Module) and not find_mlps(model):
        raise ValueError(f"tiled_mlp finds no MLP or FeedForward in this {type(model).__name__}; leave it out")
    is_a_dim = (
        [isinstance(name, str) and type(dim) is int for name, dim in tokens.items()]
        if isinstance(tokens, Mapping)
        else []
    )
    if tokens is not None and not (is_a_dim and all(is_a_dim)):
        raise ValueError(f'tokens is {tokens!r}; it must map an argument or a submodule to a dim, as in {{"x": 1}}')
    if type(guidance) is not int or guidance not in (1, 2):
        raise ValueError(f"guidance is {guidance!r}; it must be 1 or 2, the number of passes that run side by side")
    if guidance == 2 and (accelerator is not None or not any(host.has_guidance(model) for host in HOSTS)):
        raise ValueError(
            f"guidance=2 needs a diffusers pipeline, and no accelerator; leave it out for this {type(model).__name__}"
        )
    degrees, flags = (ring, ulysses, mesh), (shard_generation, dict(tokens or {}), bool(tiled_mlp))
    apply(model, Settings(*degrees, grad_reduction, options, accelerator, *flags, guidance=guidance))
    return model


def apply(target: Any, settings: Settings) -> None:
    """Hand `target` to its host, or else parallelize each outermost model in it."""
    if any(host.parallelize(target, settings) for host in HOSTS):
        return
    if not isinstance(target, nn.Module):
        raise TypeError(
            f"parallelize got a {type(target).__name__}; it needs an nn.Module, a diffusers pipeline or a Trainer"
        )
    models = list(dict.fromkeys(_models_in(target, settings))) or [target]  # which is then refused
    models = [model for model in models if not _is_autoencoder(model)] or models
    for model in models:
        if model is target or not any(host.parallelize(model, settings) for host in HOSTS):
            parallelize_module(model, settings)
        if settings.mesh is None and (parallelism := parallelism_of(model)) is not None:
            # On one mesh, the models' messages have one order.
            settings = replace(settings, ring=parallelism.grid.ring, ulysses=parallelism.grid.ulysses)
    if models[0] is not target and (parallelism := parallelism_of(models[0])) is not None:
        parallelism.transient.wrapper = Ref(target)


def _models_in(module: nn.Module, settings: Settings) -> list[nn.Module]:
    """Return the hosts' autoencoders and models that attend, and the outermost other modules that hold blocks."""
    if (inner := compat.inner_module(module)) is not None:
        return _models_in(inner, settings)
    if settings.tokens or any(host.owns(module) for host in HOSTS):
        return [module] if settings.tokens or blocks.attends(module) or _is_autoencoder(module) else []
    holds_a_model = any(host.owns(part) for part in module.modules() for host in HOSTS)
    if holds_a_model or type(module).forward is nn.Module.forward:
        return [model for child in module.children() for model in _models_in(child, settings)]
    return [module] if blocks.innermost_blocks(module) else []


def _is_autoencoder(module: nn.Module) -> bool:
    return any(host.is_autoencoder(module) for host in HOSTS)


def parallelize_module(model: nn.Module, settings: Settings, kind: Any = generic.GenericAdapter) -> Parallelism:
    """Run any module on sharded tensors. `kind` is the class of its adapter."""
    generic.check(model, settings.tokens)
    if any(parallelism_of(part) for part in model.modules() if part is not model):
        raise ValueError(f"a part of this {type(model).__name__} is parallelized; call cp_kernels.unparallelize first")
    heads = generic.heads_of(model)
    parallelism, _ = plan(settings, heads, heads)
    unparallelize(model)
    attach(model, parallelism, kind(model, parallelism, settings))
    return parallelism


def apply_to_groups(model: Model, settings: Settings) -> Model:
    """Parallelize a model for a trainer or an accelerator: the ranks that the degrees leave over are data-parallel."""
    settings = replace(settings, accelerator=None)
    if settings.mesh is None and (settings.ring, settings.ulysses) != (None, None):
        world, (ring, ulysses) = dist.get_world_size(), _given_degrees(settings)
        if not ring * ulysses or world % (ring * ulysses):
            raise ValueError(f"{_misfit(settings)} whose product divides it")
        mesh = build_mesh(ring, ulysses, copies=world // (ring * ulysses))
        settings = replace(settings, ring=None, ulysses=None, mesh=mesh)
    apply(model, settings)
    return model


def plan(settings: Settings, heads: int, kv_heads: int) -> tuple[Parallelism, DeviceMesh]:
    """Return a model's state and its mesh. The numbers of heads choose the degrees, where none were given."""
    mesh, world, has_degrees = settings.mesh, _world_size(), (settings.ring, settings.ulysses) != (None, None)
    if mesh is not None and has_degrees:
        raise ValueError("parallelize got both a mesh and degrees; pass either mesh=, or ring= and ulysses=")
    if has_degrees:
        ring, ulysses = _given_degrees(settings)
        if ring * ulysses != world:
            raise ValueError(
                f"{_misfit(settings)} with that product. To leave ranks for data or tensor parallelism, pass a mesh "
                "that has those dims too"
            )
        mesh = build_mesh(ring, ulysses)
    is_free = mesh is None
    if mesh is None:
        mesh = build_mesh(*default_degrees(world, heads, kv_heads, ranks_per_node(_HOST)))
    parallelism = Parallelism(Grid.of(mesh), settings.grad_reduction, settings.options, settings.shard_generation)
    parallelism.heads, parallelism.tiled_mlp = (heads, kv_heads) if is_free else None, settings.tiled_mlp
    return parallelism, mesh


def degrees_of_a_half(settings: Settings, heads: int, kv_heads: int) -> tuple[int, int]:
    """Return (ring, ulysses) for each half of the ranks under `guidance=2`, and build their meshes."""
    half, odd = divmod(_world_size(), 2)
    if odd or settings.mesh is not None:
        raise ValueError(
            f"guidance=2 cuts the world of {_world_size()} ranks in two, so it needs an even number, and no mesh; "
            "pass ring= and ulysses= for one half, or leave guidance out"
        )
    if (settings.ring, settings.ulysses) == (None, None):
        ring, ulysses = choose_degrees(half, heads, kv_heads, min(half, ranks_per_node(_HOST)))
    else:
        ring, ulysses = _given_degrees(settings)
    if ring * ulysses != half:
        raise ValueError(f"{_misfit(settings)} whose product is {half}: with guidance=2 they are those of one half")
    build_mesh(ring, ulysses, copies=2)
    return ring, ulysses


def _world_size() -> int:
    if not dist.is_initialized():
        raise RuntimeError(
            "parallelize needs a process group: start the script with torchrun, and call "
            "torch.distributed.init_process_group first"
        )
    return dist.get_world_size()


def _given_degrees(settings: Settings) -> tuple[int, int]:
    """One that was left out is 1, and one that is not a positive int is 0."""
    ring, ulysses = (
        1 if n is None else n if isinstance(n, int) and n > 0 else 0 for n in (settings.ring, settings.ulysses)
    )
    return ring, ulysses


def _misfit(settings: Settings) -> str:
    return (
        f"ring={settings.ring!r} and ulysses={settings.ulysses!r} do not fit the world of {dist.get_world_size()} "
        "ranks; they must be positive ints"
    )


def unparallelize(model: Model) -> Model:
    """Give the stock model back, in place. It sends nothing, so one rank may do it alone.

    Args:
        model: What `parallelize` or diffusers' `enable_parallelism` was given, or a wrapper around it. One that is not
            parallelized is left as it is.

    Returns:
        The model that it was given.

    Raises:
        TypeError: It is not a module, a pipeline or a trainer.
    """
    modules = list(modules_of(model, "unparallelize").modules())
    for module in modules:
        detach(module)
    for part in modules if isinstance(model, nn.Module) else [model, *modules]:
        for host in HOSTS:
            host.unparallelize(part)
    return model


@contextmanager
def unsharded(model: Any) -> Iterator[None]:
    """Inside, each rank runs the whole sequence alone, so the ranks may have different inputs.

    Args:
        model: A parallelized model or pipeline, or a wrapper around one.

    Returns:
        A context manager.

    Raises:
        TypeError, ValueError: It is not a module or a pipeline, or is not parallelized.
    """
    states = [parallelism.transient for _, parallelism in parallelized_in(model, "unsharded")]
    for state in states:
        state.unsharded += 1
    try:
        yield
    finally:
        for state in states:
            state.unsharded -= 1


@contextmanager
def unsharded_on_this_thread(parallelism: Parallelism) -> Iterator[None]:
    """As `unsharded`, while other threads' calls stay as they are."""
    outer, THREAD.running.unsharded = THREAD.running.unsharded, (*THREAD.running.unsharded, parallelism)
    try:
        yield
    finally:
        THREAD.running.unsharded = outer
