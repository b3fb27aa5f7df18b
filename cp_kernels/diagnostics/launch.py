"""Running a job on ranks: torchrun's, or local ones of our own."""

import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cp_kernels.diagnostics import progress, shared_gpu
from cp_kernels.diagnostics.processes import Rank, RankFailed, run_processes
from cp_kernels.diagnostics.timing import explain

_T = TypeVar("_T")

Job = Callable[[torch.device], Iterator[_T]]  # every rank runs it, in the default group, and it yields the same on all

STARTING, JOINING, LEAVING = "starting the ranks", "joining the process group", "leaving the process group"
_NUMBERS = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE", "MASTER_PORT")
_START_SECONDS = 300  # importing torch from a cold network drive is slow
_PATIENCE = 1.25  # times the group's timeout, which gives the better message where it fires


class RanksFailed(Exception):
    def __init__(self, doing: str, reason: str) -> None:
        super().__init__(f"{doing}: {reason}")
        self.doing, self.reason = doing, reason


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ


def launch_problem() -> str | None:
    """Another launcher may set only some of torchrun's variables."""
    if missing := [name for name in (*_NUMBERS, "MASTER_ADDR") if not os.environ.get(name)]:
        return f"LOCAL_RANK is set, but not {', '.join(missing)}"
    wrong = (name for name in _NUMBERS if not os.environ[name].strip().isdecimal())
    return next((f"{name} is {os.environ[name]!r}, which is no number" for name in wrong), None)


def on_ranks(job: Job[_T], local_ranks: int, timeout: timedelta) -> Iterator[_T]:
    return on_torchrun_ranks(job, timeout) if under_torchrun() else on_local_ranks(job, local_ranks, timeout)


def on_torchrun_ranks(job: Job[_T], timeout: timedelta) -> Iterator[_T]:
    """Raises RanksFailed if this rank raises."""
    updates = [progress.Update(JOINING, 0, 1)]
    with progress.listening(updates.append):
        try:
            yield from _in_group(job, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), timeout)
        except Exception as error:
            raise RanksFailed(updates[-1].doing, f"rank {os.environ['RANK']}: {explain(error)}") from error


def on_local_ranks(job: Job[_T], world: int, timeout: timedelta, share_gpu: bool = False) -> Iterator[_T]:
    """In other processes, so that a crash or a hang leaves a report. The first rank's results and progress come back.

    With `share_gpu` they use NCCL although there are too few GPUs.

    Raises:
        RanksFailed: A rank raised or died, or the first one was silent for longer than the timeout.
    """
    progress.tell(doing := STARTING)

    def patience() -> float:
        return _START_SECONDS if doing == STARTING else _PATIENCE * timeout.total_seconds()

    try:
        for _, message in run_processes(partial(_local_rank, job, timeout, share_gpu), world, "spawn", patience):
            if isinstance(message, progress.Update):
                doing = message.doing
                progress.tell(*message)
            else:
                yield message
    except RankFailed as error:
        raise RanksFailed(doing, error.reason) from None


def device_and_backend(local_rank: int, local_world: int, share_gpu: bool = False) -> tuple[torch.device, str]:
    """NCCL refuses two ranks on one GPU, so those use gloo."""
    if not torch.cuda.is_available():
        return torch.device("cpu"), "gloo"
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(local_rank % gpus)
    uses_nccl = dist.is_nccl_available() and (share_gpu or local_world <= gpus)
    return torch.device("cuda", local_rank % gpus), "nccl" if uses_nccl else "gloo"


def _local_rank(job: Job[object], timeout: timedelta, share_gpu: bool, rank: Rank) -> None:
    os.dup2(2, 1)  # libraries print banners, which would corrupt the JSON
    os.environ.update(LOCAL_RANK=str(rank.number), LOCAL_WORLD_SIZE=str(rank.world))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if share_gpu:
        shared_gpu.pose_as_host(rank.number)
    torch.set_num_threads(max(1, torch.get_num_threads() // rank.world))
    send = rank.send if rank.number == 0 else lambda _: None
    with progress.listening(send):
        for result in _in_group(job, rank.number, rank.world, timeout, share_gpu, **rank.group):
            send(result)


def _in_group(
    job: Job[_T], local_rank: int, local_world: int, timeout: timedelta, share_gpu: bool = False, **group: Any
) -> Iterator[_T]:
    progress.tell(JOINING)
    device, backend = device_and_backend(local_rank, local_world, share_gpu)
    dist.init_process_group(backend, timeout=timeout, **group)
    wire = device if backend == "nccl" else torch.device("cpu")
    _checked_barrier(wire)  # NCCL connects on its first use
    yield from job(device)
    progress.tell(LEAVING)
    _checked_barrier(wire)  # or a rank would close connections under the others
    dist.destroy_process_group()  # not after a failure, when NCCL's would wait for the others


def _checked_barrier(wire: torch.device) -> None:
    count = torch.ones(1, device=wire)
    dist.all_reduce(count)
    if count.item() != dist.get_world_size():
        raise RuntimeError(f"an all-reduce of a 1 from each of {dist.get_world_size()} ranks gave {count.item():g}")
