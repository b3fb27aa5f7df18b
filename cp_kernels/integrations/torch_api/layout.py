"""The order in which one of torch's load balancers laid the tokens out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cp_kernels.api.sharding import Sharding
from cp_kernels.parallel.mesh import Grid


@dataclass(frozen=True, eq=False)
class BufferLayout:
    """With no shardings it is the head-tail layout, which follows from any length."""

    shardings: tuple[Sharding, ...] = ()  # one for the whole batch, or one for each row
    is_ambiguous: bool = False  # other buffers, in another order, were laid out before it and have not been used

    @staticmethod
    def of(indices: Tensor, grid: Grid) -> "BufferLayout":
        """From a balancer's (1 or batch, tokens) indices, of which each rank gets a chunk."""
        rows = indices.cpu()
        rows = rows[:1] if (rows == rows[:1]).all() else rows
        sizes = [len(chunk) for chunk in rows[0].chunk(grid.world)]
        sizes += [0] * (grid.world - len(sizes))
        return BufferLayout(tuple(Sharding.from_positions(row.split(sizes), grid) for row in rows))

    def is_same_order(self, other: "BufferLayout") -> bool:
        pairs = zip(self.shardings, other.shardings, strict=False)
        is_same = all(torch.equal(ours._encoded, theirs._encoded) for ours, theirs in pairs)
        return is_same and len(self.shardings) == len(other.shardings)

    def shardings_of(self, x: Tensor, grid: Grid) -> tuple[Sharding, ...]:
        """For a rank's (batch, tokens, ...) tensor."""
        batch, tokens = x.shape[:2]
        if self.is_ambiguous:
            raise ValueError(
                "buffers were laid out in two different orders with no attention in between, so it is not known which "
                "these tokens are in; shard each batch just before its forward, or call cp_kernels.attention with "
                "Sharding.from_positions"
            )
        if not self.shardings:
            if tokens % 2:
                raise ValueError(
                    f"this rank has {tokens} tokens, but head-tail load balancing gives each an even number; for "
                    "consecutive shards, set _cp_options.enable_load_balance = False"
                )
            return (Sharding.zigzag(tokens * grid.world, grid),)
        if tokens != self.shardings[0].local_length or len(self.shardings) not in (1, batch):
            raise ValueError(
                f"this rank has {batch} rows of {tokens} tokens, but the last load balancer laid out "
                f"{len(self.shardings)} of {self.shardings[0].local_length}; shard each batch just before its forward"
            )
        return self.shardings
