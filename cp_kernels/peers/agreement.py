"""Making sure that all ranks make the same call, before any of them sends a tensor."""

import builtins
import hashlib
import json
import os
import pickle
import struct
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from cp_kernels.ops.graphs import is_capturing
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import has_peers
from cp_kernels.peers import differences
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import Peers, peers_of
from cp_kernels.peers.waiting import Waiting

IN_STEP = (
    "Every rank must make the same calls of the model, run the same layers, and run the same backward. For a call "
    "that not all ranks make, use cp_kernels.unsharded(model)"
)

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False, "": True}
_REPORT_SECONDS = 2.0  # for which a rank that failed waits for the others to hear of it
_COMPARE = "compare their arguments"
_SHARED = "cp_raised_on_all_ranks"


class _Summary(NamedTuple):
    """What a rank sends for each comparison."""

    digest: bytes  # of its facts
    numbers: bytes
    thread: int
    has_error: bool
    failed: bool
    splits: int
    split_layouts: int


_NUMBERS = struct.Struct("<4q")
_SUMMARY = struct.Struct(f"<8s{_NUMBERS.size}sI2?2Q")


class Claim:
    """Facts that all ranks must share, and what to do if they do not. Keep it, and comparing them again is cheap."""

    def __init__(self, facts: Mapping[str, object], remedy: str) -> None:
        self.facts, self.remedy = facts, remedy
        self.digest = hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()


def is_enabled() -> bool:
    value = os.environ.get("CP_KERNELS_CHECK", "")
    if (enabled := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f"CP_KERNELS_CHECK is {value!r}; it must be 0 or 1")
    return enabled


def checks(grid: Grid) -> bool:
    """Return whether calls on this grid compare all arguments. A model's layers do not, since its root has."""
    return grid.checked and has_peers(grid) and is_enabled()


def keeps_step(peers: Peers) -> bool:
    """Return whether a model's layers wait for all hosts before they send. Ask under the lock.

    A rank that has raised, or has taken another branch, is then noticed while no tensor is in flight.
    """
    return is_enabled() and peers.channel is not None


@contextmanager
def collective(
    grid: Grid, call: str, facts: Mapping[str, object] | None = None, remedy: str = IN_STEP
) -> Iterator[None]:
    """Communicate inside. No other thread uses the mesh, and with checks on, all ranks have come to this `call`."""
    if not has_peers(grid):
        yield
        return
    peers = peers_of(grid)
    with peers.lock:
        if not is_capturing() and (checks(grid) or keeps_step(peers)):
            require_agreement(grid, {CALL: call, **(facts or {})}, remedy)
        with Waiting(f"its peers' tensors in {call}"):
            yield


def meet_before(grid: Grid, call: str) -> None:
    """Raise on every rank unless all are about to run `call`, another library's collective. It could not be left."""
    if not has_peers(grid) or is_capturing():
        return
    peers = peers_of(grid)
    with peers.lock:
        if keeps_step(peers):
            try:
                require_agreement(grid, {CALL: call}, IN_STEP)
            except Exception as error:
                vars(error)[_SHARED] = True
                raise


def is_shared(error: BaseException) -> bool:
    """Return whether `meet_before` raised it, so that the other ranks have raised too."""
    return _SHARED in vars(error)


def require_agreement(
    grid: Grid, facts: Mapping[str, object], remedy: str, numbers: Sequence[int] = (0, 0)
) -> list[list[int]]:
    """Raise on every rank unless all have the same facts. Return each rank's `numbers`, up to four, which may differ.

    This costs one small exchange between the hosts. The facts themselves travel only when their digests differ.
    While a CUDA graph is captured the ranks do not meet, as they cannot in its replays.
    """
    if not has_peers(grid) or is_capturing():
        return [list(numbers)] * grid.world
    return compare(peers_of(grid), Claim(facts, remedy), numbers)


def compare(peers: Peers, claim: Claim, numbers: Sequence[int]) -> list[list[int]]:
    """As `require_agreement`."""
    with peers.lock:
        peers.refused = True
        packed = _NUMBERS.pack(*numbers, *[0] * (4 - len(numbers)))
        gathered = _exchange(peers, claim.digest, packed, has_error=False)
        if len(set(gathered)) == 1:
            peers.refused = False
            return [list(numbers)] * len(gathered)
        summaries = [_Summary(*_SUMMARY.unpack(each)) for each in gathered]
        _require_no_error(peers, summaries)
        _require_same_thread(peers, summaries)
        _require_same_failures(summaries)
        differ = any(summary.digest != claim.digest for summary in summaries)
        _require_same_splits(peers, summaries, quietly=differ)
        if differ:
            reports = _gather_json(peers, differences.report_of(claim.facts))
            raise ValueError(f"the ranks disagree on {differences.describe(reports)}. {claim.remedy}")
        peers.refused = False
    return [list(_NUMBERS.unpack(summary.numbers)[: len(numbers)]) for summary in summaries]


def gather_objects(grid: Grid, own: object) -> list[Any]:
    """Return each rank's small object, which is pickled. A comparison must have shown that all ranks are here."""
    all_gather = partial(peers_of(grid).all_gather, what="describe their results")
    return list(map(pickle.loads, _gather_padded(all_gather, pickle.dumps(own))))


def refusal(grid: Grid, message: str) -> ValueError:
    """Return an error that all ranks are about to raise, so that none reports it to the others."""
    if has_peers(grid):
        peers_of(grid).refused = True
    return ValueError(message)


def report_failure(grid: Grid, error: Exception) -> None:
    """Take this rank's part in the others' `require_agreement`, and make that raise a ValueError."""
    if has_peers(grid) and not is_capturing():
        peers = peers_of(grid)
        with peers.lock:
            _report(peers, ["ValueError", "was given a bad argument", str(error)])


def report_abandoned(grid: Grid, error: BaseException | None) -> None:
    """Make the others raise at their next step in a model's forward or backward, which this rank has left.

    They get the error's type if it is Python's own or torch's OutOfMemoryError. A thread tells them, since they may be
    waiting for this rank elsewhere, as in FSDP.
    """
    if not has_peers(grid) or is_capturing():
        return
    peers = peers_of(grid)
    with peers.lock:
        if peers.refused or not keeps_step(peers):
            return
        text = "its backward raised; see its log" if error is None else f"{type(error).__name__}: {error}"

        def report() -> None:
            with suppress(RuntimeError):  # the others are gone
                _report(peers, [type(error).__name__, "failed in the model", text])

        peers.refused, peers.failed = True, False
        peers.reporter = threading.Thread(target=report, name="cp_kernels reporter", daemon=True)
        peers.reporter.start()
        peers.reporter.join(_REPORT_SECONDS)


def _report(peers: Peers, error: list[str]) -> None:
    peers.refused = True
    _exchange(peers, b"", b"", has_error=True)
    _gather_json(peers, error)


def _exchange(peers: Peers, digest: bytes, numbers: bytes, has_error: bool) -> list[bytes]:
    """Return each rank's packed `_Summary`."""
    thread = _thread_mark(threading.current_thread())
    own = _SUMMARY.pack(digest, numbers, thread, has_error, peers.failed, peers.splits, peers.split_layouts % 2**64)
    gathered = peers.all_gather_unlocked(own, _COMPARE)
    peers.comparisons, peers.failed = peers.comparisons + 1, False
    return gathered


def _require_no_error(peers: Peers, summaries: Sequence[_Summary]) -> None:
    if not any(summary.has_error for summary in summaries):
        return
    errors = {rank: error for rank, error in enumerate(_gather_json(peers, None)) if error}
    name, what, _ = next(iter(errors.values()))
    message = f"another rank {what}. " + "; ".join(f"rank {rank}: {text}" for rank, (*_, text) in errors.items())
    kind = torch.OutOfMemoryError if name == "OutOfMemoryError" else getattr(builtins, name, RuntimeError)
    takes_a_message = issubclass(kind, Exception) and not issubclass(kind, UnicodeError | ExceptionGroup)
    raise (kind if takes_a_message else RuntimeError)(message)


def _require_same_thread(peers: Peers, summaries: Sequence[_Summary]) -> None:
    """Raise if threads race: the callers' names differ, and a rank also runs a thread with another's name."""
    if len(callers := {summary.thread for summary in summaries}) == 1:
        return
    current = threading.current_thread()
    runs_other = any(_thread_mark(each) in callers - {0} for each in threading.enumerate() if each is not current)
    names, races = zip(*_gather_json(peers, [current.name, runs_other]), strict=True)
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


def _require_same_splits(peers: Peers, summaries: Sequence[_Summary], quietly: bool) -> None:
    """Raise if ranks that have split as often used different layouts. A prefetching rank may be ahead."""
    if len({summary.splits for summary in summaries}) > 1:
        return
    if ranks := [rank for rank, each in enumerate(summaries) if each.split_layouts != summaries[0].split_layouts]:
        peers.splits = peers.split_layouts = 0
        if not quietly:
            raise ValueError(
                f"the ranks disagree on the sharding of an earlier split (ranks {ranks} against rank 0). "
                "Every rank must build its shardings from the same arguments"
            )


def _gather_json(peers: Peers, own: object) -> list[Any]:
    all_gather = partial(peers.all_gather_unlocked, what=_COMPARE)
    return list(map(json.loads, _gather_padded(all_gather, json.dumps(own).encode())))


def _gather_padded(all_gather: Callable[[bytes], list[bytes]], own: bytes) -> list[bytes]:
    """Return each rank's bytes, padded with spaces to the longest."""
    size = max(map(int.from_bytes, all_gather(len(own).to_bytes(8))))
    return all_gather(own.ljust(size))


def _thread_mark(thread: threading.Thread) -> int:
    """Return a number that ranks share for threads of one name: 0 for the main thread and for autograd's."""
    if thread is threading.main_thread() or thread.name.startswith("Dummy-"):
        return 0
    return zlib.crc32(thread.name.encode()) or 1
