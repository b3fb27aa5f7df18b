"""An accelerator for which a context-parallel group is one process.

DDP and FSDP still average over all ranks, and a group's mean is its batch's gradient. So a script that scales by
`num_processes`, or sums what `gather` returns, computes what it would on the data-parallel ranks alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor

from cp_kernels.integrations.accelerate import compat

_ROWS = (list, tuple, Tensor, np.ndarray)


@dataclass(frozen=True)
class Groups:
    firsts: tuple[int, ...]  # each group's first rank, in ascending order
    first: int  # that of this rank's group
    size: int

    @property
    def count(self) -> int:
        return len(self.firsts)

    @property
    def index(self) -> int:
        return self.firsts.index(self.first)


def groups_of(accelerator: Accelerator) -> Groups | None:
    return vars(accelerator).get("_cp_groups")


def share_batches(accelerator: Accelerator, groups: Groups) -> None:
    """Only this instance changes. It needs a class of its own, since `num_processes` is a property."""
    accelerator._cp_groups = groups
    accelerator.__class__ = type(type(accelerator).__name__, (_Grouped, type(accelerator)), {})


class _Grouped(Accelerator):
    _cp_groups: Groups

    @property
    def num_processes(self) -> int:
        return self.state.num_processes if compat.caller_needs_ranks() else self._cp_groups.count

    @property
    def process_index(self) -> int:
        return self.state.process_index if compat.caller_needs_ranks() else self._cp_groups.index

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        groups = self._cp_groups
        return compat.prepare_loader(super().prepare_data_loader, groups.count, groups.index, *args, **kwargs)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return compat.dispatch_as(super().skip_first_batches(dataloader, num_batches), dataloader)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        return compat.step_for_each(super().prepare_scheduler(scheduler), self._cp_groups.count)

    def gather(self, tensor: Any) -> Any:
        def once_for_each_group(x: Tensor) -> Tensor:
            parts = x.tensor_split(dist.get_world_size())
            return torch.cat([parts[first] for first in self._cp_groups.firsts])

        return recursively_apply(once_for_each_group, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object and compat.holds_only_tensors(input_data):
            return super().gather_for_metrics(input_data)  # which calls `gather`
        if self._cp_groups.count == 1:  # one process keeps the object's type, and drops only the last batch's excess
            state = self.gradient_state
            has_excess = state.end_of_dataloader and state.remainder > 0
            return input_data[: state.remainder] if has_excess and isinstance(input_data, _ROWS) else input_data
        return super().gather_for_metrics(input_data if self._is_first() else [], use_gather_object=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and not self._is_first():
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def _is_first(self) -> bool:
        return dist.get_rank() == self._cp_groups.first
