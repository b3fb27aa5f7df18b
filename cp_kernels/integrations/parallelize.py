"""`parallelize` and `unsharded`, for the models of any host."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.state import GRAD_REDUCTIONS, Parallelism, parallelized_in
from cp_kernels.parallel.communicators import build_mesh
from cp_kernels.parallel.degrees import default_degrees
from cp_kernels.parallel.mesh import Grid
from cp_kernels.runtime.options import read_option

Model = TypeVar("Model", bound=nn.Module)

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
) -> Model:
    """Split a diffusers or transformers model's sequence over the ranks, in place. Every rank calls this.

    The ranks then pass the model the same whole inputs, and get the same whole outputs.

    Args:
        ring, ulysses: the degrees, whose product is the world size. One left out is 1. With neither and no mesh,
            they are chosen from the model's heads and the ranks on each node.
        mesh: instead of degrees, a mesh with the dims "ring" and/or "ulysses". Its other dims are left alone.
        grad_reduction: whether the "mean" of the ranks' parameter gradients is the unsharded gradient, as DDP and
            FSDP need, or their "sum".
        block, ops, schedule: as for `attention`.

    Returns:
        The model that it was given.

    Raises:
        TypeError: The model is of neither host.
        ValueError: The degrees do not fit the world, an option is unknown, or the model cannot be split.
        RuntimeError: There is no process group.
    """
    host, host_model = _find_host(model)
    if grad_reduction not in GRAD_REDUCTIONS:
        raise ValueError(f'grad_reduction is {grad_reduction!r}; it must be "mean" or "sum"')
    options = {"block": block, "ops": ops, "schedule": schedule}
    for name, value in options.items():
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
    parallelism = Parallelism(Grid.of(mesh), grad_reduction, options)
    importlib.import_module(f"cp_kernels.integrations.{host}").parallelize_model(host_model, parallelism, mesh)
    return model


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Inside, each rank runs the whole sequence alone, so the ranks may have different inputs."""
    states = [(parallelism, parallelism.active) for _, parallelism in parallelized_in(model, "unsharded")]
    try:
        for parallelism, _ in states:
            parallelism.active = False
        yield
    finally:
        for parallelism, active in states:
            parallelism.active = active


def _find_host(model: nn.Module) -> tuple[str, nn.Module]:
    """The outermost model of a host, which may sit in a wrapper such as PEFT's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for host, (place, base) in _HOSTS.items():
            if isinstance(module, getattr(sys.modules.get(place), base, ())):
                return host, module
    raise TypeError(
        f"parallelize got a {type(model).__name__}; it needs a diffusers or transformers model, such as a pipeline's "
        "transformer. In a model of your own, use cp_kernels.Sharding and cp_kernels.attention"
    )


def _degrees(model: nn.Module, ring: int | None, ulysses: int | None) -> tuple[int, int]:
    world = dist.get_world_size()
    if ring is None and ulysses is None:
        heads = getattr(model.config, "num_attention_heads", None) or 1  # a ring suits any model
        kv_heads = getattr(model.config, "num_key_value_heads", None) or heads
        return default_degrees(world, heads, kv_heads, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
    ring, ulysses = (1 if degree is None else degree for degree in (ring, ulysses))
    if not all(isinstance(degree, int) and degree >= 1 for degree in (ring, ulysses)) or ring * ulysses != world:
        raise ValueError(
            f"ring={ring!r} and ulysses={ulysses!r} do not fit the world of {world} ranks; they must be positive ints "
            "with that product. To leave ranks for data or tensor parallelism, pass a mesh that has those dims too"
        )
    return ring, ulysses
