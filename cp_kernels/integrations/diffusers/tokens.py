"""The tokens that a rank holds inside a model: its share of each split sequence, end to end."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from cp_kernels.api.sharding import Sharding
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.runs import share
from cp_kernels.runtime.compat import needs_dispatcher


def rows_held(length: int, world: int, rank: int) -> int:
    """Models fail on empty tensors, so a rank whose share is empty holds one dummy row instead."""
    return 1 if 0 < length < world else share(length, world, rank)


def split(x: Tensor, dim: int, grid: Grid) -> Tensor:
    length = x.shape[dim]
    if 0 < length < grid.world:
        return x.narrow(dim, min(grid.rank, length - 1), 1)
    return Sharding.contiguous(length, grid).split(x, dim)


@dataclass(frozen=True)
class LocalTokens:
    """Dummy rows are dropped before attention and before a gather, so they reach no result and no gradient."""

    lengths: tuple[int, ...]  # of the whole sequences
    grid: Grid

    def rows(self, rank: int) -> int:
        return sum([rows_held(length, self.grid.world, rank) for length in self.lengths])

    def sharding(self) -> Sharding:
        """Every layer asks for it, and building one takes longer than the rest of a call."""
        return (_sharding if needs_dispatcher() else _cached_sharding)(self.lengths, self.grid)

    def drop_dummy_rows(self, x: Tensor, dim: int = 1) -> Tensor:
        for row in reversed(self._dummy_rows()):
            x = torch.cat([x.narrow(dim, 0, row), x.narrow(dim, row + 1, x.shape[dim] - row - 1)], dim)
        return x

    def restore_dummy_rows(self, x: Tensor) -> Tensor:
        for row in self._dummy_rows():
            x = torch.cat([x[:, :row], x.new_zeros(x.shape[0], 1, *x.shape[2:]), x[:, row:]], 1)
        return x

    def _dummy_rows(self) -> list[int]:
        found, row = [], 0
        for length in self.lengths:
            if 0 < length <= self.grid.rank:
                found.append(row)
            row = row + rows_held(length, self.grid.world, self.grid.rank)
        return found


def _sharding(lengths: tuple[int, ...], grid: Grid) -> Sharding:
    parts = [Sharding.contiguous(length, grid) for length in lengths]
    return parts[0] if len(parts) == 1 else Sharding.cat(*parts)


# Grids that differ only in `checked` are equal, and all that come here are a layer's.
_cached_sharding = lru_cache(maxsize=64)(_sharding)
