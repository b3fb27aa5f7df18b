"""The mesh of one call of a model whose user gave no degrees."""

import torch

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import connect
from cp_kernels.peers.state import as_ring
from cp_kernels.plan.choice import Candidate, prefers_ring
from cp_kernels.runtime.spec import MaskSpec, decode_mask


def grid_for(grid: Grid, heads: tuple[int, int], length: int, mask: MaskSpec, device: torch.device) -> Grid:
    """Return `grid`, or all of its ranks as one ring. They call this together, with the same arguments.

    Args:
        heads: Of the queries, and of K/V.
        length, mask: The call's, for which `Sharding.balanced` will lay the tokens out.
    """
    if grid.ulysses == 1 or device.type == "meta" or (ring := as_ring(grid)) is None:
        return grid
    network, visibility = connect(grid, device), decode_mask(*mask.key())
    if network.profile is not None and visibility.documents is None:  # it has measured the meshes on such calls
        return grid
    usual = Candidate(grid.ring, grid.ulysses, network.hardware)
    other = Candidate(grid.world, 1, connect(ring, device).hardware)
    return ring if prefers_ring(usual, other, length, visibility, *heads, torch.is_grad_enabled()) else grid
