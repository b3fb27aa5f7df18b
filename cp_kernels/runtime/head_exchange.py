"""Between a rank's tokens of all heads and all tokens of its own heads, for layers that run along the sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps, select_ops
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import GroupTransport
from cp_kernels.peers import agreement
from cp_kernels.plan.head_exchange import Hop, SplitField, plan_hops, slot_of
from cp_kernels.plan.heads import Heads, assign_heads
from cp_kernels.plan.runs import Layout, count
from cp_kernels.runtime.options import read_option


class HeadExchange:
    """For tensors of (batch, tokens, heads, dim). A rank may get no heads.

    A tensor has either all `heads`, or `groups` heads that those share as query heads share K/V. Several tensors
    travel together, in one packed all-to-all for each dim of the mesh. Each direction is the other's adjoint.
    """

    def __init__(self, layout: Layout, grid: Grid, heads: int, groups: int, ops: str | None) -> None:
        self._layout, self._grid, self._heads, self._ops = layout, grid, heads, read_option("ops", ops)
        (self._assigned,) = assign_heads(heads, groups, grid.world, 1)
        self.own: Heads = self._assigned[slot_of(grid.rank, grid.ring, grid.ulysses)]

    def to_heads(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """All tokens, in order, of this rank's heads."""
        sent, counts = [], []
        for x in tensors:
            runs = [own.query if x.shape[2] == self._heads else own.kv for own in self._assigned]
            if count(runs) > x.shape[2]:  # each rank gets a copy of its own, so that autograd sums their gradients
                x = torch.cat([x[:, :, start:stop] for start, stop in runs], dim=2)
            sent.append(x)
            counts.append(tuple(count([run]) for run in runs))
        return self._move(sent, counts, to_heads=True)

    def to_tokens(self, x: Tensor) -> Tensor:
        """This rank's tokens of all heads."""
        return self._move([x], [tuple(count([own.query]) for own in self._assigned)], to_heads=False)[0]

    def _move(self, tensors: list[Tensor], counts: list[tuple[int, ...]], to_heads: bool) -> tuple[Tensor, ...]:
        if self._grid.world == 1:
            return tuple(tensors)
        fields = [SplitField(x.shape[0], x.shape[3] * x.itemsize, own) for x, own in zip(tensors, counts, strict=True)]
        hops = plan_hops(tuple(fields), self._layout, self._grid.ulysses, self._grid.rank)
        return _Move.apply(hops, self._grid, select_ops(self._ops, tensors[0].device), to_heads, *tensors)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hops: list[Hop], grid: Grid, ops: FusedOps, to_heads: bool, *tensors: Tensor) -> Any:
        ctx.adjoint = hops, grid, ops, not to_heads
        with agreement.collective(grid, "a convolution or a recurrence"):
            for hop in hops if to_heads else reversed(hops):
                tensors = _all_to_all(tensors, hop, grid, ops, to_heads)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *_Move.apply(*ctx.adjoint, *gradients)


def _all_to_all(tensors: Sequence[Tensor], hop: Hop, grid: Grid, ops: FusedOps, to_heads: bool) -> tuple[Tensor, ...]:
    source, target = hop.exchange if to_heads else reversed(hop.exchange)
    transport = GroupTransport(grid.ring_group if hop.over_ring else grid.ulysses_group, tensors[0].device)
    sent, received = (tensors[0].new_empty(side.packing.size, dtype=torch.uint8) for side in (source, target))
    ops.pack(tensors, source.packing, sent)
    transport.all_to_all(sent, source.sizes, received, target.sizes).wait()
    del sent
    shapes = hop.by_heads if to_heads else hop.by_tokens
    results = tuple(x.new_empty((x.shape[0], *shape, x.shape[3])) for x, shape in zip(tensors, shapes, strict=True))
    ops.unpack(received, target.packing, results)
    return results
