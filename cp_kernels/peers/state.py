"""`Peers`: what this rank keeps for one mesh."""

import threading
from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from cp_kernels.ops.graphs import refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import group_of
from cp_kernels.peers.channel import Channel, open_channel
from cp_kernels.peers.checksums import Pending

# By a group, so that it ends with the group: names are used again after destroy_process_group.
_peers: WeakKeyDictionary[dist.ProcessGroup, dict[str, "Peers"]] = WeakKeyDictionary()


class Peers:
    """A mesh's process groups, the channel between its hosts, its lock, and what this rank has done on it."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.lock = threading.RLock()  # held from a call's check to its last message, and through a model's forward
        self.whole_group = ""  # of a mesh of two dims that this package built
        self.comparisons = 0  # the same on all ranks, so it names a call
        self.failed = False  # a pass raised since the last comparison
        self.refused = False  # the last comparison raised, and so it did on all ranks
        self.reporter: threading.Thread | None = None  # it is telling the others of this rank's failure
        self.layer = ""  # the attention module that a model has come to, as far as its hooks can tell
        self.chosen_blocks: list[Pending] = []  # checksums of calls' masks that the ranks have yet to compare
        # `split` cannot wait for the others: data loaders' workers call it, and so does code on one rank alone.
        self.splits = 0
        self.split_layouts = 0  # the sum of their digests
        # Called after each of a model's attentions. All ranks get there in one order, so these may communicate.
        self.listeners: list[Callable[[], None]] = []

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """Ulysses', then the ring's. A degree of 1 has none."""
        return [group_of(name) for name in (self.grid.ulysses_group, self.grid.ring_group) if name]

    @cached_property
    def channel(self) -> Channel | None:
        """None if the backend has no store. All ranks first ask for it together, under the lock."""
        return open_channel(self.groups)

    def all_gather(self, own: bytes, what: str) -> list[bytes]:
        """Return each rank's bytes. All give as many. `what` completes "waiting for the other ranks to ...".

        Without the channel this is a collective, and on a GPU a host sync.
        """
        refuse_capture(f"a call in which the ranks {what}", "make it outside the graph")
        with self.lock:
            return self.all_gather_unlocked(own, what)

    def all_gather_unlocked(self, own: bytes, what: str) -> list[bytes]:
        if self.reporter is not None and self.reporter is not threading.current_thread():
            self.reporter.join()
            self.reporter = None
        if self.channel is not None:
            gathered = self.channel.all_gather(own, f"the other ranks of its mesh to {what}")
        elif dist.get_backend(self.groups[0]) == "fake":
            gathered = own * self.grid.world
        else:
            sent = torch.frombuffer(bytearray(own), dtype=torch.uint8)
            gathered = transport.all_gather(sent, self.grid).numpy().tobytes()
        return [gathered[start : start + len(own)] for start in range(0, len(gathered), len(own))]


def peers_of(grid: Grid) -> Peers:
    """Return the one object for a mesh of several ranks."""
    known = _peers.setdefault(group_of(grid.ring_group or grid.ulysses_group), {})
    second = grid.ring_group and grid.ulysses_group  # one group is one mesh, as a ring or under Ulysses
    return known.get(second) or known.setdefault(second, Peers(grid))


def add_whole_group(grid: Grid, group: dist.ProcessGroup) -> None:
    """Give a mesh of two dims a group of all its ranks, in their order."""
    peers = peers_of(grid)
    peers.whole_group, _peers[group] = group.group_name, {"": peers}


def as_ring(grid: Grid) -> Grid | None:
    """Return the same ranks as one ring, with the same `Peers`. None if no one group has them all."""
    name = (
        peers_of(grid).whole_group if grid.ring_group and grid.ulysses_group else grid.ring_group + grid.ulysses_group
    )
    return Grid(grid.world, 1, grid.rank, 0, name, "", grid.checked) if name else None
