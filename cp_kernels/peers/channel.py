"""A mesh's channel between its ranks' hosts, on which they compare calls without waiting for a device.

It is set up through the stores of the mesh's own groups, so no other rank takes part. Where the hosts cannot connect
to each other, those stores also carry its exchanges.
"""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from cp_kernels.parallel.compat import timeout_of
from cp_kernels.peers.sockets import Link
from cp_kernels.peers.store_link import StoreLink
from cp_kernels.peers.waiting import Waiting

_WITHOUT_A_STORE = ("fake", "mpi")


class Channel:
    def __init__(self, links: Sequence[Link | StoreLink]) -> None:
        self._links = links  # Ulysses, then the ring

    def all_gather(self, own: bytes, what: str) -> bytes:
        """Return the ranks' bytes end to end. All give as many. `what` is for the message if the others do not come."""
        try:
            with Waiting(what):
                for link in self._links:
                    own = link.all_gather(own)
        except BaseException as error:
            for link in self._links:  # what is half sent would be read as part of the next exchange
                link.close()
            if isinstance(error, (OSError, dist.DistError)):
                raise RuntimeError(
                    f"cp_kernels gave up waiting for {what}: {error}. Another rank died, or did not make the call. "
                    "Code that runs on the main process only belongs inside `with cp_kernels.unsharded(model):`"
                ) from error
            raise
        return own


def open_channel(groups: Sequence[dist.ProcessGroup]) -> Channel | None:
    """Connect the hosts of a mesh's groups. All of its ranks call this. Return None if its backend has no store."""
    with Waiting("the other ranks of its mesh to make their first call"):
        return _open(groups)


def _open(groups: Sequence[dist.ProcessGroup]) -> Channel | None:
    if (backend := dist.get_backend(groups[0])) in _WITHOUT_A_STORE:
        _warn(f"the backend is {backend}", "the process group, which is slower.")
        return None
    rendezvous = [_Rendezvous(group) for group in groups]
    for step in (_Rendezvous.listen, _Rendezvous.connect, _Rendezvous.accept):
        if reason := _first_failure(step, rendezvous):
            _warn(
                reason,
                "the group's store, which is slower. Set GLOO_SOCKET_IFNAME to an interface that all can reach.",
            )
            return Channel([each.through_the_store() for each in rendezvous])
    return Channel([each.link for each in rendezvous])


def _warn(reason: str, instead: str) -> None:
    message = f"cp_kernels has no channel between the ranks' hosts ({reason}), so they compare their calls over"
    warnings.warn(f"{message} {instead}", RuntimeWarning, stacklevel=1)


class _Rendezvous:
    """One group's ranks, setting up their link."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._timeout = timeout_of(group, "cuda") or timeout_of(group, "cpu") or timedelta(minutes=30)
        self.link = Link(group.rank(), group.size(), self._timeout.total_seconds())
        # Groups that were split off one parent may share a store, and a store may outlive its group.
        store = dist.PrefixStore(f"cp_kernels/{dist.get_global_rank(group, 0)}", group.get_group_store())
        self._store = dist.PrefixStore(str(store.add(f"rendezvous of {group.rank()}", 1)), store)

    def listen(self) -> None:
        self._store.set(f"address of {self.link.rank}", self.link.listen())

    def connect(self) -> None:
        self.link.connect([self._store.get(f"address of {rank}").decode() for rank in self.link.targets])

    def accept(self) -> None:
        self.link.accept()

    def through_the_store(self) -> StoreLink:
        """Close the connections made so far, and return the link that replaces them."""
        self.link.close()
        return StoreLink(self._store, self.link.rank, self.link.size, self._timeout)

    def share(self, step: str, failure: str) -> str:
        """Wait for all ranks. Return one rank's failure, the same on all, or "" if none had one."""
        store = dist.PrefixStore(step, self._store)
        if failure:
            store.set("failure", failure)
        if store.add("arrived", 1) == self.link.size:
            store.set("result", "!" + (store.get("failure").decode() if store.check(["failure"]) else ""))
        store.wait(["result"], self._timeout)
        return store.get("result").decode()[1:]


def _first_failure(step: Callable[[_Rendezvous], None], rendezvous: Sequence[_Rendezvous]) -> str:
    failure = ""
    try:
        for each in rendezvous:
            step(each)
    except (OSError, ImportError) as error:
        failure = f"rank {dist.get_rank()} could not {step.__name__}: {error}"
    for each in rendezvous:
        failure = each.share(step.__name__, failure)
    return failure
