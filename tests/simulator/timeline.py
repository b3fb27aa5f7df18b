"""The order of a rank's streams, and the faults that a real GPU would show only now and then.

Kernels run at once, on the host. What a GPU would guarantee is kept beside them in vector clocks: a stream's clock
holds, for each stream, the last kernel there that is sure to have ended. torch's own sanitizer takes a whole storage
as one location, so it would refuse a buffer whose parts are used by different streams.
"""

import threading
import traceback
import weakref
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.simulator import driver
from tests.simulator.memory import Allocation, Memory, Region


class GpuFault(AssertionError):
    """On a GPU this would be a race, an illegal access or a stall."""


class Launch(NamedTuple):
    kernel: str  # such as "aten::add.Tensor", "triton::merge_kernel", "cuda::cp_copy" or "nccl::send"
    stream: tuple  # (GPU, id)
    strides: dict  # of its tensor arguments, by name


class Graph:
    """A replay runs the captured kernels and messages again, and none of the Python around them."""

    def __init__(self, stream):
        self.stream, self.origin, self.streams = stream, None, set()
        self.kernels, self.pool = [], []

    def replay(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for repeat in self.kernels:
                repeat()
        torch.cuda.synchronize()


class Timeline:
    def __init__(self):
        self.launches, self.host_syncs, self.faults = [], [], []
        self.recorded_bytes = 0  # that `record_stream` has kept from the allocator
        self.memory, self.graph = Memory(), None  # the one that is being captured
        self._clocks, self._host_clock, self._events = defaultdict(dict), {}, {}
        self._owners = {}  # allocations, by their storage
        self._downloads = []  # (stream, time, a function that writes the host's tensor)
        self._syncs_refused_in = None

    def fault(self, message):
        """Kept, not raised: torch's callbacks cannot raise, and the code under test may catch what is."""
        where = "".join(line for line in traceback.format_stack(limit=40) if "/tests/simulator/" not in line)
        self.faults.append(f"{message}\n{where}")

    def check(self):
        """Raise the first fault since the last check."""
        faults, self.faults = self.faults, []
        if faults:
            raise GpuFault(faults[0])

    @contextmanager
    def recording(self):
        """Yields a list that gets the launches inside."""
        first, launches = len(self.launches), []
        yield launches
        launches += self.launches[first:]

    @contextmanager
    def without_host_syncs(self, what="a warm call"):
        outer, self._syncs_refused_in = self._syncs_refused_in, what
        try:
            yield
        finally:
            self._syncs_refused_in = outer

    @contextmanager
    def capture(self):
        """As `torch.cuda.graph`, but the kernels also run now. Yields the `Graph`.

        The rules are those of "CUDA Graphs" in torch's notes on CUDA semantics, and of NCCL's user guide.
        """
        torch.cuda.synchronize()
        self.graph = graph = Graph(torch.cuda.Stream())
        try:
            with torch.cuda.stream(graph.stream), self.without_host_syncs("a graph's capture"):
                graph.origin = driver.current_stream()
                self.launch("the capture's start", graph.origin)
                yield graph
        finally:
            self.graph = None
        if any(self._clocks[each][each] > self._clocks[graph.origin].get(each, 0) for each in graph.streams):
            self.fault("a capture ends before its stream has waited for another that joined it")
        torch.cuda.synchronize()

    def captured(self, repeat):
        """`repeat` does a kernel's work again, on the same memory."""
        if self.graph is not None:
            self.graph.kernels.append(repeat)

    def launch(self, kernel, stream, reads=(), writes=(), strides=None):
        """Add a kernel that touches these regions. Returns its time."""
        clock = self._clocks[stream]
        _advance(clock, self._host_clock)
        clock[stream] = time = clock.get(stream, 0) + 1
        if self.graph is not None:
            self.graph.streams.add(stream)
            if self.graph.origin not in clock:
                self.fault(f"{kernel} runs during a capture, on a stream that has not joined it")
        self.launches.append(Launch(kernel, stream, strides or {}))
        for regions, writing in ((reads, False), (writes, True)):
            for region in regions:
                allocation = self.memory.find(region.start)
                if allocation is None or region.stop > allocation.stop:
                    self.fault(f"{kernel} touches memory that is freed, or out of bounds")
                elif allocation.stream[0] != stream[0]:
                    self.fault(f"{kernel} runs on GPU {stream[0]}, and touches memory of GPU {allocation.stream[0]}")
                else:
                    self._check_order(kernel, stream, allocation, region, writing)
                    allocation.accesses.setdefault(stream, {})[region, writing] = time, kernel
        return time

    def launch_on(self, kernel, stream, reads=(), writes=(), strides=None):
        """The same, from tensors."""
        reads, writes = ([Region.of(x) for x in tensors if x.numel()] for tensors in (reads, writes))
        return self.launch(kernel, stream, reads, writes, strides)

    def _check_order(self, kernel, stream, allocation, region, writing):
        for (other_region, other_writing), other in self._unfinished(allocation, stream):
            if (writing or other_writing) and (region.mask(allocation) & other_region.mask(allocation)).any():
                does, did = ("writes" if each else "reads" for each in (writing, other_writing))
                return self.fault(f"{kernel} {does} what {other} {did} on another stream, and has not waited for it")
        return None

    def _unfinished(self, allocation, stream, ignored=()):
        """The accesses of other streams that this one has not waited for."""
        clock = self._clocks[stream]
        for other, accesses in allocation.accesses.items():
            if other != stream and other not in ignored:
                ended = max(clock.get(other, 0), self._host_clock.get(other, 0))
                yield from ((access, kernel) for access, (time, kernel) in accesses.items() if time > ended)

    def allocate(self, storage, stream):
        """Track a kernel's result, unless it is tracked already or an alias of something that is."""
        key, start = storage._cdata, storage.data_ptr()
        if key in self._owners and self._owners[key].start != start:  # it was resized
            self._free(key)
        if storage.nbytes() and self.memory.find(start) is None:
            self._owners[key] = Allocation(start, start + storage.nbytes(), stream, threading.get_ident())
            if self.graph is not None:
                self.graph.pool.append(storage)
            self.memory.add(self._owners[key])
            weakref.finalize(storage, self._free, key).atexit = False

    def _free(self, key):
        if allocation := self._owners.pop(key, None):
            self.memory.remove(allocation)
            for _, kernel in self._unfinished(allocation, allocation.stream, ignored=allocation.recorded):
                return self.fault(f"a tensor is freed while {kernel} may still use it on another stream")
        return None

    def made_by_this_thread(self):
        """The live allocations that Inductor's warm-up would have taken from a graph's pool."""
        return {each for each in self._owners.values() if each.thread == threading.get_ident()}

    def owner_of(self, tensor):
        """None for an alias in a storage of its own, which the caching allocator does not know."""
        return self._owners.get(tensor.untyped_storage()._cdata)

    def record_stream(self, tensor, stream):
        if allocation := self.owner_of(tensor):
            allocation.recorded.add(stream)
            self.recorded_bytes += tensor.nbytes

    def download(self, stream, time, write):
        """`write` fills a tensor of the host, once the host has waited for that kernel."""
        self._downloads.append((stream, time, write))

    def clock_of(self, stream):
        return dict(self._clocks[stream])

    def wait(self, stream, clock):
        _advance(self._clocks[stream], clock)

    def synchronize(self, cause, clock):
        """The host waits."""
        self.host_syncs.append(cause)
        if self._syncs_refused_in:
            self.fault(f"{cause} makes the host wait for the GPU in {self._syncs_refused_in}")
        _advance(self._host_clock, clock)
        downloads, self._downloads = self._downloads, []
        for stream, time, write in downloads:
            if time <= self._host_clock.get(stream, 0):
                write()
            else:
                self.download(stream, time, write)

    def synchronize_current(self, cause, gpu):
        self.synchronize(cause, self.clock_of(driver.current_stream(gpu)))

    # What device.cpp calls.

    def record_event(self, event, *stream):
        self._events[event] = self.clock_of(stream)

    def wait_event(self, event, *stream):
        self.wait(stream, self._events[event])

    def synchronize_event(self, event):
        self.synchronize("Event.synchronize", self._events[event])

    def synchronize_stream(self, *stream):
        self.synchronize("Stream.synchronize", self.clock_of(stream))

    def synchronize_device(self, gpu):
        ends = {stream: clock.get(stream, 0) for stream, clock in self._clocks.items() if stream[0] == gpu}
        self.synchronize("torch.cuda.synchronize", ends)


def _advance(clock, other):
    for stream, time in other.items():
        if time > clock.get(stream, 0):
            clock[stream] = time


TIMELINE = Timeline()  # a process is one rank
