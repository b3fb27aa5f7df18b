"""What this rank has done on a mesh, which the ranks compare along with each call."""

import threading
import zlib
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch.distributed as dist

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.transport import group_of

# By a group, so that it ends with the group: names are used again after destroy_process_group.
_histories: WeakKeyDictionary[dist.ProcessGroup, dict[str, "History"]] = WeakKeyDictionary()


@dataclass
class History:
    lock: threading.RLock = field(default_factory=threading.RLock)  # held from a call's check to its last message
    comparisons: int = 0  # the same on all ranks, so it names a call
    failed: bool = False  # a pass raised since the last comparison
    # `split` cannot wait for the others: data loaders' workers call it, and so does code on one rank alone.
    splits: int = 0
    split_layouts: int = 0  # the sum of their digests
    model_caller: threading.Thread | None = None  # inside a model, whose layers do not check


def history_of(grid: Grid) -> History:
    known = _histories.setdefault(group_of(grid.ring_group or grid.ulysses_group), {})
    return known.get(grid.ulysses_group) or known.setdefault(grid.ulysses_group, History())


def thread_mark(thread: threading.Thread) -> int:
    """The same on all ranks for threads that a script starts alike. 0 for the main thread and for autograd's."""
    if thread is threading.main_thread() or thread.name.startswith("Dummy-"):
        return 0
    return zlib.crc32(thread.name.encode()) or 1
