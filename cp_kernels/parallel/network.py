"""A mesh's transports, and the hardware that its ranks agree to plan for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import GroupTransport, Transport
from cp_kernels.plan import hardware
from cp_kernels.plan.hardware import Hardware


class Network(NamedTuple):
    ring: Transport | None  # None for a degree of 1
    ulysses: Transport | None
    hardware: Hardware


_ONE_DEVICE = Network(None, None, hardware.CPU)  # which has nothing to choose
_handed_in: dict[Grid, Network] = {}
# By a group, so that it ends with the group: names are used again after destroy_process_group.
_agreed: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[Grid, torch.device], Hardware]] = WeakKeyDictionary()


def connect(grid: Grid, device: torch.device) -> Network:
    """All of the mesh's ranks make their first call together. That one waits for the device."""
    if grid.world == 1:
        return _ONE_DEVICE
    if _handed_in and grid in _handed_in:
        return _handed_in[grid]
    ulysses, ring = (GroupTransport(name, device) if name else None for name in (grid.ulysses_group, grid.ring_group))
    any_group = ring or ulysses
    assert any_group is not None
    agreed = _agreed.setdefault(any_group.group, {})
    if (grid, device) not in agreed:
        least = torch.tensor(_own_hardware(device, ring, ulysses), dtype=torch.float64, device=device)
        transport.all_reduce(least, grid, dist.ReduceOp.MIN)
        agreed[grid, device] = Hardware(*least.tolist())
    return Network(ring, ulysses, agreed[grid, device])


def has_peers(grid: Grid) -> bool:
    """A network that was handed in has none."""
    return grid.world > 1 and not (_handed_in and grid in _handed_in)


@contextmanager
def using(grid: Grid, network: Network) -> Iterator[None]:
    """Inside, attention on this grid runs on the given network. Keep forward and backward in one such context."""
    _handed_in[grid] = network
    try:
        yield
    finally:
        del _handed_in[grid]


def device_hardware(device: torch.device) -> Hardware:
    """With all its peers in the same node."""
    if device.type != "cuda":
        return hardware.CPU
    gpu = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else (gpu.major, gpu.minor)  # AMD numbers its own differently
    return hardware.gpu(capability, gpu.multi_processor_count, gpu.total_memory)


def _own_hardware(device: torch.device, ring: GroupTransport | None, ulysses: GroupTransport | None) -> Hardware:
    found = device_hardware(device)
    if device.type != "cuda":
        return found
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count())

    def rate(group: GroupTransport | None) -> float:
        if group is None:
            return found.ring_rate
        nodes = {rank // per_node for rank in dist.get_process_group_ranks(group.group)}
        limit = hardware.HOST_RATE if group.wire != device else hardware.NETWORK_RATE
        return found.ring_rate if len(nodes) == 1 and group.wire == device else min(found.ring_rate, limit)

    return found._replace(ring_rate=rate(ring), ulysses_rate=rate(ulysses))
