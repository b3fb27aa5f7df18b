"""Run a function on real gloo ranks."""

import multiprocessing
import pickle
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.nccl_rules import replay
from tests.traffic import recording

_CONTEXT = multiprocessing.get_context("forkserver")


def run_ranks(world, function, *args, timeout=300, nccl_rules=True, **kwargs):
    """Call the module-level `function` on each of `world` ranks, and return their results in rank order.

    Ranks fork from a server that has imported the collected test modules, so they do not pay for those imports.
    All that they send is recorded, and replayed under NCCL's rules, unless `nccl_rules` is false.
    """
    collected = [name for name in sys.modules if name.startswith("tests.")]
    _CONTEXT.set_forkserver_preload([*collected, "tests.before_forking"])
    job = partial(function, *args, **kwargs)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _CONTEXT.Process(target=_rank_main, args=(rank, world, Path(folder), timeout, job, nccl_rules))
            for rank in range(world)
        ]
        try:
            for process in ranks:
                process.start()
            _wait_for_all_or_a_failure(ranks, time.monotonic() + timeout)
            errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            if errors:  # the first is the cause; the others lost their peer
                raise AssertionError(f"rank {errors[0].stem}: {errors[0].read_text()}")
            codes = [process.exitcode for process in ranks]
            assert codes == [0] * world, f"ranks died or hung (None): exit codes {codes}"
            paths = [Path(folder, f"{rank}.result") for rank in range(world)]
            outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (None, None) for path in paths]
            results, queues = zip(*outcomes, strict=True)
            if nccl_rules:
                replay(queues)
            return list(results)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()


def make_mesh(ring=1, ulysses=1):
    """gloo is named, since a machine with a GPU may otherwise add NCCL, which refuses two ranks on one device."""
    names = ("ring", "ulysses")
    return init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=names, backend_override=dict.fromkeys(names, "gloo"))


def _wait_for_all_or_a_failure(ranks, deadline):
    while time.monotonic() < deadline and not any(process.exitcode for process in ranks):
        running = [process.sentinel for process in ranks if process.exitcode is None]
        if not running:
            return
        wait(running, deadline - time.monotonic())


def _rank_main(rank, world, folder, timeout, job, record):
    try:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=timeout))
        with recording() if record else nullcontext() as queue:
            result = job()
        (folder / f"{rank}.result").write_bytes(pickle.dumps((result, queue)))
        # A rank that left early would close its connections under the others.
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(world)], timedelta(seconds=timeout))
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        sys.exit(1)
