"""Everything that relies on accelerate's private API."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import named_module_tensors, recursively_apply, save_fsdp_model
from torch import Tensor, nn

from cp_kernels.model.compat import is_offloaded
from cp_kernels.private_api import PrivateApi

ACCELERATOR = PrivateApi("accelerate", "giving each group of ranks one batch")
ONE_CYCLE = PrivateApi("torch", "stepping a scheduler that has total_steps")
OFFLOADING = PrivateApi("accelerate", "comparing offloaded weights")


def check_private_api(accelerator: Accelerator) -> None:
    ACCELERATOR.require_on(accelerator, "_dataloaders", "_schedulers", "_prepare_device_mesh")


def has_prepared_data(accelerator: Accelerator) -> bool:
    return bool(accelerator._dataloaders or accelerator._schedulers)


def offloaded_weights(model: nn.Module) -> dict[int, Callable[[], Tensor]]:
    """As `Host.offloaded`, for `cpu_offload`, `disk_offload` and a `device_map`."""
    found: dict[int, Any] = {}
    for module in filter(is_offloaded, model.modules()):
        OFFLOADING.require_on(module, "_hf_hook")
        hooks: list[Any] = [module._hf_hook]
        for hook in hooks:
            hooks += getattr(hook, "hooks", ())
            if getattr(hook, "offload", False) is True:
                tensors = named_module_tensors(module, hook.offload_buffers, hook.place_submodules, True)
                found |= {id(x): partial(operator.getitem, hook.weights_map, name) for name, x in tensors if x.is_meta}
    return found


def by_rank(accelerator: Accelerator) -> Any:
    """Return a view of the accelerator that counts ranks."""
    return _View(
        accelerator, num_processes=accelerator.state.num_processes, process_index=accelerator.state.process_index
    )


def is_read_for_shards() -> bool:
    """Return whether the calling property is read by accelerate's FSDP checkpoints, which have a file for each rank.

    A script imports those functions by name, so a patch would come too late.
    """
    return sys._getframe(2).f_globals.get("__name__") == save_fsdp_model.__module__


def before_each_batch(loader: Any, callback: Callable[[], None]) -> Any:
    """Make a prepared loader call `callback` before it yields a batch, and return it."""
    if isinstance(loader, DataLoaderShard | DataLoaderDispatcher):
        ACCELERATOR.require_on(loader, "_update_state_dict")
        loader._update_state_dict = partial(_then, callback, loader._update_state_dict)
    return loader


def _then(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


def holds_only_tensors(data: Any) -> bool:
    """As `gather_for_metrics` decides it."""
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


class _View:
    """An object, with other values for some of its attributes."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)


def prepare_loader(method: Any, count: int, index: int, *args: Any, **kwargs: Any) -> Any:
    """Run an accelerator's `prepare_data_loader` as the process `index` of `count`."""
    view = _View(method.__self__, num_processes=count, process_index=index, _prepare_device_mesh=lambda: None)
    loader = method.__func__(view, *args, **kwargs)
    if isinstance(loader, DataLoaderDispatcher) and not isinstance(loader.state, _View):
        ACCELERATOR.require_on(loader, "slice_fn")
        # Its process_index stays the rank, so that one rank reads the stream.
        loader.state = _View(loader.state, num_processes=count)
        loader.slice_fn = partial(_slice_for_group, loader.slice_fn, count, index)
    return loader


def dispatch_as(copy: Any, loader: Any) -> Any:
    """Return `copy`, which `skip_first_batches` made of `loader`, set to count processes as that does."""
    if isinstance(copy, DataLoaderDispatcher):
        copy.state = loader.state
    return copy


def _slice_for_group(
    slice_fn: Callable[..., Any],
    count: int,
    index: int,
    batch: Any,
    rows: slice,
    process_index: int,
    num_processes: int,
) -> Any:
    if num_processes != count:
        raise RuntimeError(
            "this copy of a data loader would give each rank its own batch; skip batches with the method "
            "accelerator.skip_first_batches, or set dispatch_batches=False"
        )
    # Rows from 0 are rank 0's part, or those that pad the last batch.
    size = rows.stop - rows.start
    rows = slice(index * size, (index + 1) * size) if rows.start else rows
    return slice_fn(batch, rows, process_index=index, num_processes=count)


def step_for_each(prepared: Any, count: int) -> Any:
    """Return the prepared scheduler, set to step `count` times for a batch, and not once for each process."""
    ACCELERATOR.require_on(prepared, "split_batches", "step_with_optimizer", "gradient_state", "scheduler")
    if prepared.split_batches or not prepared.step_with_optimizer:
        return prepared
    prepared.split_batches, step_once, inner = True, prepared.step, prepared.scheduler
    if hasattr(inner, "total_steps"):
        ONE_CYCLE.require_on(inner, "_step_count")

    def step(*args: Any, **kwargs: Any) -> None:
        if not prepared.gradient_state.sync_gradients:
            step_once(*args, **kwargs)
            return
        for _ in range(count):
            if not hasattr(inner, "total_steps") or inner._step_count <= inner.total_steps:
                step_once(*args, **kwargs)

    prepared.step = step
    return prepared
