"""Starting ranks as processes of this machine. The commands, the benchmarks and the tests all use this."""

import multiprocessing
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from cp_kernels.diagnostics.timing import explain


class Rank(NamedTuple):
    """What a rank's function is given."""

    number: int
    world: int
    store: dist.Store
    send: Callable[[object], None]  # to the process that started it

    @property
    def group(self) -> dict[str, Any]:
        """The arguments with which `init_process_group` finds the other ranks."""
        return {"store": self.store, "rank": self.number, "world_size": self.world}


class RankFailed(Exception):
    def __init__(self, reason: str, details: str = "") -> None:
        super().__init__(f"{reason}\n{details}".strip())
        self.reason = reason  # one line


class _Raised(NamedTuple):
    when: float
    reason: str
    details: str


def run_processes(
    main: Callable[[Rank], None], world: int, method: str, patience: Callable[[], float | None] = lambda: None
) -> Iterator[tuple[int, Any]]:
    """Run `main` in each of `world` processes, and yield (rank, message) for all that they send.

    Args:
        main: Each rank's function.
        world: The number of ranks.
        method: How `multiprocessing` starts them.
        patience: Returns how many seconds to wait for the next message, or None for no limit.

    Raises:
        RankFailed: A rank raised or died, or all were silent for too long. The others are killed.
    """
    context: Any = multiprocessing.get_context(method)
    processes, readers = [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_rank_main, args=(main, rank, world, Path(folder), writer))
                with writer:
                    process.start()
                processes.append(process)
                readers[rank] = reader
            while readers:
                if not (ready := wait(list(readers.values()), seconds := patience())):
                    raise RankFailed(f"it hung, and was stopped after {seconds:.0f} s")
                # In rank order, so that all of the first rank's messages are read before another's failure.
                rank = next(rank for rank, reader in readers.items() if reader in ready)
                try:
                    message = pickle.loads(readers[rank].recv_bytes())
                except EOFError:
                    processes[rank].join(seconds)
                    if code := processes[rank].exitcode:
                        how = f"signal {-code}" if code < 0 else f"exit status {code}"
                        raise RankFailed(f"rank {rank} died with {how}") from None
                    del readers[rank]
                    continue
                if isinstance(message, _Raised):  # the earliest is the cause; the others lost their peer
                    raise RankFailed(*min([message, *_other_errors(list(readers.values()))])[1:])
                yield rank, message
        finally:
            for process in processes:
                process.kill()
                process.join()


def _other_errors(readers: list[Connection]) -> Iterator[_Raised]:
    for reader in readers:
        with suppress(EOFError):
            while reader.poll():
                if isinstance(message := pickle.loads(reader.recv_bytes()), _Raised):
                    yield message


def _rank_main(main: Callable[[Rank], None], rank: int, world: int, folder: Path, parent: Connection) -> None:
    def send(message: object) -> None:
        parent.send_bytes(pickle.dumps(message))  # the pipe's own pickler would share a tensor's memory

    try:
        main(Rank(rank, world, dist.FileStore(str(folder / "store"), world), send))
    except BaseException as error:
        send(_Raised(time.monotonic(), f"rank {rank}: {explain(error)}", traceback.format_exc()))
        sys.exit(1)
