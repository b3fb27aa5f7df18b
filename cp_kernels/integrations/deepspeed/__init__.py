"""DeepSpeed: which gradients its engine averages. This imports nothing of DeepSpeed's."""

import torch.distributed as dist
from torch import Tensor

from cp_kernels.integrations.deepspeed import compat
from cp_kernels.model.hosts import Host, Reducer


class DeepSpeed(Host):
    def reducer_of(self, parameter: Tensor) -> Reducer | None:
        if not compat.is_in_use():
            return None
        if (partition := compat.partition_of(parameter)) is None:  # without ZeRO, it may average `.grad` at the end
            return Reducer(frozenset())
        if compat.sums_over_sequence_ranks():
            raise NotImplementedError(
                "DeepSpeed's own sequence parallelism sums gradients over its ranks, and cannot be combined with "
                "cp_kernels.parallelize; leave it at 1"
            )
        group, shard = partition
        ranks = frozenset(dist.get_process_group_ranks(group))
        return Reducer(ranks, parameter) if shard is None else Reducer(ranks, shard, group.rank())
