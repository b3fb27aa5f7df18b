"""Saying what a rank is waiting for, when its peers take long.

A thread does that, since the one that waits cannot: gloo closes its connections when a wait times out.
"""

import logging
import os
import threading
import time

import torch.distributed as dist

PATIENCE = 20.0  # seconds

_logger = logging.getLogger("cp_kernels")
_waits: dict["Waiting", float] = {}  # since when
_watcher: list[threading.Thread] = []


class Waiting:
    """A context in which this thread waits for its peers. `what` completes "has waited for ..."."""

    __slots__ = ("what",)

    def __init__(self, what: str) -> None:
        self.what = what

    def __enter__(self) -> None:
        _waits[self] = time.monotonic()
        if not _watcher:
            _watcher.append(threading.Thread(target=_watch, name="cp_kernels watcher", daemon=True))
            _watcher[0].start()

    def __exit__(self, *_: object) -> None:
        _waits.pop(self, None)


def _watch() -> None:
    while True:
        time.sleep(1)
        for wait, since in _waits.copy().items():
            if (seconds := time.monotonic() - since) > PATIENCE and _waits.pop(wait, None) is not None:
                _logger.warning(
                    "cp_kernels: rank %s has waited %.0f s for %s, and waits on. Every rank of the mesh must make each "
                    "call, and its backward. Put code that runs on the main process only, such as validation, inside "
                    "`with cp_kernels.unsharded(model):`.",
                    dist.get_rank() if dist.is_initialized() else "?",
                    seconds,
                    wait.what,
                )


def _forget() -> None:
    _waits.clear()
    _watcher.clear()


os.register_at_fork(after_in_child=_forget)  # a child has none of the threads
