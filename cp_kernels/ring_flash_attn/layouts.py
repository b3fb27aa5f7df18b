"""Which tokens each rank holds, in each family of functions. A layout takes the documents' global boundaries."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cp_kernels.api.mask import read_documents
from cp_kernels.api.sharding import Sharding
from cp_kernels.compat import uncompiled, version
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.runs import coalesce

Boundaries = tuple[int, ...]
MakeSharding = Callable[[Boundaries, Grid], Sharding]

_read = WeakIdKeyDictionary()  # a tensor's version, and its values


def grid_of(group: dist.ProcessGroup | None) -> Grid:
    if group is None and not dist.is_initialized():
        raise RuntimeError("there is no default process group; call init_process_group, or use cp_kernels.attention")
    return Grid.of(dist.group.WORLD if group is None else group)


def on_host(cu_seqlens: Tensor) -> Boundaries:
    """Every layer passes the same tensor, so only the first waits for the GPU."""
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.is_inference():  # which counts no writes
        return tuple(read_documents(cu_seqlens).tolist())
    known = _read.get(cu_seqlens)
    if known is None or known[0] != version(cu_seqlens):
        known = _read[cu_seqlens] = version(cu_seqlens), tuple(read_documents(cu_seqlens).tolist())
    return known[1]


def in_order(documents: Boundaries, grid: Grid) -> Sharding:
    """Rank r holds the r-th of `world` equal chunks of each document."""
    if len(documents) == 2:
        return Sharding.contiguous(documents[-1], grid)
    return _chunks_in_order(documents, grid, grid.checked)


def zigzag(documents: Boundaries, grid: Grid) -> Sharding:
    """Rank r holds the r-th and the r-th last of `2 * world` equal chunks of each document."""
    if len(documents) == 2:
        return Sharding.zigzag(documents[-1], grid)
    return _chunks_in_zigzag(documents, grid, grid.checked)


def striped(documents: Boundaries, grid: Grid) -> Sharding:
    """Rank r holds the tokens r, r + world, and so on."""
    return uncompiled(_stripes)(documents[-1], grid, grid.checked)


# These are slow to build. Grids that differ only in `checked` are equal, so it is part of the key.
@lru_cache(maxsize=8)
def _chunks_in_order(documents: Boundaries, grid: Grid, checked: bool) -> Sharding:
    chunks = [(start, (stop - start) // grid.world) for start, stop in pairwise(documents)]
    held = (((start + r * size, start + (r + 1) * size) for start, size in chunks) for r in range(grid.world))
    return Sharding._from_layout(tuple(map(coalesce, held)), grid)


@lru_cache(maxsize=8)
def _chunks_in_zigzag(documents: Boundaries, grid: Grid, checked: bool) -> Sharding:
    return Sharding.zigzag(documents[-1], grid, documents)


@lru_cache(maxsize=8)
def _stripes(length: int, grid: Grid, checked: bool) -> Sharding:
    return Sharding.from_positions(torch.arange(length, device="cpu").view(-1, grid.world).T, grid)
