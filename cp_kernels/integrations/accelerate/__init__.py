"""accelerate: each context-parallel group gets one batch, and counts as one process."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from torch import nn

from cp_kernels.integrations.accelerate import compat
from cp_kernels.integrations.accelerate.groups import Groups, groups_of, share_batches
from cp_kernels.model.broadcast import broadcast
from cp_kernels.model.hosts import Settings
from cp_kernels.model.parallelize import apply_to_groups
from cp_kernels.model.state import parallelized_in
from cp_kernels.patches import Patches


def parallelize_loop(model: nn.Module, settings: Settings) -> None:
    """For a training loop of the user's own."""
    accelerator = settings.accelerator
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator is a {type(accelerator).__name__}; it must be accelerate's Accelerator")
    if not check_accelerator(accelerator, settings):
        return
    if groups_of(accelerator) is None and compat.has_prepared_data(accelerator):
        raise ValueError(
            "the accelerator has already prepared a data loader or a scheduler, for one batch on each rank; call "
            "parallelize before accelerator.prepare"
        )
    apply_to_groups(model, settings)
    join_groups(accelerator, model, Patches())


def check_accelerator(accelerator: Accelerator, settings: Settings) -> bool:
    """Raise if its setup cannot be exact. Return whether there are several processes, and so anything to do."""
    compat.check_private_api(accelerator)
    if settings.grad_reduction != "mean":
        raise ValueError(f'grad_reduction is {settings.grad_reduction!r}, but accelerate averages; leave it at "mean"')
    kind = accelerator.distributed_type
    if kind in (DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise NotImplementedError(
            f"parallelize does not support accelerate's {kind.value}; use DDP, FSDP2 or DeepSpeed"
        )
    if kind == DistributedType.DEEPSPEED:
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        if max(config.get("tensor_parallel", {}).get("autotp_size", 1), config.get("sequence_parallel_size", 1)) > 1:
            raise NotImplementedError(
                "parallelize cannot be combined with DeepSpeed's autotp_size or sequence_parallel_size; leave them out"
            )
    if kind == DistributedType.FSDP and not accelerator.is_fsdp2:
        raise NotImplementedError("parallelize does not support FSDP1; set the FSDP version to 2")
    for name in ("cp_size", "sp_size", "tp_size"):
        if getattr(accelerator.parallelism_config, name, 1) > 1:
            raise NotImplementedError(f"parallelize cannot be combined with accelerate's {name}; leave it at 1")
    if accelerator.state.num_processes > 1:
        return True
    wants_peers = {settings.ring, settings.ulysses} - {None, 1} or int(os.environ.get("WORLD_SIZE", 1)) > 1
    if wants_peers or (dist.is_initialized() and dist.get_world_size() > 1):
        raise RuntimeError(
            "accelerate runs in one process, which leaves no ranks to split over: start the script with torchrun. "
            "On CPUs, also pass use_cpu=True to the training arguments, or cpu=True to Accelerator"
        )
    return False


def join_groups(accelerator: Accelerator, model: nn.Module, patches: Patches) -> Groups:
    """From now on the accelerator treats the ranks that share the parallelized model's sequence as one process."""
    first, grid = broadcast(model, dist.get_rank()), parallelized_in(model, "parallelize")[0][1].grid
    by_rank = torch.empty(dist.get_world_size(), dtype=torch.int64, device=accelerator.device)
    dist.all_gather(list(by_rank.split(1)), by_rank.new_full((1,), first))
    groups = Groups(tuple(by_rank.unique().tolist()), first, grid.world)
    if (existing := groups_of(accelerator)) is None:
        share_batches(accelerator, groups, grid, patches)
        _share_generators(model, accelerator.device)
    elif existing != groups:
        raise ValueError("this accelerator already has a model on other groups of ranks; give both the same degrees")
    return groups


def _share_generators(model: nn.Module, device: torch.device) -> None:
    """A group shuffles, augments and draws noise as one process, however the script has seeded its ranks."""
    generator = torch if device.type == "cpu" else torch.get_device_module(device)
    own = random.getstate(), np.random.get_state(), torch.get_rng_state(), generator.get_rng_state()
    for_python, for_numpy, for_cpu, for_device = broadcast(model, own)
    random.setstate(for_python)
    np.random.set_state(for_numpy)
    torch.set_rng_state(for_cpu)
    generator.set_rng_state(for_device)
