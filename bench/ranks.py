"""Running a suite on several ranks: torchrun's, or gloo ranks of our own, on loopback or behind a slow link.

The slow link is a token bucket on the loopback device of a network namespace. On plain loopback nothing overlaps if
each rank's only core also runs its TCP stack.
"""

import importlib
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from bench.race import Unavailable
from cp_kernels.diagnostics import progress
from cp_kernels.diagnostics.processes import Rank, RankFailed, run_processes

_T = TypeVar("_T")

_TIMEOUT = timedelta(minutes=5)
_suites = itertools.count()


def on_torchrun_ranks(job: Callable[[], Iterator[_T]], device: torch.device) -> Iterator[_T]:
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"suite {next(_suites)}", store)  # the launcher's store still has the last group's keys
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT, store=store, rank=rank, world_size=world)
    try:
        yield from job()
    finally:
        dist.destroy_process_group()


def on_own_ranks(
    job: Callable[[], Iterator[_T]], worlds: Sequence[int], link: float | None = None, preload: Sequence[str] = ()
) -> Iterator[_T]:
    """In each world in turn, every rank runs the job on one CPU thread, and rank 0's results come back.

    With `link`, they live in a new network namespace, whose loopback carries that many Gbit/s for all of them together.
    They fork from one process that has imported the job and, where they are installed, the modules in `preload`.
    """
    prefix = [] if link is None else _slow_link(link)
    progress.tell("starting ranks")
    reader, writer = multiprocessing.Pipe(duplex=False)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder, reader:
        Path(folder, "job").write_bytes(pickle.dumps((job, worlds, preload)))
        with writer:
            launcher = subprocess.Popen(
                [*prefix, sys.executable, "-m", "bench.ranks", folder, str(writer.fileno())],
                cwd=Path(__file__).parent.parent,
                env=environment,
                pass_fds=[writer.fileno()],
                start_new_session=True,
            )
        try:
            with suppress(EOFError):
                while True:
                    if isinstance(message := reader.recv(), progress.Update):
                        progress.tell(*message)
                    else:
                        yield message
            if launcher.wait():
                raise RuntimeError("a rank failed; its traceback is above")
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)
                launcher.wait()


def _slow_link(gbit: float) -> list[str]:
    """A command that runs its arguments behind the link. Nothing outside the new namespace is touched."""
    path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
    unshare, ip, tc = (shutil.which(tool, path=path) for tool in ("unshare", "ip", "tc"))
    if not (unshare and ip and tc):
        raise Unavailable("a slow link needs unshare, ip and tc; install util-linux and iproute2")
    shaping = f"tbf rate {gbit * 1e3:g}mbit burst 1mb latency 200ms"
    script = f'{ip} link set lo up && {tc} qdisc add dev lo root {shaping} && exec "$@"'
    prefix = [unshare, "--map-root-user", "--net", "sh", "-c", script, "sh"]
    probe = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if probe.returncode:
        raise Unavailable(f"a slow link needs a network namespace with tc's tbf: {probe.stderr.strip()}")
    return prefix


def _launch(folder: Path, results: Connection) -> int:
    job, worlds, preload = pickle.loads((folder / "job").read_bytes())
    for module in preload:
        with suppress(Exception):  # the contender that needs it will say why
            importlib.import_module(module)
    try:
        for world in worlds:
            for _, message in run_processes(partial(_rank, job), world, "fork"):
                results.send(message)
    except RankFailed as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _rank(job: Callable[[], Iterator[object]], rank: Rank) -> None:
    dist.init_process_group("gloo", timeout=_TIMEOUT, **rank.group)
    if rank.number == 0:
        progress.listeners.append(rank.send)
    for result in job():
        if rank.number == 0:
            rank.send(result)
    dist.barrier()  # a rank that left early would close its connections under the others


if __name__ == "__main__":
    sys.exit(_launch(Path(sys.argv[1]), Connection(int(sys.argv[2]), readable=False)))
