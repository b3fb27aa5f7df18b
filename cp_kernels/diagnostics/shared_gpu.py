"""Real NCCL between ranks that share one GPU. That tests the order of messages, streams and lifetimes, but not speed.

NCCL refuses two ranks with the same host and the same GPU (`init.cc`), and takes the host from `NCCL_HOSTID` if that is
set (`misc/utils.cc`). So each rank poses as a host of its own, and they talk over loopback. From 2.30 on
`NCCL_MULTI_RANK_GPU_ENABLE` would do too, but torch reports only the release that it was built with.
"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(minutes=1)
_SETTINGS = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",  # for the ranks' comparisons
    "NCCL_MNNVL_ENABLE": "0",  # these two would find the hosts on one NVLink fabric
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # it listens on a fixed port, which a job on this machine may have
    "NCCL_MAX_CTAS": "4",
}


def why_not() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if not dist.is_nccl_available():
        return "this build of torch has no NCCL"
    return None if sys.platform == "linux" else "it needs Linux"


def pose_as_host(rank: int) -> None:
    """Before this process first uses NCCL, which reads its settings once."""
    os.environ.pop("NCCL_COMM_ID", None)  # a cluster's address for the ranks to meet at
    os.environ.update(_SETTINGS, NCCL_HOSTID=f"cp-kernels-{rank}")
