"""`Sharding`: which rank holds which tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cp_kernels.api.mask import read_mask
from cp_kernels.api.validation import share_refusal
from cp_kernels.parallel.mesh import Grid, MeshLike
from cp_kernels.plan.runs import Layout, count, share
from cp_kernels.runtime import layouts, redistribute
from cp_kernels.runtime.library import grid_fields, refuse_tangent
from cp_kernels.runtime.options import as_python


@dataclass(frozen=True, eq=False)
class Sharding:
    """The global positions that each rank of a mesh holds. Build one with `contiguous`, `balanced` or `cat`.

    Building one sends nothing, and works inside compiled code. It holds no process group, so it can be deep-copied.
    """

    length: int  # of the whole sequence
    local_length: int  # of this rank's part
    grid: Grid = field(repr=False)
    _encoded: Tensor = field(repr=False)
    # The compiler cannot read the encoded layout, so the sizes that it needs stand beside it.
    _gathered_length: int = field(repr=False)  # the tokens of this rank's Ulysses group
    _shortest_length: int = field(repr=False)  # no rank has fewer tokens

    @staticmethod
    def contiguous(length: int, mesh: MeshLike) -> "Sharding":
        """Consecutive runs in rank order, of the sizes that `tensor_split` gives."""
        grid = Grid.of(mesh)
        length = _checked_length(length)
        return _evenly_sized(length, grid, layouts.contiguous_layout(length, grid.world))

    @staticmethod
    def balanced(
        length: int,
        mesh: MeshLike,
        *,
        window: tuple[int | None, int | None] | None = None,
        cu_seqlens: Sequence[int] | Tensor | None = None,
    ) -> "Sharding":
        """Equal causal work for the ring's ranks, and the sizes of `contiguous`. Ask `positions` for the order."""
        grid = Grid.of(mesh)
        mask = read_mask(causal=True, window=window, cu_seqlens=cu_seqlens)
        length = _checked_length(length)
        encoded = layouts.balanced_layout(length, grid.ring, grid.ulysses, *mask)
        return _evenly_sized(length, grid, encoded)

    @staticmethod
    def cat(*parts: "Sharding") -> "Sharding":
        """The parts' sequences end to end. Each rank holds its tokens of the first part, then of the next."""
        if not parts or not all(isinstance(part, Sharding) for part in parts):
            raise TypeError(f"Sharding.cat got {[type(part).__name__ for part in parts]}; it needs Shardings")
        if not all(part.grid.is_same_mesh(parts[0].grid) for part in parts):
            raise ValueError("Sharding.cat got shardings on different meshes; build them all on one")
        offsets = [0]
        for part in parts:
            offsets.append(offsets[-1] + part.length)
        return Sharding(
            offsets[-1],
            sum([part.local_length for part in parts]),
            parts[0].grid,
            layouts.concatenated_layout([part._encoded for part in parts], offsets[:-1]),
            sum([part._gathered_length for part in parts]),
            sum([part._shortest_length for part in parts]),
        )

    @staticmethod
    def _from_layout(layout: Layout, mesh: MeshLike) -> "Sharding":
        grid = Grid.of(mesh)
        sizes = [count(runs) for runs in layout]
        gathered = sum(sizes[rank] for rank in grid.ulysses_peers)
        return Sharding(sum(sizes), sizes[grid.rank], grid, layouts.encode(layout), gathered, min(sizes))

    def split(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a whole tensor, as a copy. The gradient is zero at the other ranks' tokens."""
        dim = _checked_dim("split", x, dim, self.length, "the whole sequence")
        return redistribute.take(x, dim, self.local_length, self._encoded, *grid_fields(self.grid))

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole tensor, in order, on every rank. The gradient is summed over the ranks."""
        try:
            dim = _checked_dim("gather", x, dim, self.local_length, "this rank's part")
        except Exception as error:
            share_refusal(self.grid, error)
            raise
        return redistribute.gather(x, dim, self.length, self._encoded, *grid_fields(self.grid))

    def positions(self, device: torch.device | str | None = None) -> Tensor:
        """The global positions of this rank's tokens, as int64."""
        return self.split(torch.arange(self.length, device=device), dim=0)


def _evenly_sized(length: int, grid: Grid, encoded: Tensor) -> Sharding:
    gathered = sum([share(length, grid.world, rank) for rank in grid.ulysses_peers])
    return Sharding(length, share(length, grid.world, grid.rank), grid, encoded, gathered, length // grid.world)


def _checked_length(length: int) -> int:
    length = as_python(length)
    if not isinstance(length, (int, torch.SymInt)) or length < 0:
        raise ValueError(f"length is {length!r}; it must be the whole sequence's number of tokens, an int")
    if length >= 2**31:
        raise ValueError(f"length is {length}; a sequence must have fewer than 2^31 tokens")
    return length


def _checked_dim(action: str, x: Tensor, dim: int, length: int, what: str) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"{action} got a {type(x).__name__}; x must be a tensor")
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != length:
        raise ValueError(f"{action} got x of shape {tuple(x.shape)}; dim {dim} must be {what}, {length} tokens")
    refuse_tangent("x", x)
    return dim % x.ndim
