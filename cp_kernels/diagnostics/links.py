"""The links between the ranks: their rates, and how much of a transfer attention hides. All ranks make these calls."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cp_kernels.diagnostics import problem, progress, timing
from cp_kernels.parallel import network
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import GroupTransport, Transfer
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.profile.records import Link, Shape, Traffic

_MESSAGE_BYTES = {"cuda": 64 << 20, "cpu": 4 << 20}  # by the wire's device: enough that latency does not count
_SMALL_BYTES = 64  # for each peer
_ALL_PAIRS_UP_TO = 16  # ranks
_SAMPLES, _REPEATS = 3, 2
_SECONDS = 0.5  # of one race
_HIDDEN_MESSAGES = 4  # on NVLink, one alone takes no longer than its launch


class PairRate(NamedTuple):
    ranks: tuple[int, int]
    rate: float  # bytes a second each way, while both send


class Overlap(NamedTuple):
    """Seconds."""

    transfer: float
    compute: float
    both: float

    @property
    def hidden(self) -> float:
        """The part of the transfer's time that did not add to the compute's, which is at least as long."""
        return min(max((self.transfer + self.compute - self.both) / self.transfer, 0.0), 1.0)


def splits(world: int) -> list[tuple[int, int]]:
    """Every (ring, ulysses)."""
    return [(world // ulysses, ulysses) for ulysses in range(1, world + 1) if world % ulysses == 0]


def pairings(world: int) -> list[int]:
    """In each round a rank's partner is its own number xor this. A large world takes only the edges of a hypercube."""
    bits = (world - 1).bit_length()
    return list(range(1, 1 << bits)) if world <= _ALL_PAIRS_UP_TO else [1 << bit for bit in range(bits)]


def pair_rates(device: torch.device) -> Iterator[PairRate]:
    """Disjoint pairs exchange at the same time, so a slow link slows only its own figure.

    Raises:
        RuntimeError: A message arrived damaged.
    """
    group = _ring_of_all(device)
    size = _MESSAGE_BYTES[group.wire.type]
    sent, arrived = _pattern(group.rank, size, device), torch.empty(size, dtype=torch.uint8, device=device)
    for pairing in pairings(group.size):
        progress.tell(f"the link from each rank r to rank r xor {pairing}")
        peers = [peer for peer in [group.rank ^ pairing] if peer < group.size]
        sends, receives = ([(peer, buffer) for peer in peers] for buffer in (sent, arrived))
        run = partial(_complete, partial(group.exchange, sends, receives))
        seconds = min(timing.time_calls(run, _REPEATS, device) for _ in range(_SAMPLES)) / _REPEATS
        intact = all(torch.equal(arrived, _pattern(peer, size, device)) for peer in peers)
        all_seconds, all_intact = zip(*timing.from_all_ranks((seconds, intact)), strict=True)
        if not all(all_intact):
            rank = all_intact.index(False)
            raise RuntimeError(f"rank {rank} received other bytes than rank {rank ^ pairing} sent")
        for rank in range(group.size):
            if rank < (peer := rank ^ pairing) < group.size:
                yield PairRate((rank, peer), size / max(all_seconds[rank], all_seconds[peer]))


def ring_overlap(device: torch.device) -> Overlap:
    """Of a ring step on all ranks: messages to the next rank, and attention that takes at least as long."""
    group = _ring_of_all(device)
    post = _shift(group, 1, _HIDDEN_MESSAGES * _MESSAGE_BYTES[group.wire.type], device)
    tokens, heads = (8192, 8) if device.type == "cuda" else (512, 2)
    dtype = problem.half_dtype(device) if device.type == "cuda" else "float32"
    return overlap(
        post, problem.caller(Shape(tokens, 1, heads, heads, 128, dtype, training=False), Grid(), device), device
    )


def overlap(post: Callable[[], Transfer], attend: Callable[[], object], device: torch.device) -> Overlap:
    case, transfer = "a transfer behind attention", partial(_complete, post)
    alone = timing.medians("a transfer, and attention", {"transfer": transfer, "attention": attend}, device, 0)
    calls = math.ceil(alone["transfer"] / alone["attention"])

    def compute() -> None:
        for _ in range(calls):
            attend()

    def both() -> None:
        """In the order of the ring's loop."""
        in_flight = post()
        compute()
        in_flight.wait()

    return Overlap(**timing.medians(case, {"transfer": transfer, "compute": compute, "both": both}, device, _SECONDS))


def cost_model_links(device: torch.device) -> tuple[Link, ...]:
    """Each kind of traffic within a node and between nodes, on the largest group that a mesh has for it."""
    groups: dict[tuple[Traffic, bool], GroupTransport] = {}
    for ring, ulysses in splits(dist.get_world_size()):
        progress.tell(f"links: connecting ring {ring} x ulysses {ulysses}")
        grid = Grid.of(build_mesh(ring, ulysses))
        names: dict[Traffic, str] = {"ring": grid.ring_group, "ulysses": grid.ulysses_group}
        for traffic, group in ((traffic, GroupTransport(name, device)) for traffic, name in names.items() if name):
            kind = traffic, any(timing.from_all_ranks(network.spans_nodes(group, device)))
            if kind not in groups or group.size > groups[kind].size:
                groups[kind] = group
    return tuple(_measure(*kind, group, device) for kind, group in groups.items())


def _measure(traffic: Traffic, between_nodes: bool, group: GroupTransport, device: torch.device) -> Link:
    each = _MESSAGE_BYTES[group.wire.type] // group.size // _SMALL_BYTES * _SMALL_BYTES
    # A ring sends to every peer directly, and the farthest is the likeliest to be on another node or switch.
    posts = {
        name: _shift(group, group.size // 2, size * (group.size - 1), device)
        if traffic == "ring"
        else _all_to_all(group, size, device)
        for name, size in (("large", each), ("small", _SMALL_BYTES))
    }
    case = f"links: {traffic}, {'between nodes' if between_nodes else 'within a node'}"
    seconds = timing.medians(case, {name: partial(_complete, post) for name, post in posts.items()}, device, _SECONDS)
    return Link(traffic, between_nodes, each * (group.size - 1) / seconds["large"], seconds["small"])


def _ring_of_all(device: torch.device) -> GroupTransport:
    return GroupTransport(Grid.of(build_mesh(dist.get_world_size(), 1)).ring_group, device)


def _pattern(rank: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(rank, rank + size // 4, dtype=torch.int32, device=device).view(torch.uint8)


def _shift(group: GroupTransport, distance: int, size: int, device: torch.device) -> Callable[[], Transfer]:
    sent, arrived = torch.zeros(2, size, dtype=torch.uint8, device=device)
    target, source = (group.rank + distance) % group.size, (group.rank - distance) % group.size
    return partial(group.exchange, [(target, sent)], [(source, arrived)])


def _all_to_all(group: GroupTransport, each: int, device: torch.device) -> Callable[[], Transfer]:
    sent, arrived = torch.zeros(2, each * group.size, dtype=torch.uint8, device=device)
    return partial(group.all_to_all, sent, [each] * group.size, arrived, [each] * group.size)


def _complete(post: Callable[[], Transfer]) -> None:
    post().wait()
