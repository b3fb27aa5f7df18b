"""An accelerator for which a context-parallel group is one process.

DDP, FSDP and DeepSpeed still average over all ranks, and a group's mean is its batch's gradient. So a script that
scales by `num_processes`, or sums what `gather` returns, computes what it would on the data-parallel ranks alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import Tensor

from cp_kernels.integrations.accelerate import compat
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches
from cp_kernels.peers.state import peers_of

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


def share_batches(accelerator: Accelerator, groups: Groups, grid: Grid, own: Patches) -> None:
    """Only this instance changes. It needs a class of its own, since `num_processes` is a property."""
    stock = type(accelerator)
    own.set(accelerator, "_cp_groups", groups)
    own.set(accelerator, "_cp_items", _Items(grid))
    accelerator.__class__ = type(stock.__name__, (_Grouped, stock), {})
    own.on_undo(partial(setattr, accelerator, "__class__", stock))


class _Items:
    """Whether the ranks of a group are working on items of their own.

    They are from `split_between_processes` until their next batch from a prepared loader, or their next sharded call.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._since: int | None = None

    def split(self) -> None:
        self._since = self._calls()

    def share(self) -> None:
        self._since = None

    @property
    def are_split(self) -> bool:
        return self._since is not None and self._since == self._calls()

    def _calls(self) -> int:
        return peers_of(self._grid).comparisons if self._grid.world > 1 else 0


class _Grouped(Accelerator):
    _cp_groups: Groups
    _cp_items: _Items

    @property
    def num_processes(self) -> int:
        return self.state.num_processes if compat.is_read_for_shards() else self._cp_groups.count

    @property
    def process_index(self) -> int:
        return self.state.process_index if compat.is_read_for_shards() else self._cp_groups.index

    @property
    def is_last_process(self) -> bool:
        return self.state.process_index == self.state.num_processes - 1

    def profile(self, *args: Any, **kwargs: Any) -> Any:
        return Accelerator.profile(compat.by_rank(self), *args, **kwargs)  # which writes a file for each process

    def check_trigger(self) -> bool:
        """Any rank may have set it."""
        own = torch.tensor(0, device=self.device) if self.flag_tensor is None else self.flag_tensor  # type: ignore[has-type]
        self.flag_tensor = super().reduce(own, "sum")
        return super().check_trigger()

    def split_between_processes(self, *args: Any, **kwargs: Any) -> Any:
        self._cp_items.split()
        return super().split_between_processes(*args, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_type != DistributedType.DEEPSPEED:
            return super().prepare(*args, **kwargs)
        with Patches() as own:
            own.wrap(self.deepspeed_plugin, "fill_match", partial(_batch_of_all_ranks, self._cp_groups.size))
            prepared = super().prepare(*args, **kwargs)
        for each, given in zip(prepared if len(args) > 1 else [prepared], args, strict=True):
            if type(each) is AcceleratedScheduler and each is not given:  # DeepSpeed's path skips `prepare_scheduler`
                compat.step_for_each(each, self._cp_groups.count)
        return prepared

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        groups = self._cp_groups
        loader = compat.prepare_loader(super().prepare_data_loader, groups.count, groups.index, *args, **kwargs)
        return compat.before_each_batch(loader, self._cp_items.share)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return self.follow_copy(super().skip_first_batches(dataloader, num_batches), dataloader)

    def follow_copy(self, copy: Any, loader: Any) -> Any:
        """Return a prepared loader's copy by `skip_first_batches`, which now serves the groups as the loader does."""
        return compat.before_each_batch(compat.dispatch_as(copy, loader), self._cp_items.share)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        return compat.step_for_each(super().prepare_scheduler(scheduler), self._cp_groups.count)

    def gather(self, tensor: Any) -> Any:
        if self._cp_items.are_split:
            return super().gather(tensor)

        def once_for_each_group(x: Tensor) -> Tensor:
            parts = x.tensor_split(dist.get_world_size())
            return torch.cat([parts[first] for first in self._cp_groups.firsts])

        return recursively_apply(once_for_each_group, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._cp_items.are_split or (not use_gather_object and compat.holds_only_tensors(input_data)):
            return super().gather_for_metrics(input_data, use_gather_object)  # which calls `gather` for tensors
        if self._cp_groups.count == 1:  # one process keeps the object's type, and drops only the last batch's excess
            state = self.gradient_state
            has_excess = state.end_of_dataloader and state.remainder > 0
            return input_data[: state.remainder] if has_excess and isinstance(input_data, _ROWS) else input_data
        return super().gather_for_metrics(input_data if self._is_first() else [], use_gather_object=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and not (self._is_first() or self._cp_items.are_split):
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def _is_first(self) -> bool:
        return dist.get_rank() == self._cp_groups.first


def _batch_of_all_ranks(size: int, fill: Callable[..., None], *args: Any, **values: Any) -> None:
    """The engine counts every rank as data-parallel, and checks its batch size against that."""
    if "train_batch_size" in values:
        values["train_batch_size"] *= size
    fill(*args, **values)
