"""A parallelized model under DistributedDataParallel."""

from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from cp_kernels import patches
from cp_kernels.model import compat, gradients
from cp_kernels.model.autograd import compat as autograd_compat
from cp_kernels.model.coverage import uncovered
from cp_kernels.model.data_parallel import compat as data_parallel_compat
from cp_kernels.model.state import Parallelism, parallelism_of
from cp_kernels.parallel import transport
from cp_kernels.patches import Ref
from cp_kernels.peers.agreement import IN_STEP, meet_before, require_agreement
from cp_kernels.peers.differences import CALL, Listed

_begun: WeakSet[Parallelism] = WeakSet()


class Link:
    """What the DDP around a model does for its gradients.

    Where DDP spans only the data dimension, a communication hook averages each of its buckets over the mesh first.
    That needs the same buckets on all ranks, and no other hook. Otherwise `Backward` reduces after DDP has.

    Attributes:
        parameters: The index of each parameter that it averages, by id.
        spans_mesh: Its group includes the model's ranks.
        is_whole: The gradients that it writes are whole.
        has_run: The model's last call was inside its forward, so it will reduce in the backward.
    """

    def __init__(self, ddp: Any, parallelism: Parallelism) -> None:
        self._ddp, self._parallelism, self.has_run = Ref(ddp), Ref(parallelism), False
        self.parameters = {
            id(parameter): index for index, parameter in enumerate(data_parallel_compat.ddp_parameters(ddp))
        }
        self.finds_unused = ddp.find_unused_parameters or ddp.static_graph
        self._group = ddp.process_group
        self._rest = uncovered(parallelism.grid, dist.get_process_group_ranks(ddp.process_group))
        self.is_whole = self.spans_mesh = self._rest.world == 1
        is_dense = not any(getattr(module, "sparse", False) is True for module in ddp.modules())
        if parallelism.grad_reduction == "mean" and is_dense and not (self.spans_mesh or self.finds_unused):
            self.is_whole = data_parallel_compat.add_ddp_hook(ddp, self, Link._reduce)

    @property
    def is_deferred(self) -> bool:
        """Whether both the last forward and the present backward are inside its `no_sync`."""
        ddp = self._ddp()
        return ddp is not None and not (ddp.require_forward_param_sync or ddp.require_backward_grad_sync)

    def _reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if (parallelism := self._parallelism()) is None or not _is_sharded(parallelism):
            return allreduce_hook(self._group, bucket)
        layout = Listed([self.parameters.get(id(parameter)) for parameter in bucket.parameters()])
        require_agreement(parallelism.grid, {CALL: "a bucket of DDP's", "its parameters": layout}, IN_STEP)
        with transport.beside_current_stream(bucket.buffer().device):  # DDP waits for the future
            transport.start_all_reduce(bucket.buffer().div_(self._rest.world), self._rest).wait()
            return allreduce_hook(self._group, bucket)


def begin(parallelism: Parallelism) -> None:
    """Note a sharded call. Whether it is inside a DDP's forward shows when that ends."""
    patches.install(_watch_forwards, parallelism)
    _begun.add(parallelism)
    for link in () if autograd_compat.in_backward() else links_of(parallelism):
        link.has_run = False


def links_of(parallelism: Parallelism) -> list[Link]:
    return list(filter(None, parallelism.transient.links.values()))


def _is_sharded(parallelism: Parallelism) -> bool:
    """Return whether its model's calls run on it. One that was replaced lives on until each rank collects it."""
    model = parallelism.model()
    return model is not None and parallelism_of(model) is parallelism and parallelism.active


def _watch_forwards(installed: patches.Patches) -> None:
    data_parallel_compat.around_ddp_forwards(installed, _meet, _link)


def _meet(ddp: Any) -> None:
    """Raise unless all ranks start this DDP's forward. One that has skipped a backward would wait in its broadcasts."""
    for parallelism in sorted(_begun, key=lambda each: int(each.transient.ticket)):  # in one order on all ranks
        if _is_sharded(parallelism) and parallelism.transient.links.get(ddp) is not None:
            meet_before(parallelism.grid, "DDP's forward")


def _link(ddp: Any) -> None:
    for parallelism in _begun:
        links = parallelism.transient.links
        if ddp not in links:
            is_ours = not set(parallelism.modules()).isdisjoint(ddp.modules()) or _shares_parameters(ddp, parallelism)
            links[ddp] = Link(ddp, parallelism) if is_ours else None
        if links[ddp] is not None:
            links[ddp].has_run = True
            if torch.is_grad_enabled():
                gradients.warn_if_averaged(parallelism, "DDP")


def _shares_parameters(ddp: Any, parallelism: Parallelism) -> bool:
    """Return whether it has the model's parameters. `replicate` gives its DDP a list of them, not the module."""
    return not set(map(id, compat.all_tensors(parallelism.modules()))).isdisjoint(map(id, ddp.parameters()))
