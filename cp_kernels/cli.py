"""The `cp-kernels` command."""

import argparse
import json
import os
import platform
import sys
import tempfile
from collections import Counter
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cp_kernels.diagnostics.check import FAILED, PASSED, TIMEOUT, UNAVAILABLE, Result, run_checks

_LOCAL_RANKS = 4
_LAUNCH_NUMBERS = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE", "MASTER_PORT")
_PACKAGES = ("cp-kernels", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "diffusers", "transformers")
_COLOURS = {PASSED: "green", FAILED: "bold red", UNAVAILABLE: "dim"}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cp-kernels", description="Exact context-parallel attention.")
    check = parser.add_subparsers(required=True, dest="command").add_parser(
        "check",
        help="run every available kernel against the reference",
        description="Run every available kernel, forward and backward, against the unsharded reference, on one device "
        "and on a mesh: of local ranks, or of torchrun's when started by it. Exits with 1 if any fails.",
    )
    check.add_argument("--json", action="store_true", help="print JSON instead of a table")
    as_json = parser.parse_args(argv).json

    under_torchrun = "LOCAL_RANK" in os.environ
    if under_torchrun and (problem := _launch_problem()):
        parser.exit(2, f"cp-kernels: error: {problem}. Start it with torchrun, or unset LOCAL_RANK to run it alone\n")
    results = _check_under_torchrun() if under_torchrun else _check_on_local_ranks()
    if not under_torchrun or os.environ["RANK"] == "0":
        (_print_json if as_json else _print_table)(environment(), results)
    return int(any(result.status == FAILED for result in results))


def environment() -> dict[str, str]:
    """Versions and devices."""
    facts = {"python": platform.python_version(), "torch": str(torch.__version__)}
    installed = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions() if package.name
    }
    facts |= {name: installed[name] for name in _PACKAGES if name in installed}
    facts["cpu"] = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        gpus = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
        facts["gpus"] = ", ".join(f"{count} x {name}" for name, count in gpus.items())
        facts["cuda"] = str(torch.version.cuda or torch.version.hip)
        facts["cudnn"] = str(torch.backends.cudnn.version())
        if dist.is_nccl_available():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def _launch_problem() -> str | None:
    """Another launcher may set only some of torchrun's variables."""
    if missing := [name for name in (*_LAUNCH_NUMBERS, "MASTER_ADDR") if not os.environ.get(name)]:
        return f"LOCAL_RANK is set, but not {', '.join(missing)}"
    wrong = (name for name in _LAUNCH_NUMBERS if not os.environ[name].strip().isdecimal())
    return next((f"{name} is {os.environ[name]!r}, which is no number" for name in wrong), None)


def _check_under_torchrun() -> list[Result]:
    device, backend = _device_and_backend(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    dist.init_process_group(backend, timeout=TIMEOUT)
    try:
        return list(run_checks(device))
    finally:
        dist.destroy_process_group()


def _check_on_local_ranks() -> list[Result]:
    """In other processes, so that even a kernel that kills its process leaves a report."""
    gpus = torch.cuda.device_count()
    world = min(gpus, _LOCAL_RANKS) if gpus > 1 else _LOCAL_RANKS
    with tempfile.TemporaryDirectory() as folder:
        log, crashes = Path(folder, "results"), []
        log.touch()
        try:
            mp.spawn(_local_rank, (world, log), nprocs=world)
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            crashes.append(Result("", "the next check", "", FAILED, str(error).strip().splitlines()[-1]))
        return [Result(*json.loads(line)) for line in log.read_text().splitlines()] + crashes


def _local_rank(rank: int, world: int, log: Path) -> None:
    os.dup2(2, 1)  # libraries print greetings, which would spoil the JSON
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    device, backend = _device_and_backend(rank, world)
    store = dist.FileStore(str(log.with_name("store")), world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=TIMEOUT)
    for result in run_checks(device):
        if rank == 0:
            with log.open("a") as lines:
                print(json.dumps(result), file=lines)
    dist.barrier()
    dist.destroy_process_group()


def _device_and_backend(local_rank: int, local_world: int) -> tuple[torch.device, str]:
    """NCCL refuses two ranks on one GPU, so those use gloo."""
    if not torch.cuda.is_available():
        return torch.device("cpu"), "gloo"
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(local_rank % gpus)
    return torch.device("cuda", local_rank % gpus), "nccl" if local_world <= gpus else "gloo"


def _print_json(facts: dict[str, str], results: list[Result]) -> None:
    print(json.dumps({"environment": facts, "results": [result._asdict() for result in results]}, indent=2))


def _print_table(facts: dict[str, str], results: list[Result]) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 140)
    for name, value in facts.items():
        console.print(f"{name:14}{value}")
    table = Table("argument", "kernel", "mesh", "result", "detail")
    for kind, kernel, mesh, status, detail in results:
        table.add_row(kind, kernel, mesh, Text(status, _COLOURS[status]), Text(detail))
    counts = Counter(result.status for result in results)
    console.print(table, ", ".join(f"{counts[status]} {status}" for status in _COLOURS))


if __name__ == "__main__":
    sys.exit(main())
