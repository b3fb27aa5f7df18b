"""Checking that the ranks were given the same inputs, without sending those."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from cp_kernels.parallel import transport
from cp_kernels.parallel.agreement import require_agreement
from cp_kernels.parallel.mesh import Grid


@torch.no_grad()
def require_same_inputs(grid: Grid, inputs: Mapping[str, object], remedy: str) -> None:
    """Raise on every rank unless all have the same tensors and numbers, at any depth of lists and dicts.

    Integers must be equal. Floats may differ by rounding, as when each rank ran the same text encoder.
    This costs two small collectives and a host sync, and cannot be compiled.
    """
    if grid.world == 1:
        return
    facts: dict[str, object] = {}
    floats: dict[str, Tensor] = {}
    for argument, value in inputs.items():
        for path, leaf in tree_flatten_with_path(value)[0]:
            name = argument + keystr(path)
            if isinstance(leaf, Tensor):
                facts[f"the shape and dtype of {name}"] = (tuple(leaf.shape), leaf.dtype)
                if leaf.is_floating_point() or leaf.is_complex():
                    floats[name] = torch.view_as_real(leaf) if leaf.is_complex() else leaf
                else:
                    facts[f"the checksum of {name}"] = int((leaf.reshape(-1) * _weights(leaf)).sum())
            elif isinstance(leaf, int | float):
                facts[name] = leaf
    require_agreement(grid, facts, remedy)
    if floats:
        sketches = transport.all_gather(torch.stack([_sketch(tensor).cpu() for tensor in floats.values()]), grid)
        for (name, tensor), sketch in zip(floats.items(), sketches.unbind(1), strict=True):
            tolerance = max(2 * torch.finfo(tensor.dtype).eps, 1e-4) * sketch[0, 0]
            if ranks := ((sketch - sketch[0]).abs() > tolerance).any(1).nonzero().flatten().tolist():
                raise ValueError(f"the ranks disagree on the values of {name} (ranks {ranks} against rank 0). {remedy}")


def _weights(tensor: Tensor) -> Tensor:
    """An odd, scrambled int64 for each element, so that a change of order shows too."""
    mixed = torch.arange(1, tensor.numel() + 1, device=tensor.device) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D) | 1


def _sketch(tensor: Tensor) -> Tensor:
    """The norm, and a few sums with random signs. Each sum moves by about the norm of any change."""
    values = tensor.reshape(-1).float().nan_to_num(0.0).clamp(-1e4, 1e4)  # a mask's -inf must not drown the rest
    weights = _weights(tensor)
    sums = [torch.where((weights >> bit) & 1 == 1, values, -values).sum() for bit in range(59, 63)]
    return torch.stack([values.norm(), *sums])
