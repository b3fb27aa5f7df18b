"""The gradient convention.

Every rank computes the same loss, and splits and gathers have their true adjoints. So the ranks' gradients add up to
`world` times the unsharded one, and their mean is right. Under "sum" one factor of 1 / world at the outputs makes
their sum right instead.
"""

import warnings
from collections.abc import Iterator
from weakref import WeakSet

import torch
from torch import Tensor, nn

from cp_kernels.integrations import compat
from cp_kernels.integrations.state import Parallelism, parallelized_in
from cp_kernels.parallel import transport
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.runtime.adjoints import scale_gradient, sum_gradient

_BUCKET_ELEMENTS = 1 << 24  # 64 MiB in fp32: few collectives, and little memory beside the gradients

_warned: WeakSet[nn.Module] = WeakSet()


def model_input(x: Tensor, parallelism: Parallelism) -> Tensor:
    """A whole input, whose gradient will be the unsharded one on every rank."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return sum_gradient(x, parallelism.grid, _reduction_factor(parallelism))


def model_output(x: Tensor, parallelism: Parallelism) -> Tensor:
    """A whole output, the same on every rank."""
    if parallelism.grad_reduction == "mean" or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return scale_gradient(x, 1 / parallelism.grid.world)


def warn_if_averaged(model: nn.Module, parallelism: Parallelism) -> None:
    """Call this in the model's forward, where DDP can be seen."""
    if parallelism.grad_reduction == "mean" or parallelism.grid.world == 1 or torch.compiler.is_compiling():
        return
    if not torch.is_grad_enabled() or model in _warned:
        return
    under_ddp = compat.in_ddp_forward()
    if under_ddp or under_fsdp(model):
        _warned.add(model)
        warnings.warn(
            f"{'DDP' if under_ddp else 'FSDP'} averages gradients, but this model's are meant to be summed over its "
            f"ranks, so they will be 1/{parallelism.grid.world} of the unsharded ones. Use "
            'cp_kernels.parallelize(model, ...) with its default, grad_reduction="mean"',
            stacklevel=2,
        )


@torch.no_grad()
def reduce_gradients(model: nn.Module) -> None:
    """Give every rank the unsharded parameter gradients. Call it once, before the optimizer's step.

    This is for training without DDP or FSDP. It follows the model's `grad_reduction`. Every rank calls it.

    Args:
        model: A parallelized model, or a wrapper around one. Its gradients are changed in place.

    Raises:
        TypeError: The model is not a module.
        ValueError: The model is not parallelized, or the ranks hold different parameters, as under FSDP.
    """
    for module, parallelism in parallelized_in(model, "reduce_gradients"):
        reduce_in_place(_local_gradients(module, parallelism), parallelism)


def reduce_in_place(gradients: list[Tensor], parallelism: Parallelism) -> None:
    for bucket in _buckets(gradients):
        total = torch.cat([gradient.reshape(-1) for gradient in bucket]).to(transport.summing_dtype(bucket[0].dtype))
        transport.all_reduce(total, parallelism.grid)
        total *= _reduction_factor(parallelism)
        for gradient, part in zip(bucket, total.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(part.view_as(gradient))


def under_fsdp(model: nn.Module) -> bool:
    return any(compat.is_fsdp_managed(module) for module in model.modules())


def _reduction_factor(parallelism: Parallelism) -> float:
    return 1 / parallelism.grid.world if parallelism.grad_reduction == "mean" else 1.0


def _local_gradients(model: nn.Module, parallelism: Parallelism) -> list[Tensor]:
    """The same list on every rank: an expert that only some ranks' tokens reached gets zeros on the others."""
    from torch.distributed.tensor import DTensor  # slow to import

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    shards = {tuple(p.device_mesh.get_coordinate() or ()) for p in parameters if isinstance(p, DTensor)}
    require_agreement(
        parallelism.grid,
        {"the number of trainable parameters": len(parameters), "which shard of them they hold": sorted(shards)},
        "reduce_gradients needs the same parameters on each of them. FSDP reduces gradients itself: leave the call out",
    )
    holders = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32, device="cpu")
    transport.all_reduce(holders, parallelism.grid)
    gradients = []
    for parameter, count in zip(parameters, holders.tolist(), strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad)
    return gradients


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and (
            size >= _BUCKET_ELEMENTS or (gradient.dtype, gradient.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.numel()
    if bucket:
        yield bucket
