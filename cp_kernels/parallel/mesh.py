"""A rank's place in the ring x Ulysses mesh."""

from dataclasses import dataclass, field

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.compat import assume_constant_result

_DIMS = ("ring", "ulysses")
_HOSTS_DIM = "cp"  # accelerate's and torchtitan's name


@dataclass(frozen=True)
class Grid:
    """Plain data that names its process groups, so it can be deep-copied and traced. A degree of 1 has no group."""

    ring: int = 1
    ulysses: int = 1
    ring_rank: int = 0
    ulysses_rank: int = 0
    ring_group: str = ""
    ulysses_group: str = ""
    # False: the caller has compared the ranks already, so calls skip their own check. It is the same mesh either way,
    # so a cache whose values hold a grid needs this in its key.
    checked: bool = field(default=True, compare=False)

    @property
    def world(self) -> int:
        return self.ring * self.ulysses

    @property
    def rank(self) -> int:
        return self.ring_rank * self.ulysses + self.ulysses_rank

    @property
    def ulysses_peers(self) -> range:
        """The ranks whose tokens Ulysses gathers with this one's."""
        return range(self.ring_rank * self.ulysses, (self.ring_rank + 1) * self.ulysses)

    def is_same_mesh(self, other: "Grid") -> bool:
        """As `==`, in a form that the compiler can trace."""
        return self is other or self._mesh() == other._mesh()

    def _mesh(self) -> tuple[int, int, int, int, str, str]:
        return self.ring, self.ulysses, self.ring_rank, self.ulysses_rank, self.ring_group, self.ulysses_group

    @staticmethod
    def of(mesh: "MeshLike") -> "Grid":
        if mesh is None:
            return Grid()
        if isinstance(mesh, Grid):
            return mesh
        if isinstance(mesh, dist.ProcessGroup):
            size = dist.get_world_size(mesh)
            return Grid() if size == 1 else Grid(ring=size, ring_rank=dist.get_rank(mesh), ring_group=mesh.group_name)
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(
                f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh, a ProcessGroup that this rank is in, "
                "or None for one device"
            )
        return Grid(*_read_mesh(mesh))


MeshLike = DeviceMesh | dist.ProcessGroup | Grid | None


@assume_constant_result
def _read_mesh(mesh: DeviceMesh) -> tuple[int, int, int, int, str, str]:
    if not dist.is_initialized():
        raise RuntimeError("a mesh needs a process group: call torch.distributed.init_process_group first")
    if mesh.get_coordinate() is None:
        raise ValueError(f"mesh does not contain this rank ({dist.get_rank()}); pass it only on its own ranks")
    names = mesh.mesh_dim_names or ()
    ring, ulysses = (names.index(name) if name in names else None for name in _DIMS)
    if ring is None and ulysses is None:
        if mesh.ndim != 1 and _HOSTS_DIM not in names:
            raise ValueError(
                f'mesh has the dims {names or mesh.ndim}; it needs "ring", "ulysses" or "cp", or only one dim'
            )
        ring = names.index(_HOSTS_DIM) if _HOSTS_DIM in names else 0
    # A process group sorts its ranks. The rows' and the columns' groups form a grid only if that changes nothing.
    if ring is not None and ulysses is not None and any(mesh.mesh.diff(dim=dim).lt(0).any() for dim in (ring, ulysses)):
        raise ValueError(f'mesh is {mesh.mesh.tolist()}; its ranks must ascend along "ring" and along "ulysses"')
    ring_size, ring_rank, ring_group = _read_dim(mesh, ring)
    ulysses_size, ulysses_rank, ulysses_group = _read_dim(mesh, ulysses)
    return ring_size, ulysses_size, ring_rank, ulysses_rank, ring_group, ulysses_group


def _read_dim(mesh: DeviceMesh, dim: int | None) -> tuple[int, int, str]:
    if dim is None or mesh.size(dim) == 1:
        return 1, 0, ""
    return mesh.size(dim), mesh.get_local_rank(dim), mesh.get_group(dim).group_name
