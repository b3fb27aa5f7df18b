"""Point-to-point messages between any two ranks of a mesh."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import GroupTransport

Route = tuple[int, int]  # (source, target), as ranks of the mesh


def deliver(
    grid: Grid, shapes: Mapping[Route, Sequence[int]], sent: Mapping[int, Tensor], like: Tensor
) -> dict[int, Tensor]:
    """Send this rank's tensors, given by target, and return those for it, by source. All ranks call this.

    `shapes` lists every rank's messages, in one order on all ranks. They have the dtype and device of `like`.
    Two ranks of a 2-D mesh may share no group. A message crosses its source's Ulysses group, then its target's ring.
    """
    held = {(grid.rank, target): x.resolve_conj().resolve_neg().contiguous() for target, x in sent.items()}
    relays = {(source, target): source - source % grid.ulysses + target % grid.ulysses for source, target in shapes}
    hops = (
        (grid.ulysses_group, {route: (route[0], relay) for route, relay in relays.items()}, 1, grid.ulysses),
        (grid.ring_group, {route: (relay, route[1]) for route, relay in relays.items()}, grid.ulysses, grid.ring),
    )
    for group, ends, stride, size in hops:
        if not group:
            continue
        sends, receives = [], []
        for route, (start, end) in ends.items():
            if start == grid.rank != end:
                sends.append((end // stride % size, _bytes(held.pop(route))))
            elif end == grid.rank != start:
                held[route] = like.new_empty(shapes[route])
                receives.append((start // stride % size, _bytes(held[route])))
        GroupTransport(group, like.device).exchange(sends, receives).wait()
    return {source: x for (source, _), x in held.items()}


def _bytes(x: Tensor) -> Tensor:
    """Backends lack some dtypes."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
