"""Run a function on real gloo ranks."""

import multiprocessing
import os
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from cp_kernels.diagnostics.processes import RankFailed, run_processes
from tests.nccl_rules import replay
from tests.traffic import recording


def run_ranks(world, function, *args, timeout=300, nccl_rules=True, **kwargs):
    """Call the module-level `function` on each of `world` ranks, and return their results in rank order.

    Ranks fork from a server that has imported the collected test modules, so they do not pay for those imports.
    All that they send is recorded, and replayed under NCCL's rules, unless `nccl_rules` is false.
    """
    collected = [name for name in sys.modules if name.startswith("tests.")]
    multiprocessing.set_forkserver_preload(["tests.before_importing", *collected, "tests.before_forking"])
    main, deadline = (
        partial(_rank_main, partial(function, *args, **kwargs), timeout, nccl_rules),
        time.monotonic() + timeout,
    )
    try:
        outcomes = dict(run_processes(main, world, "forkserver", lambda: deadline - time.monotonic()))
    except RankFailed as error:
        raise AssertionError(str(error)) from None
    results, queues = zip(*(outcomes.get(rank, (None, None)) for rank in range(world)), strict=True)
    if nccl_rules:
        replay(queues)
    return list(results)


def make_mesh(ring=1, ulysses=1):
    """gloo is named, since a machine with a GPU may otherwise add NCCL, which refuses two ranks on one device."""
    names = ("ring", "ulysses")
    return init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=names, backend_override=dict.fromkeys(names, "gloo"))


def _rank_main(job, timeout, record, rank):
    # Ranks outnumber the cores. Under this policy, waking one of gloo's threads does not preempt the thread that did.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout), **rank.group)
    with recording() if record else nullcontext() as queue:
        result = job()
    rank.send((result, queue))
    # A rank that left early would close its connections under the others.
    rank.store.set(f"done {rank.number}", "")
    rank.store.wait([f"done {other}" for other in range(rank.world)], timedelta(seconds=timeout))
