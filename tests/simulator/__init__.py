"""A node of simulated GPUs: tensors that say `cuda` and compute on the CPU, for the code that only a GPU reaches.

It stands in for what needs a driver, below torch's and Triton's Python. It says nothing about speed.

    def step():                          # on each rank, with its GPU current and the default group on "nccl"
        with TIMELINE.recording() as launches, TIMELINE.without_host_syncs():
            ...
    run_on_gpus("H100", 4, step)         # raises if any rank raised, or had a race or an illegal access
"""

import os
import shutil
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from tests.simulator import aten, cuda_library, driver, lines, nccl, torch_cuda, triton_launches, vendors
from tests.simulator.timeline import TIMELINE, GpuFault
from tests.simulator.torch_cuda import MODELS

__all__ = ["MODELS", "TIMELINE", "GpuFault", "run_on_gpus"]

_libraries = []


def run_on_gpus(model, world, function, *args, backend="nccl", set_device=True, cudnn_version=92000, packages=()):
    """As `run_ranks`, with rank r on GPU r of that model.

    With a `backend` of None, `function` makes the default group. `packages` are the installed releases of flash-attn,
    as `tests.blocks.flash_signatures` names them.
    """
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU, for the tests marked gpu")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    driver.build()
    cuda_library.build()
    machine = partial(_install, MODELS[model], cudnn_version, packages)
    return run_ranks(world, _on_gpu, machine, backend, set_device, partial(function, *args))


def _install(model, cudnn_version, packages):
    """For the rest of the process."""
    driver.install(TIMELINE)
    torch_cuda.install(model)
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        _libraries.extend([aten.install(vendors.aten_kernels()), nccl.install()])
    vendors.install(model, cudnn_version, packages)
    triton_launches.install(model)
    cuda_library.install()


def _on_gpu(machine, backend, set_device, job):
    rank, world = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("simulated", dist.distributed_c10d._get_default_store())
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    dist.init_process_group = partial(dist.init_process_group, store=store, rank=rank, world_size=world)
    machine()
    if set_device:
        torch.cuda.set_device(rank)
    if backend:
        dist.init_process_group(backend)
    try:
        with lines.recording():
            return job()
    finally:
        TIMELINE.check()  # also in place of an error that followed from the fault
