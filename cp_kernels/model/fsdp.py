"""A parallelized model under FSDP2.

FSDP reduces only the gradients that exist, so ranks whose tokens reach different experts would send buffers of
different layouts. Its own switch, `set_reduce_scatter_unused_params`, also gives zeros to a parameter that no rank
used, which an optimizer then decays. So the hosts tell each other which gradients they have.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from cp_kernels import patches
from cp_kernels.model.coverage import overlaps, uncovered
from cp_kernels.model.data_parallel import compat as data_parallel_compat
from cp_kernels.model.state import Parallelism
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Ref
from cp_kernels.peers.agreement import IN_STEP, meet_before, require_agreement
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of
from cp_kernels.sharded_tensor import unwrap

_trained: WeakSet[Parallelism] = WeakSet()


def groups_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Return FSDP's groups of parameters that hold one of these modules'."""
    managed = set(filter(data_parallel_compat.is_fsdp_managed, modules))
    return data_parallel_compat.fsdp_groups(managed) if managed else []


def meet_before_gathers(parallelism: Parallelism) -> None:
    """Make the ranks meet before each all-gather of FSDP's, in which they would wait for a rank that has failed."""
    for group in groups_of(parallelism.modules()):
        if overlaps(parallelism.grid, data_parallel_compat.fsdp_ranks(group)):
            data_parallel_compat.before_fsdp_gathers(group, parallelism.patches, partial(_meet, Ref(parallelism)))


def join(parallelism: Parallelism) -> bool:
    """Make FSDP's gradients of the model whole. Return whether it has any."""
    if parallelism.grad_reduction == "mean" and data_parallel_compat.is_fsdp1_imported():
        patches.install(_watch_fsdp1, parallelism)
        _trained.add(parallelism)
    groups = groups_of(parallelism.modules())
    for group in groups:
        rest = uncovered(parallelism.layer_grid, data_parallel_compat.fsdp_ranks(group))
        if overlaps(rest, data_parallel_compat.fsdp_ranks(group)):
            raise ValueError(
                "FSDP's mesh holds some ranks of this model's ring or Ulysses group, but not all. Shard over all "
                "ranks, or over the data dimension alone"
            )
        if parallelism.grad_reduction == "sum":
            rest = Grid()
        if not data_parallel_compat.is_joined(group):
            data_parallel_compat.before_fsdp_reduces(
                group, parallelism.patches, partial(_fill_gradients, Ref(parallelism), rest)
            )
            data_parallel_compat.around_fsdp_inputs(group, parallelism.patches, unwrap)
        if rest.world > 1:
            data_parallel_compat.after_fsdp_reduces(
                group, parallelism.patches, partial(_average, Ref(parallelism), rest)
            )
    return bool(groups)


def parameters_of(model: nn.Module, grid: Grid) -> tuple[set[int], bool]:
    """Return the ids of the parameters that FSDP reduces, and whether it spans all ranks of the grid."""
    groups = groups_of(model.modules())
    found = {id(x) for group in groups for forms in data_parallel_compat.fsdp_parameters(group) for x in forms}
    found |= {id(x) for group in groups for x in data_parallel_compat.fsdp_unsharded_parameters(group)}
    flattened = {id(parameter) for parameter in model.parameters() if data_parallel_compat.is_in_fsdp1(parameter)}
    return found | flattened, bool(flattened) or any(
        uncovered(grid, data_parallel_compat.fsdp_ranks(g)).world == 1 for g in groups
    )


def _watch_fsdp1(installed: patches.Patches) -> None:
    data_parallel_compat.after_fsdp1_forwards(installed, _require_all_ranks)


def _require_all_ranks(wrapper: nn.Module, ranks: set[int]) -> None:
    """Raise unless an FSDP1 wrapper spans its model's ranks. It has no hook from which ours could reduce the rest."""
    for parallelism in _trained if torch.is_grad_enabled() else ():
        is_partial = parallelism.active and uncovered(parallelism.grid, ranks).world > 1
        if is_partial and not set(parallelism.modules()).isdisjoint(wrapper.modules()):
            raise NotImplementedError("FSDP1 must span all of a parallelized model's ranks; give it all, or use FSDP2")


def _sharded_grid(reference: Ref[Parallelism]) -> Grid | None:
    """Return the model's grid, or None if it runs unsharded."""
    parallelism = reference()
    return parallelism.grid if parallelism is not None and parallelism.active else None


def _meet(reference: Ref[Parallelism]) -> None:
    if (grid := _sharded_grid(reference)) is not None:
        meet_before(grid, "FSDP's all-gather")


@torch.no_grad()
def _fill_gradients(reference: Ref[Parallelism], rest: Grid, group: Any) -> None:
    """Give zeros to each parameter that only other ranks have a gradient for. Nothing waits for the device."""
    if not (here := data_parallel_compat.fsdp_has_gradients(group)):
        return
    grids = [Grid.of(each) for each in data_parallel_compat.fsdp_process_groups(group)]
    if (grid := _sharded_grid(reference)) is not None:
        require_agreement(grid, {CALL: "FSDP's reduction"}, IN_STEP)  # a rank that has failed waits there
        grids += [grid] * (rest.world > 1)
    anywhere = bytes(here)
    for each in grids:
        anywhere = bytes(
            map(any, zip(*peers_of(each).all_gather(anywhere, "say which gradients they have"), strict=True))
        )
    data_parallel_compat.fsdp_add_zero_gradients(
        group, [bool(some) and not own for some, own in zip(anywhere, here, strict=True)]
    )
    data_parallel_compat.fsdp_unify_gradient_dtypes(group)


def _average(reference: Ref[Parallelism], rest: Grid, shard: Tensor) -> None:
    """Average a reduced shard over the ranks of `rest`, in place. FSDP calls this on a stream of its own."""
    if _sharded_grid(reference) is not None:
        if shard.is_cuda:  # it belongs to another stream, and FSDP may free it as soon as this returns
            shard.record_stream(torch.cuda.current_stream(shard.device))
        transport.start_all_reduce(shard.div_(rest.world), rest).wait()
