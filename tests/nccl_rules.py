"""Replay the ranks' traffic under NCCL's rules, which gloo does not enforce.

Each rank has one queue, shared by its groups, and works on its first entry only. A send blocks until the peer's
current batch receives it. There are no tags, so messages between two ranks pair up in order, and sizes must match.
"""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist


class Batch(NamedTuple):
    sends: list  # (peer, bytes), in global ranks
    receives: list


class Collective(NamedTuple):
    kind: str
    members: tuple
    sent: list | None = None  # bytes for each member
    received: list | None = None


@contextmanager
def recording():
    """Yields the list to which this rank's calls of torch.distributed are added."""
    queue, real = [], {name: getattr(dist, name) for name in ("batch_isend_irecv", "all_to_all_single", "all_reduce")}

    def batch_isend_irecv(batch):
        assert all(op.tag == 0 and op.tensor.is_contiguous() for op in batch)
        sides = ([(op.peer, op.tensor.nbytes) for op in batch if op.op is kind] for kind in (dist.isend, dist.irecv))
        queue.append(Batch(*sides))
        return real["batch_isend_irecv"](batch)

    def all_to_all_single(output, input, output_sizes, input_sizes, group, async_op):
        queue.append(Collective("all_to_all", tuple(dist.get_process_group_ranks(group)), input_sizes, output_sizes))
        return real["all_to_all_single"](output, input, output_sizes, input_sizes, group=group, async_op=async_op)

    def all_reduce(tensor, group, **options):
        queue.append(Collective("all_reduce", tuple(dist.get_process_group_ranks(group))))
        return real["all_reduce"](tensor, group=group, **options)

    with mock.patch.multiple(
        dist, batch_isend_irecv=batch_isend_irecv, all_to_all_single=all_to_all_single, all_reduce=all_reduce
    ):
        yield queue


def replay(queues):
    for sends in (entry.sends for queue in queues for entry in queue if isinstance(entry, Batch)):
        assert len(sends) <= 32 or len(dict(sends)) == len(sends), "NCCL may cut this batch, and reorder its parts"
    queues = [[Batch(*map(list, entry)) if isinstance(entry, Batch) else entry for entry in queue] for queue in queues]
    while any(queues):
        progress = [_advance(rank, queues) for rank in range(len(queues)) if queues[rank]]
        assert any(progress), f"deadlock at {[queue[:1] for queue in queues]}"


def _advance(rank, queues):
    entry = queues[rank][0]
    if isinstance(entry, Collective):
        theirs = [queues[member][0] if queues[member] else None for member in entry.members]
        if not all(isinstance(other, Collective) and other[:2] == entry[:2] for other in theirs):
            return False
        for i, sender in enumerate(theirs if entry.sent else ()):
            assert list(sender.sent) == [receiver.received[i] for receiver in theirs], "sizes differ"
        for member in entry.members:
            queues[member].pop(0)
        return True
    if not entry.sends and not entry.receives:
        queues[rank].pop(0)
        return True
    for peer, size in entry.sends:
        assert size, "an empty message"
        other = queues[peer][0] if queues[peer] else None
        if isinstance(other, Batch) and (waiting := [item for item in other.receives if item[0] == rank]):
            assert waiting[0][1] == size, f"sizes differ: rank {rank} sends {size} bytes into {waiting[0][1]}"
            entry.sends.remove((peer, size))
            other.receives.remove(waiting[0])
            return True
    return False
