"""Replay the ranks' traffic under NCCL's rules, which gloo does not enforce. `tests.traffic` records it.

Each rank has one queue, shared by its groups, and works on its first entry only. A collective blocks until it is first
on all of its group's ranks, and a send until the peer's current batch receives it. There are no tags, so messages
between two ranks pair up in order, and sizes must match.
"""

from collections import deque
from typing import NamedTuple


class Batch(NamedTuple):
    sends: list  # (peer, bytes), in global ranks
    receives: list
    group: str = ""


class Collective(NamedTuple):
    kind: str
    members: tuple
    sent: list | None = None  # of an all-to-all: bytes for each member
    received: list | None = None
    group: str = ""  # groups of the same members are different communicators
    signature: tuple = ()  # what all members must pass alike


class Violation(NamedTuple):
    """A call that NCCL would not take in any order, or that cannot be replayed."""

    reason: str


def replay(queues):
    for rank, queue in enumerate(queues):
        for entry in queue:
            assert not isinstance(entry, Violation), f"rank {rank}: {entry.reason}"
            if isinstance(entry, Batch) and len(entry.sends) > 32:
                assert len(dict(entry.sends)) == len(entry.sends), "NCCL may cut this batch, and reorder its parts"
    queues = [deque(map(_copy, queue)) for queue in queues]
    while any(queues):
        progress = [_advance(rank, queues) for rank in range(len(queues)) if queues[rank]]
        assert any(progress), f"NCCL would deadlock at {[_first(queue) for queue in queues]}"


def _copy(entry):
    return Batch(list(entry.sends), list(entry.receives), entry.group) if isinstance(entry, Batch) else entry


def _first(queue):
    return queue[0] if queue else None


def _advance(rank, queues):
    entry = queues[rank][0]
    return _run_collective(entry, queues) if isinstance(entry, Collective) else _run_batch(entry, rank, queues)


def _run_collective(entry, queues):
    theirs = [_first(queues[member]) for member in entry.members]
    wanted = entry.kind, entry.members, entry.group
    if not all(isinstance(x, Collective) and (x.kind, x.members, x.group) == wanted for x in theirs):
        return False
    assert all(other.signature == entry.signature for other in theirs), f"arguments differ: {theirs}"
    for i, sender in enumerate(theirs if entry.sent else ()):
        assert list(sender.sent) == [receiver.received[i] for receiver in theirs], f"sizes differ: {theirs}"
    for member in entry.members:
        queues[member].popleft()
    return True


def _run_batch(entry, rank, queues):
    if not entry.sends and not entry.receives:
        queues[rank].popleft()
        return True
    for peer, size in entry.sends:
        assert size, "an empty message"
        other = _first(queues[peer])
        if not isinstance(other, Batch) or other.group != entry.group:
            continue
        if waiting := [item for item in other.receives if item[0] == rank]:
            assert waiting[0][1] == size, f"sizes differ: rank {rank} sends {size} bytes into {waiting[0][1]}"
            entry.sends.remove((peer, size))
            other.receives.remove(waiting[0])
            return True
    return False
