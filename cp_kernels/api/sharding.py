"""`Sharding`: which rank holds which tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cp_kernels.api.mask import MaskLike, read_documents, read_integers, read_mask
from cp_kernels.api.validation import share_refusal
from cp_kernels.parallel.mesh import Grid, MeshLike
from cp_kernels.peers.address import Address, address_of, own_grid
from cp_kernels.plan.runs import Layout, count, share
from cp_kernels.runtime import layouts, redistribute
from cp_kernels.runtime.layouts import read_length
from cp_kernels.runtime.library import grid_fields, refuse_tangent


@dataclass(frozen=True, eq=False)
class Sharding:
    """The global positions that each rank of a mesh holds. Build one with a static method.

    Building one sends nothing, and works inside compiled code. It can be copied, and sent to the mesh's other ranks.

    Attributes:
        length: The tokens of the whole sequence.
        local_length: Those of this rank.
    """

    length: int
    local_length: int
    grid: Grid = field(repr=False)
    _encoded: Tensor = field(repr=False)
    # The compiler cannot read the encoded layout, so the sizes that it needs stand beside it.
    _gathered_length: int = field(repr=False)  # the tokens of this rank's Ulysses group
    _shortest_length: int = field(repr=False)  # no rank has fewer tokens
    _parts: layouts.Parts = field(default=(), repr=False)  # the layout again, unless it takes a tensor to describe

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (vars(self), address_of(self.grid))

    @staticmethod
    def contiguous(length: int, mesh: MeshLike) -> "Sharding":
        """Return consecutive runs in rank order, of the sizes that `tensor_split` gives.

        Args:
            length: Of the whole sequence.
            mesh: As for `attention`.

        Returns:
            The sharding. A rank may have no tokens.

        Raises:
            TypeError, ValueError: The length is not an int below 2^31, or `attention` would not take the mesh.
        """
        grid = Grid.of(mesh)
        length = read_length("length", length)
        encoded = layouts.contiguous_layout(length, grid.world)
        return _evenly_sized(length, grid, encoded, (layouts.CONTIGUOUS, length, 0, 0))

    @staticmethod
    def balanced(
        length: int,
        mesh: MeshLike,
        *,
        window: tuple[int | None, int | None] | None = None,
        cu_seqlens: Sequence[int] | Tensor | None = None,
        mask: MaskLike | None = None,
    ) -> "Sharding":
        """Return a layout with equal work for a ring's ranks, and the sizes of `contiguous`.

        Args:
            length: Of the whole sequence.
            mesh: As for `attention`.
            window, cu_seqlens, mask: As for `attention`. Without a `mask`, the work is that of a causal call.

        Returns:
            The sharding. It is exact with any mask, and even with this one.

        Raises:
            ValueError: The mask does not fit the length.
        """
        grid = Grid.of(mesh)
        spec = read_mask(causal=mask is None, window=window, cu_seqlens=cu_seqlens, mask=mask)
        length = read_length("length", length)
        parts = (layouts.BALANCED, length, spec.left, spec.right) if mask is None and cu_seqlens is None else ()
        return _evenly_sized(length, grid, layouts.balanced_layout(length, grid.ring, grid.ulysses, *spec), parts)

    @staticmethod
    def zigzag(length: int, mesh: MeshLike, cu_seqlens: Sequence[int] | Tensor | None = None) -> "Sharding":
        """Return the layout of Megatron, TransformerEngine, ring-flash-attention and torch's head-tail balancers.

        Each document is cut into 2W equal chunks, for W ranks. Rank r holds chunk r, then chunk 2W - 1 - r.

        Args:
            length: Of the whole sequence.
            mesh: As for `attention`.
            cu_seqlens: The documents' global boundaries, padding included. Default: one document.

        Returns:
            The sharding, with as many tokens on each rank.

        Raises:
            ValueError: A document's length is not a multiple of 2W.
        """
        grid, length = Grid.of(mesh), read_length("length", length)
        documents = None if cu_seqlens is None else read_documents(cu_seqlens)
        parts = (layouts.ZIGZAG, length, 0, 0) if documents is None else ()
        return _evenly_sized(length, grid, layouts.zigzag_layout(length, grid.world, documents), parts)

    @staticmethod
    def from_positions(positions: Sequence[Sequence[int] | Tensor] | Tensor, mesh: MeshLike) -> "Sharding":
        """Return any layout, such as a stripe. Every rank passes the positions of all ranks.

        Args:
            positions: For each rank, the global positions of its tokens in the order that it holds them: lists or
                1-D tensors, or one tensor of shape (ranks, tokens).
            mesh: As for `attention`. With a ring and Ulysses, ranks count along "ulysses" first.

        Returns:
            The sharding, whose `positions()` are this rank's entry.

        Raises:
            ValueError: A position is repeated or missing, or there is not one sequence for each rank.
        """
        grid = Grid.of(mesh)
        held = list(positions)
        if len(held) != grid.world:
            raise ValueError(
                f"positions has {len(held)} entries; it needs a sequence for each of the mesh's {grid.world} ranks, "
                f"not only this rank's. Reshape a load balancer's indices to ({grid.world}, -1)"
            )
        parts = [read_integers(f"positions[{rank}]", own) for rank, own in enumerate(held)]
        encoded = layouts.layout_from_positions(parts, not torch.compiler.is_compiling())
        return _with_sizes([part.shape[0] for part in parts], grid, encoded)

    @staticmethod
    def cat(*parts: "Sharding") -> "Sharding":
        """Join the parts' sequences end to end. Each rank holds its tokens of the first part, then of the next.

        Args:
            parts: Shardings on one mesh, such as a text's and an image's.

        Returns:
            The sharding of the joined sequence.

        Raises:
            TypeError: There is no part, or one is not a `Sharding`.
            ValueError: The parts are on different meshes, or have 2^31 tokens or more in all.
        """
        if not parts or not all(isinstance(part, Sharding) for part in parts):
            raise TypeError(f"Sharding.cat got {[type(part).__name__ for part in parts]}; it needs Shardings")
        if not all(part.grid.is_same_mesh(parts[0].grid) for part in parts):
            raise ValueError("Sharding.cat got shardings on different meshes; build them all on one")
        offsets, numbers = [0], [number for part in parts for number in part._parts]
        for part in parts:
            offsets.append(offsets[-1] + part.length)
        return Sharding(
            read_length("the sum of the lengths in Sharding.cat", offsets[-1]),
            sum([part.local_length for part in parts]),
            parts[0].grid,
            layouts.concatenated_layout([part._encoded for part in parts], offsets[:-1]),
            sum([part._gathered_length for part in parts]),
            sum([part._shortest_length for part in parts]),
            tuple(numbers) if all([len(part._parts) > 0 for part in parts]) else (),  # noqa: C419
        )

    @staticmethod
    def _from_layout(layout: Layout, mesh: MeshLike) -> "Sharding":
        return _with_sizes([count(runs) for runs in layout], Grid.of(mesh), layouts.encode(layout))

    def split(self, x: Tensor, dim: int = 1) -> Tensor:
        """Take this rank's tokens of a whole tensor. It sends nothing.

        Args:
            x: Has `length` tokens along `dim`.
            dim: The sequence's dim.

        Returns:
            A copy with `local_length` tokens. The gradient of `x` is zero at the other ranks' tokens.

        Raises:
            TypeError, ValueError: `x` is not a tensor of that length.
        """
        dim = _checked_dim("split", x, dim, self.length, "the whole sequence")
        return redistribute.take(x, dim, self.local_length, self._encoded, *grid_fields(self.grid))

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """Put the ranks' tokens together. Every rank must make the call.

        Args:
            x: Has `local_length` tokens along `dim`.
            dim: The sequence's dim.

        Returns:
            The whole tensor, in order, on every rank. The gradient is summed over the ranks.

        Raises:
            TypeError, ValueError: `x` is not a tensor of that length, or the ranks' arguments differ.
        """
        try:
            dim = _checked_dim("gather", x, dim, self.local_length, "this rank's part")
        except Exception as error:
            share_refusal(self.grid, error)
            raise
        return redistribute.gather(x, dim, self.length, self._encoded, *grid_fields(self.grid))

    def positions(self, device: torch.device | str | None = None) -> Tensor:
        """Return the global positions of this rank's tokens, as rotary tables need them.

        Args:
            device: Of the result. Default: torch's default device.

        Returns:
            (local_length,) in int64, in the order that this rank holds the tokens.
        """
        return self.split(torch.arange(self.length, device=device), dim=0)


def _unpickle(fields: dict[str, Any], address: Address | None) -> Sharding:
    """Return the sharding with these fields. One that another rank of its mesh has sent becomes this rank's."""
    sharding = Sharding(**fields)
    if (
        address is None
        or not dist.is_initialized()
        or (grid := own_grid(sharding.grid, address)) in (None, sharding.grid)
    ):
        return sharding
    assert grid is not None
    sizes = [count(runs) for runs in layouts.layout_of(sharding._encoded, grid.world)]
    return _with_sizes(sizes, grid, sharding._encoded)


def _with_sizes(sizes: list[int], grid: Grid, encoded: Tensor) -> Sharding:
    gathered = sum([sizes[rank] for rank in grid.ulysses_peers])
    length = read_length("the sum of the ranks' tokens", sum(sizes))
    return Sharding(length, sizes[grid.rank], grid, encoded, gathered, min(sizes))


def _evenly_sized(length: int, grid: Grid, encoded: Tensor, parts: layouts.Parts) -> Sharding:
    gathered = sum([share(length, grid.world, rank) for rank in grid.ulysses_peers])
    return Sharding(length, share(length, grid.world, grid.rank), grid, encoded, gathered, length // grid.world, parts)


def _checked_dim(action: str, x: Tensor, dim: int, length: int, what: str) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"{action} got a {type(x).__name__}; x must be a tensor")
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != length:
        raise ValueError(f"{action} got x of shape {tuple(x.shape)}; dim {dim} must be {what}, {length} tokens")
    refuse_tangent("x", x)
    return dim % x.ndim
