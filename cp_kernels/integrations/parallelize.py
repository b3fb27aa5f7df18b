"""`parallelize` and `unsharded`, for the models of any host."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.diffusers import pipelines
from cp_kernels.integrations.state import GRAD_REDUCTIONS, Parallelism, parallelized_in
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.peers.degrees import default_degrees
from cp_kernels.runtime.options import read_option

Model = TypeVar("Model")

# Where each host defines the base class of its models. One that was never imported has no models.
_HOSTS = {
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
}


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
) -> Model:
    """Split a diffusers or transformers model's sequence over the ranks, in place. Every rank calls this.

    The ranks then pass the model the same whole inputs, and get the same whole outputs. Of a diffusers pipeline,
    each transformer and ControlNet is split, and its calls use the first rank's random state.

    Args:
        model: the model, a diffusers pipeline, or a `Trainer` of transformers or TRL.
        ring, ulysses: the degrees, whose product is the world size. One left out is 1. With neither and no mesh,
            they are chosen from the model's heads and the ranks on each node. With a trainer or an accelerator, the
            ranks that they leave over are data-parallel.
        mesh: instead of degrees, a mesh with the dims "ring" and/or "ulysses". Its other dims are left alone.
        grad_reduction: whether the "mean" of the ranks' parameter gradients is the unsharded gradient, as DDP and
            FSDP need, or their "sum".
        block, ops, schedule: as for `attention`.
        accelerator: accelerate's, before its `prepare`. It then counts a group that shares a batch as one process.
        shard_generation: whether a transformers model's `generate` splits its prefill and its cache over the ranks,
            which must then all make the call. Otherwise each rank generates alone.

    Returns:
        The model that it was given.

    Raises:
        TypeError: The model is of neither host.
        ValueError: The degrees do not fit the world, an option is unknown, or the model cannot be split.
        NotImplementedError: A transformers model mixes its tokens in a way that cannot be split exactly.
        RuntimeError: There is no process group.
    """
    is_model = isinstance(model, nn.Module) and accelerator is None
    if shard_generation and not (is_model and hasattr(_find_host(model)[1], "generate")):
        raise ValueError(
            f"shard_generation needs a transformers model that generates, and no accelerator; leave it out for "
            f"this {type(model).__name__}"
        )
    settings = Settings(ring, ulysses, mesh, grad_reduction, {"block": block, "ops": ops, "schedule": schedule})
    if isinstance(model, getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        if accelerator is not None:
            raise ValueError("parallelize got a trainer and an accelerator; a trainer has its own, so leave it out")
        importlib.import_module("cp_kernels.integrations.trainer").parallelize_trainer(model, settings)
        return model
    if accelerator is not None:
        importlib.import_module("cp_kernels.integrations.accelerate").parallelize_loop(model, accelerator, settings)
        return model
    if pipelines.is_pipeline(model):
        for part in pipelines.models_of(model):
            parallelize(part, ring=ring, ulysses=ulysses, mesh=mesh, grad_reduction=grad_reduction, **settings.options)
        pipelines.share_random_state(model)
        return model
    host, host_model = _find_host(model)
    if grad_reduction not in GRAD_REDUCTIONS:
        raise ValueError(f'grad_reduction is {grad_reduction!r}; it must be "mean" or "sum"')
    for name, value in settings.options.items():
        read_option(name, value)
    if not dist.is_initialized():
        raise RuntimeError(
            "parallelize needs a process group: start the script with torchrun, and call "
            "torch.distributed.init_process_group first"
        )
    if mesh is None:
        mesh = build_mesh(*_degrees(host_model, ring, ulysses))
    elif ring is not None or ulysses is not None:
        raise ValueError("parallelize got both a mesh and degrees; pass either mesh=, or ring= and ulysses=")
    parallelism = Parallelism(Grid.of(mesh), grad_reduction, settings.options, shard_generation)
    importlib.import_module(f"cp_kernels.integrations.{host}").parallelize_model(host_model, parallelism, mesh)
    return model


@dataclass(frozen=True)
class Settings:
    """`parallelize`'s arguments, for the hosts that run the training and apply them to each of their models."""

    ring: int | None
    ulysses: int | None
    mesh: DeviceMesh | None
    grad_reduction: str
    options: dict[str, Any]

    def needs_peers(self) -> bool:
        return self.ring not in (None, 1) or self.ulysses not in (None, 1) or int(os.environ.get("WORLD_SIZE", 1)) > 1

    def apply(self, model: Model) -> Model:
        """The ranks that the degrees leave over are data-parallel."""
        given = {"ring": self.ring, "ulysses": self.ulysses, "mesh": self.mesh}
        if self.mesh is None and (self.ring, self.ulysses) != (None, None):
            world, (ring, ulysses) = dist.get_world_size(), (1 if n is None else n for n in (self.ring, self.ulysses))
            are_positive = all(isinstance(degree, int) and degree >= 1 for degree in (ring, ulysses))
            if not are_positive or world % (ring * ulysses):
                raise ValueError(
                    f"ring={ring!r} and ulysses={ulysses!r} do not fit the world of {world} ranks; they must be "
                    "positive ints whose product divides it"
                )
            given = {"mesh": build_mesh(ring, ulysses, copies=world // (ring * ulysses))}
        return parallelize(model, grad_reduction=self.grad_reduction, **{**given, **self.options})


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
    model = pipelines.models_of(model) if pipelines.is_pipeline(model) else model
    states = [(parallelism, parallelism.active) for _, parallelism in parallelized_in(model, "unsharded")]
    try:
        for parallelism, _ in states:
            parallelism.active = False
        yield
    finally:
        for parallelism, active in states:
            parallelism.active = active


def _find_host(model: object) -> tuple[str, nn.Module]:
    """The outermost model of a host, which may sit in a wrapper such as PEFT's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for host, (place, base) in _HOSTS.items():
            if isinstance(module, getattr(sys.modules.get(place), base, ())):
                return host, module
    raise TypeError(
        f"parallelize got a {type(model).__name__}; it needs a diffusers or transformers model, or a diffusers "
        "pipeline. In a model of your own, use cp_kernels.Sharding and cp_kernels.attention"
    )


def _heads(config: Any) -> tuple[int, int]:
    """The fewest query and K/V heads of any layer. Without either, 1: a ring suits any model."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    layers = list(getattr(config, "per_layer_config", None) or [config])
    heads = [getattr(layer, "num_attention_heads", None) or 1 for layer in layers]
    kv_heads = [getattr(layer, "num_key_value_heads", None) or own for layer, own in zip(layers, heads, strict=True)]
    return min(zip(heads, kv_heads, strict=True), key=lambda pair: pair[1])


def _degrees(model: nn.Module, ring: int | None, ulysses: int | None) -> tuple[int, int]:
    world = dist.get_world_size()
    if ring is None and ulysses is None:
        heads, kv_heads = _heads(getattr(model, "config", None))
        return default_degrees(world, heads, kv_heads, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
    ring, ulysses = (1 if degree is None else degree for degree in (ring, ulysses))
    if not all(isinstance(degree, int) and degree >= 1 for degree in (ring, ulysses)) or ring * ulysses != world:
        raise ValueError(
            f"ring={ring!r} and ulysses={ulysses!r} do not fit the world of {world} ranks; they must be positive ints "
            "with that product. To leave ranks for data or tensor parallelism, pass a mesh that has those dims too"
        )
    return ring, ulysses
