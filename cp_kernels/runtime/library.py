"""Registering `torch.ops.cp_kernels.*`, so that autograd, the compiler and checkpointing see single nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cp_kernels.parallel.mesh import Grid
from cp_kernels.runtime import compat

# An op cannot take a Grid, so it takes its fields.
GRID_SCHEMA = "int[] place, str ring_group, str ulysses_group"
GridFields = tuple[list[int], str, str]

_LIBRARY = torch.library.Library("cp_kernels", "FRAGMENT")


def grid_fields(grid: Grid) -> GridFields:
    place = [grid.ring, grid.ulysses, grid.ring_rank, grid.ulysses_rank, int(grid.checked)]
    return place, grid.ring_group, grid.ulysses_group


def grid_from(place: list[int], ring_group: str, ulysses_group: str) -> Grid:
    ring, ulysses, ring_rank, ulysses_rank, checked = place
    return Grid(ring, ulysses, ring_rank, ulysses_rank, ring_group, ulysses_group, bool(checked))


def define_op(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    communicates: bool = False,
    capturable: bool = False,
) -> Any:
    """Define an op for all devices. Inductor's CUDA graphs leave it out, unless it is `capturable`."""
    unsafe = () if capturable else (torch.Tag.cudagraph_unsafe,)
    name = _LIBRARY.define(schema, tags=(*unsafe, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.cp_kernels, name).default
    if communicates:
        # Otherwise the compiler drops it on a rank that does not use its result, and the peers wait for ever.
        fake = compat.keep_when_unused(op, fake)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def define_gradient(op: Any, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)


def define_autograd_kernel(op: Any, kernel: Callable[..., Any]) -> None:
    """Instead of `define_gradient`. The kernel calls the op through `compat.without_autograd`."""
    _LIBRARY.impl(op, kernel, "Autograd")


def refuse_tangent(name: str, tensor: Tensor) -> None:
    """torch passes a dual tensor through a custom op without its tangent, which then reads as zero."""
    if compat.may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"{name} has a tangent, and cp_kernels has no forward-mode derivative; use finite differences, "
            "or scaled_dot_product_attention's math backend on unsharded tensors"
        )
