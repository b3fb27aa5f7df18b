"""Finding this rank's place in a mesh that another rank, or another process, has pickled.

A `Grid` holds one rank's coordinates and the names of its groups. An address says which ranks those groups have.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch.distributed as dist

from cp_kernels.parallel import compat
from cp_kernels.parallel.mesh import Grid


class Group(NamedTuple):
    ranks: list[int]
    ordinal: int  # among the process groups of these ranks, in the order in which they were made


class Address(NamedTuple):
    rank: int
    world: int
    ring: Group
    ulysses: Group


def address_of(grid: Grid) -> Address | None:
    """Return None where the grid's groups do not exist, as in a data loader's worker."""
    if not dist.is_initialized():
        return None
    groups = []
    for name in (grid.ring_group, grid.ulysses_group):
        if not name:
            groups.append(Group([dist.get_rank()], 0))
        elif (group := compat.find_group(name)) is None:
            return None
        else:
            ranks = dist.get_process_group_ranks(group)
            groups.append(Group(ranks, compat.group_names(ranks).index(name)))
    return Address(dist.get_rank(), dist.get_world_size(), *groups)


def own_grid(grid: Grid, address: Address) -> Grid | None:
    """Return this rank's grid in the mesh at `address`, or None if it is not in that mesh. It sends nothing."""
    for (row, across), (column, down) in product(enumerate(address.ring.ranks), enumerate(address.ulysses.ranks)):
        if across + down - address.rank == dist.get_rank():
            ring, ulysses = _name(address.ring, down - address.rank), _name(address.ulysses, across - address.rank)
            if ring is not None and ulysses is not None:
                return replace(grid, ring_rank=row, ulysses_rank=column, ring_group=ring, ulysses_group=ulysses)
    return None


def _name(group: Group, shift: int) -> str | None:
    """The name of the group that lies `shift` ranks from this one."""
    if len(group.ranks) == 1:
        return ""
    names = compat.group_names([rank + shift for rank in group.ranks])
    return names[group.ordinal] if group.ordinal < len(names) else None
