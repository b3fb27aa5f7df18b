"""The degrees of a mesh whose user gave none."""

import torch

from cp_kernels.parallel import network
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import agreement
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.plan.choice import choose_degrees
from cp_kernels.profile import active


def default_degrees(world: int, heads: int, kv_heads: int, ranks_per_node: int) -> tuple[int, int]:
    """(ring, ulysses): the profile's best if it is of these ranks and heads, else the cost model's.

    All ranks call this. Different meshes would hang, so they first compare their profiles on the cost model's mesh.
    """
    modelled = choose_degrees(world, heads, kv_heads, ranks_per_node)
    if world == 1:
        return modelled
    mesh = build_mesh(*modelled)
    grid = Grid.of(mesh)
    agreement.require_agreement(grid, {active.VARIABLE: active.fact()}, active.REMEDY)
    if (profile := active.named()) is None or not profile.meshes:
        return modelled
    device = torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")
    machine, shape = profile.machine, profile.shape
    suits = (
        active.on(device) is not None
        and machine[1:] == (network.backend_of(device), world, ranks_per_node)
        and (shape.heads, shape.kv_heads) == (heads, kv_heads)
    )
    everywhere = all(each for each, _ in agreement.require_agreement(grid, {}, active.REMEDY, (suits, 0)))
    return (profile.meshes[0].ring, profile.meshes[0].ulysses) if everywhere else modelled
