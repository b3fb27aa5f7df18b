"""Giving every rank the first rank's weights, as DDP does."""

import warnings

import torch
from torch import Tensor, nn

from cp_kernels.integrations import compat
from cp_kernels.integrations.broadcast import copy_from_first
from cp_kernels.integrations.checksums import checksum, to_host
from cp_kernels.integrations.diffusers.compat import is_offloaded_to_disk
from cp_kernels.integrations.inputs import ALONE, digest, require_each
from cp_kernels.integrations.state import Parallelism
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import agreement
from cp_kernels.peers.agreement import require_agreement

_SAME_MODEL = f"Every rank must build the same model. {ALONE}"


def synchronize_weights(model: nn.Module, parallelism: Parallelism) -> None:
    """Call this before each sharded call. It acts on the first, and after modules have changed, as with a new LoRA."""
    structure = structure_of(model)
    if structure == parallelism.compared or not agreement.is_enabled():
        return
    differing = differing_weights(model, parallelism.grid)
    for tensor in differing.values():
        copy_from_first(tensor, parallelism.grid)
    parallelism.compared = structure
    if differing:
        warnings.warn(
            f"the ranks' weights differ ({describe_weights(list(differing))}), so every rank now has the first "
            "rank's. To avoid this, call torch.manual_seed with one seed before building the model and its adapters",
            stacklevel=2,
        )


def structure_of(model: nn.Module) -> int:
    return hash(tuple(name for name, _ in model.named_modules()))


def describe_weights(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@torch.no_grad()
def differing_weights(model: nn.Module, grid: Grid) -> dict[str, Tensor]:
    """This rank's part of each weight that all ranks should hold alike, and do not. Every rank calls this."""
    if grid.world == 1:
        return {}
    weights = _weights(model)
    shapes = {f"the shape and dtype of {name}": (tuple(x.shape), x.dtype) for name, (x, _) in weights.items()}
    digests = require_agreement(grid, {"call": "a model's first forward"}, _SAME_MODEL, (digest(list(weights)), 0))
    if any(each != digests[0] for each in digests):
        require_each(grid, shapes, _SAME_MODEL)
    if not weights:
        return {}

    parts = {name: _part(x) for name, (x, readable) in weights.items() if readable}
    sums = dict(zip(parts, to_host([checksum(part) for part, _ in parts.values()]), strict=True))
    rows = [
        (digest(parts[name][1]), digest(shape), int(sums[name])) if name in parts else (-1, 0, 0)
        for name, shape in zip(weights, shapes.values(), strict=True)
    ]
    by_rank = transport.all_gather(torch.tensor(rows, device="cpu"), grid)
    same_place, same_shape, same_values = (by_rank == by_rank[0]).all(0).unbind(1)
    comparable = same_place & (by_rank[0, :, 0] >= 0)
    for fact, is_wrong in zip(shapes.items(), (comparable & ~same_shape).tolist(), strict=True):
        if is_wrong:
            require_agreement(grid, dict([fact]), _SAME_MODEL)
    differs = (comparable & ~same_values).tolist()
    return {name: parts[name][0] for name, is_different in zip(weights, differs, strict=True) if is_different}


def _weights(model: nn.Module) -> dict[str, tuple[Tensor, bool]]:
    """Each weight, and whether it can be read. One that FSDP manages may be a passing copy of its shards."""
    ignored, on_disk = compat.ignored_by_ddp(model), is_offloaded_to_disk(model)
    found = {}
    for prefix, module in model.named_modules():
        for name, x in compat.own_weights(module).items():
            path = f"{prefix}.{name}" if prefix else name
            sharded = isinstance(x, nn.Parameter) and compat.is_fsdp_managed(module)
            found[path] = x, _is_plain(x) and not (sharded or on_disk or path in ignored)
    return found


def _is_plain(x: Tensor) -> bool:
    local = _part(x)[0] if hasattr(x, "device_mesh") else x
    return type(local) in (Tensor, nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_quantized)


def _part(x: Tensor) -> tuple[Tensor, list[int]]:
    """What this rank holds, and which shard that is."""
    if not hasattr(x, "device_mesh"):
        return x.data, []
    dims = zip(x.device_mesh.get_coordinate() or (), x.placements, strict=False)  # type: ignore[attr-defined]
    return x.to_local().data, [at for at, placement in dims if not placement.is_replicate()]  # type: ignore[attr-defined]
