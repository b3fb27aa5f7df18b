"""The private API of torch.distributed that this layer uses."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from cp_kernels.private_api import PrivateApi, names_in

COLLECTIVES = PrivateApi(
    "torch",
    "communication between ranks",
    names_in(
        "torch.distributed.distributed_c10d",
        "_resolve_process_group",
        "ProcessGroup._allgather_base",
        "ProcessGroup._reduce_scatter_base",
        "ProcessGroup.alltoall_base",
        "AllToAllOptions",
        "ReduceScatterOptions",
        "_world.pg_group_ranks",
    ),
)
TIMEOUTS = PrivateApi(
    "torch",
    "building a mesh with the default group's timeout",
    names_in("torch._C._distributed_c10d", "ProcessGroup._get_backend", "Backend.Options._timeout"),
    instead="pass a mesh of your own",
)


@COLLECTIVES.guard
def find_group(name: str) -> dist.ProcessGroup | None:
    try:
        return distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        return None


@COLLECTIVES.guard
def group_names(ranks: list[int]) -> list[str]:
    """The names of this rank's process groups that have just these ranks, oldest first."""
    groups = distributed_c10d._world.pg_group_ranks
    return [group.group_name for group, members in groups.items() if list(members) == ranks]


@COLLECTIVES.guard
def all_gather(group: dist.ProcessGroup, gathered: Tensor, sent: Tensor) -> None:
    group._allgather_base(gathered, sent).wait()


@COLLECTIVES.guard
def start_all_to_all(
    group: dist.ProcessGroup, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
) -> dist.Work:
    """`all_to_all_single` with `async_op`, less its checks in Python."""
    options = distributed_c10d.AllToAllOptions()
    options.asyncOp = True
    return group.alltoall_base(received, sent, received_sizes, sent_sizes, options)


@COLLECTIVES.guard
def reduce_scatter(group: dist.ProcessGroup, total: Tensor, sent: Tensor) -> None:
    group._reduce_scatter_base(total, sent, distributed_c10d.ReduceScatterOptions()).wait()


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta | None:
    """None, which means torch's default, for a backend that does not say."""
    try:
        backend: Any = group._get_backend(torch.device(device_type))
        return getattr(backend, "wrapped_pg", backend).options._timeout  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it
    except (AttributeError, RuntimeError):
        return None


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout
