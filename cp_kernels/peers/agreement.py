"""Making sure that all ranks make the same call, before any of them sends a tensor."""

import hashlib
import json
import os
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from cp_kernels.parallel import network, transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import differences
from cp_kernels.peers.channel import channel_of
from cp_kernels.peers.history import History, history_of, thread_mark

_ERROR = "error"
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False, "": True}


class _Summary(NamedTuple):
    """What a rank sends for each comparison."""

    digest: bytes  # of its facts
    first_number: int
    second_number: int
    thread: int
    failed: bool
    splits: int
    split_layouts: int


_SUMMARY = struct.Struct("<8s2qI?2Q")


def is_enabled() -> bool:
    value = os.environ.get("CP_KERNELS_CHECK", "")
    if (enabled := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f"CP_KERNELS_CHECK is {value!r}; it must be 0 or 1")
    return enabled


def checks(grid: Grid) -> bool:
    """Whether calls on this grid compare their arguments. All of its ranks ask together, and get one answer."""
    return grid.checked and can_check(grid)


def can_check(grid: Grid) -> bool:
    return network.has_peers(grid) and is_enabled() and channel_of(grid) is not None


def exclusive(grid: Grid) -> AbstractContextManager[object]:
    """Inside, no other thread uses the mesh."""
    return history_of(grid).lock if network.has_peers(grid) else nullcontext()


def require_agreement(
    grid: Grid, facts: Mapping[str, object], remedy: str, numbers: tuple[int, int] = (0, 0)
) -> list[list[int]]:
    """Raise on every rank unless all have the same facts. Return each rank's `numbers`, which may differ.

    This costs one small exchange between the hosts, or without their channel a collective and a host sync. The facts
    themselves travel only when their digests differ.
    """
    reports, all_numbers = _compare(grid, facts, numbers, differences.report_of)
    if failures := [f"rank {rank}: {report[_ERROR]}" for rank, report in enumerate(reports) if _ERROR in report]:
        raise ValueError("another rank was given a bad argument. " + "; ".join(failures))
    if reports:
        raise ValueError(f"the ranks disagree on {differences.describe(reports)}. {remedy}")
    return all_numbers


def report_failure(grid: Grid, error: Exception) -> None:
    """Take this rank's part in the others' `require_agreement`, and make it raise."""
    _compare(grid, {_ERROR: str(error)}, (0, 0), dict)


def _compare(
    grid: Grid, facts: Mapping[str, object], numbers: tuple[int, int], report_of: Callable[[Any], object]
) -> tuple[list[Any], list[list[int]]]:
    """Every rank's report, or none if they are all the same; and every rank's numbers."""
    if not network.has_peers(grid):
        return [], [list(numbers)] * grid.world
    digest, history = hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), history_of(grid)
    with history.lock:
        thread = thread_mark(threading.current_thread())
        own = _Summary(digest, *numbers, thread, history.failed, history.splits, history.split_layouts % 2**64)
        gathered = _all_gather(grid, packed := _SUMMARY.pack(*own))
        history.comparisons, history.failed = history.comparisons + 1, False
        if gathered == packed * grid.world:
            return [], [list(numbers)] * grid.world
        summaries = [_Summary(*fields) for fields in _SUMMARY.iter_unpack(gathered)]
        _require_same_thread(grid, summaries)
        _require_same_failures(summaries)
        differ = any(summary.digest != digest for summary in summaries)
        _require_same_splits(summaries, history, quietly=differ)
        reports = _gather_json(grid, report_of(facts)) if differ else []
    return reports, [[summary.first_number, summary.second_number] for summary in summaries]


def _require_same_thread(grid: Grid, summaries: Sequence[_Summary]) -> None:
    """Names may differ, as when one rank runs a server. It is a race only if a rank also has another's caller."""
    if len(callers := {summary.thread for summary in summaries}) == 1:
        return
    current = threading.current_thread()
    runs_other_caller = any(thread_mark(each) in callers - {0} for each in threading.enumerate() if each is not current)
    names, races = zip(*_gather_json(grid, [current.name, runs_other_caller]), strict=True)
    if any(races):
        raise ValueError(
            f"the ranks disagree on the thread ({differences.by_holder(names)}). Threads reach a mesh in any order: "
            "make its calls from one thread, or give each thread a mesh with process groups of its own"
        )


def _require_same_failures(summaries: Sequence[_Summary]) -> None:
    failed = [rank for rank, summary in enumerate(summaries) if summary.failed]
    if 0 < len(failed) < len(summaries):
        raise RuntimeError(
            f"the previous call failed on ranks {failed} only, so the others' results of it may hold NaN. "
            "Every rank must start that step again"
        )


def _require_same_splits(summaries: Sequence[_Summary], history: History, quietly: bool) -> None:
    """Ranks that have split as often must have used the same layouts. A prefetching rank may be ahead."""
    if len({summary.splits for summary in summaries}) > 1:
        return
    if ranks := [rank for rank, each in enumerate(summaries) if each.split_layouts != summaries[0].split_layouts]:
        history.splits = history.split_layouts = 0
        if not quietly:
            raise ValueError(
                f"the ranks disagree on the sharding of an earlier split (ranks {ranks} against rank 0). "
                "Every rank must build its shardings from the same arguments"
            )


def _gather_json(grid: Grid, own: object) -> list[Any]:
    text = json.dumps(own).encode()
    (size,) = max(struct.iter_unpack("<q", _all_gather(grid, struct.pack("<q", len(text)))))
    texts = _all_gather(grid, text.ljust(size))
    return [json.loads(texts[start : start + size]) for start in range(0, len(texts), size)]


def _all_gather(grid: Grid, own: bytes) -> bytes:
    if is_enabled() and (channel := channel_of(grid)):
        return channel.all_gather(own, "the other ranks of its mesh to compare their arguments")
    return transport.all_gather(torch.frombuffer(bytearray(own), dtype=torch.uint8), grid).numpy().tobytes()
