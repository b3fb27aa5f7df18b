"""Record all that a rank sends, for the replay in `tests.nccl_rules`.

Every call of a process group passes through an op of torch's `c10d` namespace: those of `torch.distributed`, a group's
own methods, functional collectives, DTensor, FSDP and DDP's C++ reducer. A kernel in front of each op records it.
Unlike a dispatch mode, that holds on all threads and changes no path in the code under test.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world
from torch.utils._pytree import tree_leaves

from tests.nccl_rules import Batch, Collective, Violation

# Each op's kind, and the argument whose dtypes and sizes all members must share.
COLLECTIVES = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "barrier": ("barrier", None),
}

_queues = {}  # of the open recordings, by their ids
_thread = threading.local()  # its `batch` is the one that `batch_isend_irecv` is posting
_operations = Counter()  # how many of each group's operations were recorded, as gloo counts them


@contextmanager
def recording():
    """Yields the list to which this rank's batches and collectives are added. Recordings may nest."""
    _intercept()
    queue, unseen = [], _unseen()
    _queues[id(queue)] = queue
    try:
        yield queue
    finally:
        del _queues[id(queue)]
    queue += (Violation(f"an operation on group {name} bypassed the recording") for name in _unseen() - unseen)


@cache
def _intercept():
    """For as long as the result lives."""
    library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            names = [argument.name for argument in op._schema.arguments]
            if "process_group" in names:
                kernel = torch.compiler.disable(partial(_kernel, op, names))
                library.impl(op, kernel, "BackendSelect", with_keyset=True)  # the last key before the device's
    dist.batch_isend_irecv = partial(_batched, dist.batch_isend_irecv)
    return library


def _batched(post, operations):
    """On gloo the ops do not show where a batch ends. A message that is posted otherwise is a batch of its own."""
    _thread.batch = Batch([], [], operations[0].group.group_name)
    _add(_thread.batch)
    try:
        return post(operations)
    finally:
        del _thread.batch


def _kernel(op, names, keys, *values):
    arguments = dict(zip(names, values, strict=False))  # those at their defaults are left out
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    if not keys.has(torch.DispatchKey.Meta) and group.name() != "fake":
        with torch._C.DisableTorchFunction():
            _record(op._opname, group, arguments)
    before = _count(group)
    try:
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *values)
    finally:
        _operations[group.group_name] += _count(group) - before


def _record(name, group, arguments):
    members = tuple(dist.get_process_group_ranks(group))
    if name in ("send", "recv_"):
        _record_message(name, group.group_name, members, arguments)
    elif name == "alltoall_base_":
        sent, received = (
            _split_bytes(arguments[side], arguments[f"{side}_split_sizes"], len(members))
            for side in ("input", "output")
        )
        _add(Collective("all_to_all", members, sent, received, group.group_name))
    elif name == "alltoall_":
        sent, received = ([x.nbytes for x in arguments[f"{side}_tensors"]] for side in ("input", "output"))
        _add(Collective("all_to_all", members, sent, received, group.group_name))
    elif name in COLLECTIVES:
        kind, alike = COLLECTIVES[name]
        sizes = [(str(x.dtype), x.numel()) for x in tree_leaves(arguments.get(alike, []))]
        reduce_op = arguments.get("reduce_op")
        reduction = reduce_op.op() if hasattr(reduce_op, "op") else None  # in torch 2.9 it is opaque
        signature = (name, sizes, reduction, arguments.get("root_rank"))
        _add(Collective(kind, members, group=group.group_name, signature=signature))
    else:
        _add(Violation(f"the replay does not know c10d::{name}"))


def _record_message(name, group, members, arguments):
    (tensor,) = arguments["tensors"]
    if arguments["tag"] or not tensor.is_contiguous():
        _add(Violation("a message has a tag, or is not contiguous"))
    if (batch := getattr(_thread, "batch", None)) is None:
        _add(batch := Batch([], [], group))
    side, peer = (batch.sends, arguments["dst"]) if name == "send" else (batch.receives, arguments["src"])
    side.append((members[peer], tensor.nbytes))


def _split_bytes(tensor, rows, parts):
    return [tensor.nbytes * count // max(len(tensor), 1) for count in rows] or [tensor.nbytes // parts] * parts


def _add(entry):
    for queue in list(_queues.values()):
        queue.append(entry)


def _count(group):
    if torch.device("cpu") in group._device_types:
        backend = group._get_backend(torch.device("cpu"))
        if isinstance(backend, dist.ProcessGroupGloo):
            return backend._get_sequence_number_for_group()
    return 0


def _unseen():
    """Operations that gloo has counted and no op has passed on, as when a group's private backend is called."""
    return Counter({group.group_name: _count(group) for group in _world.pg_map}) - _operations
