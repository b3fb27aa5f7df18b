"""A mesh's transports, and the hardware that its ranks agree to plan for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from cp_kernels.ops.graphs import WARM_UP, refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import GroupTransport, Transport
from cp_kernels.plan import hardware
from cp_kernels.plan.hardware import Hardware
from cp_kernels.profile import active
from cp_kernels.profile.records import Backend, Profile, Traffic


class Network(NamedTuple):
    ring: Transport | None  # None for a degree of 1
    ulysses: Transport | None
    hardware: Hardware
    profile: Profile | None = None  # if it was measured on devices and links like those of every rank


_Agreed = tuple[Hardware, Profile | None]

_ONE_DEVICE = Network(None, None, hardware.CPU)  # which has nothing to choose
_overrides: dict[Grid, Network] = {}
# By a group, so that it ends with the group: names are used again after destroy_process_group.
_agreed: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[Grid, torch.device], _Agreed]] = WeakKeyDictionary()


def connect(grid: Grid, device: torch.device) -> Network:
    """All of the mesh's ranks make their first call together. That one waits for the device.

    The mesh keeps what they agree on then, so a backward always plans as its forward did.
    """
    if grid.world == 1:
        return _ONE_DEVICE
    if _overrides and grid in _overrides:
        return _overrides[grid]
    ulysses, ring = (GroupTransport(name, device) if name else None for name in (grid.ulysses_group, grid.ring_group))
    any_group = ring or ulysses
    assert any_group is not None
    agreed = _agreed.setdefault(any_group.group, {})
    if (grid, device) not in agreed:
        refuse_capture("a mesh's first call", WARM_UP)
        agreed[grid, device] = _agree(grid, device, {"ring": ring, "ulysses": ulysses})
    return Network(ring, ulysses, *agreed[grid, device])


def has_peers(grid: Grid) -> bool:
    """A network that `using` substituted has none."""
    return grid.world > 1 and not (_overrides and grid in _overrides)


@contextmanager
def using(grid: Grid, network: Network) -> Iterator[None]:
    """Inside, attention on this grid runs on the given network. Keep forward and backward in one such context."""
    _overrides[grid] = network
    try:
        yield
    finally:
        del _overrides[grid]


def device_hardware(device: torch.device) -> Hardware:
    """With all its peers in the same node."""
    if device.type != "cuda":
        return hardware.CPU
    gpu = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else (gpu.major, gpu.minor)  # AMD numbers its own differently
    return hardware.gpu(capability, gpu.multi_processor_count, gpu.total_memory)


def ranks_per_node(device: torch.device) -> int:
    without_a_launcher = torch.cuda.device_count() if device.type == "cuda" else dist.get_world_size()
    return int(os.environ.get("LOCAL_WORLD_SIZE") or without_a_launcher)


def spans_nodes(group: GroupTransport, device: torch.device) -> bool:
    per_node = ranks_per_node(device)
    return len({rank // per_node for rank in dist.get_process_group_ranks(group.group)}) > 1


def backend_of(wire: torch.device) -> Backend:
    return "nccl" if wire.type == "cuda" else "gloo"


def _agree(grid: Grid, device: torch.device, groups: dict[Traffic, GroupTransport | None]) -> _Agreed:
    """The profiles are compared here too, since ranks with different ones would hang when their checks are off."""
    own, profile = _own_hardware(device, {traffic: group for traffic, group in groups.items() if group})
    digest = int(named.digest, 16) if (named := active.named()) else -1
    least = torch.tensor([*own, profile is not None, digest, -digest], dtype=torch.float64, device=device)
    transport.all_reduce(least, grid, dist.ReduceOp.MIN)
    *figures, suits_all, lowest, negated_highest = least.tolist()
    if lowest != -negated_highest:
        raise ValueError(f"the ranks disagree on {active.VARIABLE} (this one has {active.fact()}). {active.REMEDY}")
    return Hardware(*figures), profile if suits_all else None


def _own_hardware(device: torch.device, groups: dict[Traffic, GroupTransport]) -> _Agreed:
    """A profile's figures where it has them, and the profile itself if it has them all."""
    found, profile = device_hardware(device), active.on(device)
    figures: dict[str, float] = {}
    latencies = []
    for traffic, group in groups.items():
        between_nodes, rate = spans_nodes(group, device), found.ring_rate
        if profile and (link := profile.link(traffic, between_nodes, backend_of(group.wire))):
            rate = link.rate
            latencies.append(link.latency)
        elif device.type == "cuda" and (between_nodes or group.wire != device):
            rate = min(rate, hardware.HOST_RATE if group.wire != device else hardware.NETWORK_RATE)
        figures[f"{traffic}_rate"] = rate
    if profile:
        figures["fp32_flop_rate" if profile.shape.dtype == "float32" else "flop_rate"] = profile.rates.flop_rate
        figures |= {"memory_rate": profile.rates.memory_rate, "latency": max(latencies, default=found.latency)}
    return found._replace(**figures), profile if len(latencies) == len(groups) else None
