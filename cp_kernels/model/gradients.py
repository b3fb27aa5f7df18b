"""Whole parameter gradients.

Every rank computes the same loss, and splits and gathers have their true adjoints. So inside a backward, the mean of
the ranks' gradients is the unsharded one. `Backward` takes that mean of `.grad` itself. A mean of equal values changes
nothing, so it may be taken at any time, and twice: accumulation, a weight penalty and DDP need no bookkeeping.

With `grad_reduction="sum"`, the outputs' gradients are scaled by 1 / world instead, and each rank keeps its share.
"""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cp_kernels.model.reduction import Reduction
from cp_kernels.model.state import Parallelism, parallelized_in
from cp_kernels.peers.agreement import require_agreement

_warned: weakref.WeakSet[Parallelism] = weakref.WeakSet()


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Inside, a backward leaves each rank its share of the gradients. The next backward outside makes them whole.

    Use it around all micro-batches but the last, as DDP's `no_sync`, which it also enters if `model` has one.

    Args:
        model: A parallelized model, or a wrapper around one.

    Returns:
        A context manager.

    Raises:
        TypeError, ValueError: The model is not a module, or is not parallelized.
    """
    states = [parallelism.transient for _, parallelism in parallelized_in(model, "no_sync")]
    for state in states:
        state.deferred += 1
    try:
        with model.no_sync() if isinstance(model, DistributedDataParallel) else ExitStack():
            yield
    finally:
        for state in states:
            state.deferred -= 1


def reduce_gradients(model: nn.Module) -> None:
    """Reduce the ranks' shares of the parameter gradients to the whole gradients. Every rank calls this.

    With `grad_reduction="sum"`, call it once before the optimizer's step. Otherwise `backward` has done this already,
    unless it ran inside `no_sync`, and the call changes nothing.

    Args:
        model: A parallelized model, or a wrapper around one. Its gradients are changed in place.

    Raises:
        TypeError: The model is not a module.
        ValueError: The model is not parallelized, or the ranks hold different parameters, as under FSDP.
    """
    for module, parallelism in parallelized_in(model, "reduce_gradients"):
        if not parallelism.connect() or parallelism.grid.world == 1:
            continue
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        meshes: list[Any] = [getattr(parameter, "device_mesh", None) for parameter in parameters]
        shards = {tuple(mesh.get_coordinate() or ()) for mesh in meshes if mesh is not None}
        require_agreement(
            parallelism.grid,
            {"the number of trainable parameters": len(parameters), "which shard of them they hold": sorted(shards)},
            "reduce_gradients needs the same parameters on each of them. FSDP reduces gradients itself: leave the "
            "call out",
        )
        reduction = Reduction(parallelism, parameters, widens=True)
        reduction.send_rest(range(len(parameters)))
        reduction.buckets.wait()
        parallelism.transient.has_shares = False


def warn_if_averaged(parallelism: Parallelism, wrapper: str) -> None:
    if parallelism.grad_reduction == "sum" and parallelism not in _warned:
        _warned.add(parallelism)
        warnings.warn(
            f"{wrapper} averages gradients, but this model's are meant to be summed over its "
            f"ranks, so they will be 1/{parallelism.grid.world} of the unsharded ones. Use "
            'cp_kernels.parallelize(model, ...) with its default, grad_reduction="mean"',
            stacklevel=2,
        )
