"""Everything that relies on DeepSpeed's private API."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

from cp_kernels.private_api import PrivateApi

ZERO = PrivateApi(
    "deepspeed", "a parallel model under ZeRO", ("deepspeed.utils.groups:_get_sequence_parallel_world_size",)
)


def is_in_use() -> bool:
    comm = sys.modules.get("deepspeed.comm")
    return comm is not None and comm.is_initialized()


def partition_of(parameter: Any) -> tuple[Any, Tensor | None] | None:
    """Return the group over which ZeRO partitions this parameter's state, and in stage 3 this rank's shard of it."""
    marks = vars(parameter)
    if "ds_id" in marks:
        ZERO.require_on(parameter, "ds_process_group", "ds_tensor")
        return parameter.ds_process_group or dist.group.WORLD, parameter.ds_tensor
    if "get_full_hp_param" in marks:
        ZERO.require_on(parameter, "_dp_group")
        return parameter._dp_group or dist.group.WORLD, None
    return None


def sums_over_sequence_ranks() -> bool:
    return ZERO.lookup(ZERO.names[0])() > 1
