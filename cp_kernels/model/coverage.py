"""Which dims of a model's mesh another library's group of ranks spans."""

from collections.abc import Collection
from dataclasses import replace

import torch.distributed as dist

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import group_of


def uncovered(grid: Grid, ranks: Collection[int]) -> Grid:
    """Return the grid without the dims over which an average among the global `ranks` is complete."""
    if _peers(grid.ring_group) <= set(ranks):
        grid = replace(grid, ring=1, ring_rank=0, ring_group="")
    if _peers(grid.ulysses_group) <= set(ranks):
        grid = replace(grid, ulysses=1, ulysses_rank=0, ulysses_group="")
    return grid


def overlaps(grid: Grid, ranks: Collection[int]) -> bool:
    """Whether the global `ranks` include another rank of this one's ring or Ulysses group."""
    return not (_peers(grid.ring_group) | _peers(grid.ulysses_group)).isdisjoint(ranks)


def _peers(name: str) -> set[int]:
    return set(dist.get_process_group_ranks(group_of(name))) - {dist.get_rank()} if name else set()
