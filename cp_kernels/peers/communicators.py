"""The meshes that this package builds, on process groups of their own.

A mesh from `init_device_mesh` would not do. A dim as large as the world may be the default group, where messages queue
behind FSDP's and DDP's. Its other groups get torch's default timeout, and in torch 2.9 no option changes that.
"""

import os
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.parallel import compat
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.state import add_whole_group

# By default group, so that the meshes go when it is destroyed, and then by degrees.
_meshes: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, int], DeviceMesh]] = WeakKeyDictionary()


def build_mesh(ring: int, ulysses: int, copies: int = 1) -> DeviceMesh:
    """A mesh of all ranks with the dims "ring" and "ulysses". Every rank calls this, in the same order.

    Its groups have the default group's backends and timeout, and NCCL's streams have high priority. Calls with the same
    degrees share one mesh. With several `copies`, consecutive ranks form each, and this rank's is returned.

    Raises:
        RuntimeError: if there is no default group.
        ValueError: if the degrees' product is not the world size.
    """
    world = dist.group.WORLD
    if world is None:
        raise RuntimeError("a mesh needs a process group: call torch.distributed.init_process_group first")
    if min(ring, ulysses) < 1 or copies * ring * ulysses != world.size():
        raise ValueError(f"ring={ring} and ulysses={ulysses} do not fit the world of {world.size()} ranks")
    meshes = _meshes.setdefault(world, {})
    if (ring, ulysses) not in meshes:
        meshes[ring, ulysses] = _new_mesh(world, ring, ulysses)
    return meshes[ring, ulysses]


def _new_mesh(world: dist.ProcessGroup, ring: int, ulysses: int) -> DeviceMesh:
    compat.TIMEOUTS.require()
    backends = dict(entry.split(":") for entry in str(dist.get_backend_config(world)).split(","))
    nccl = backends.get("cuda") == "nccl"
    device_type = "cuda" if nccl else "cpu" if "cpu" in backends else next(iter(backends))
    if nccl:
        _prepare_gpu(world)
    timeout = compat.timeout_of(world, device_type)
    ranks = torch.arange(world.size(), device="cpu").view(-1, ring, ulysses)
    dims = {"ring": ranks.mT.flatten(0, 1), "ulysses": ranks.flatten(0, 1)}
    groups = [_own_group(rows.tolist(), f"cp_kernels_{name}", timeout, nccl) for name, rows in dims.items()]
    own = ranks[world.rank() // (ring * ulysses)]
    mesh = DeviceMesh.from_group(groups, device_type, own, mesh_dim_names=tuple(dims))
    if min(ring, ulysses) > 1:
        add_whole_group(Grid.of(mesh), _own_group(ranks.flatten(1).tolist(), "cp_kernels_whole", timeout, nccl))
    return mesh


def _prepare_gpu(world: dist.ProcessGroup) -> None:
    if not torch.cuda.is_initialized():  # as `init_device_mesh` does, for a script that has chosen no device
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", world.rank())) % torch.cuda.device_count())
    if world.bound_device_id is not None:
        # New communicators are then split off the default one, which NCCL needs to be idle.
        torch.cuda.synchronize(world.bound_device_id)


def _own_group(rows: list[list[int]], description: str, timeout: timedelta | None, nccl: bool) -> dist.ProcessGroup:
    """Make a group of each row, and return this rank's."""
    own = next(row for row in rows if dist.get_rank() in row)
    # A degree of 1 needs a group too. Each rank makes only its own: with a bound device, every call splits a
    # communicator. Larger groups cannot, since their names would depend on how many groups each member has.
    alone = len(own) == 1 and dist.get_backend() != "mpi"
    groups = {
        row[0]: dist.new_group(
            row,
            timeout,
            pg_options=_nccl_options(timeout) if nccl else None,
            use_local_synchronization=alone,
            group_desc=description,
        )
        for row in ([own] if alone else rows)
    }
    return groups[own[0]]


def _nccl_options(timeout: timedelta | None) -> Any:
    """A new object for each group, which keeps it and writes its name and ranks there."""
    # At normal priority, a transfer that is launched after attention finds no free multiprocessor until that ends.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    if timeout is not None:
        compat.set_timeout(options, timeout)  # `new_group` overwrites it with its argument, and warns if they differ
    return options
