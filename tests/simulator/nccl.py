"""The backend "nccl": gloo moves the bytes, and the timeline gets the streams that torch's NCCL backend uses.

An asynchronous operation runs on its group's own stream, after all that the current stream holds. Its results arrive
only when it is waited for. Where torch's two implementations differ, this takes the stricter: as in torch 2.16, a group
has one GPU, and only an operation's inputs are kept alive; as in 2.13, messages count as calls of `record_stream`.
"""

import ctypes
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map_only

from tests.simulator import driver
from tests.simulator.aten import on_the_host, tensors_in
from tests.simulator.timeline import TIMELINE

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_MESSAGES = ("send", "recv_")
_alive = []  # torch holds only the C++ halves of backends and works


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream, self._timeout = is_high_priority_stream, timedelta(minutes=10)

    options, supports_splitting = None, True

    def __init__(self, store, rank, size, options, device=None):
        if parent := getattr(options, "split_from", None):
            parent.perform_nocolor_split(device)
        super().__init__(store, rank, size, timeout=options._timeout)
        self.options, self.stream, self._store = options, None, store
        self.on_host = dist.ProcessGroup(store, rank, size)
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        _alive.append(self)

    def perform_nocolor_split(self, device):
        """Every rank of a parent takes part in each split, member or not."""
        self.barrier().wait()

    def split(self, store, ranks, options):
        self.perform_nocolor_split(None)
        return ProcessGroupNCCL(store, ranks.index(self.rank()), len(ranks), options)

    def connect(self, gpu, is_message):
        """A group's first operation makes its communicator, with all ranks, each on a GPU of its own."""
        if self.stream is None:
            if TIMELINE.graph is not None:
                TIMELINE.fault("a communicator is made during a capture")
            if is_message:
                TIMELINE.fault("a group's first operation is a message, which needs all of its ranks to take part")
            self._store.set(f"GPU {self.rank()}", str(gpu))
            gpus = [int(self._store.get(f"GPU {rank}")) for rank in range(self.size())]
            if len(set(gpus)) < len(gpus):
                raise dist.DistBackendError(f"Duplicate GPU detected: the ranks are on {gpus}")
            self.stream = gpu, torch.cuda.Stream(gpu).stream_id
        if gpu != self.stream[0]:
            raise dist.DistBackendError(f"this group's communicator is on GPU {self.stream[0]}, not {gpu}")


class Work(dist.Work):
    def __init__(self, on_host, stream, arrivals, held):
        super().__init__()
        self._on_host, self._gpu, self._clock = on_host, stream[0], TIMELINE.clock_of(stream)
        self._arrivals, self._held = arrivals, held
        _alive.append(self)

    def wait(self, timeout=None):
        """The current stream waits. Here the host does too, for the bytes, but the timeline does not count that."""
        TIMELINE.captured(lambda: self.repeated.wait())
        if self._on_host is not None:
            self._on_host.wait()
        for allocation, address, staged in self._arrivals:
            if TIMELINE.memory.find(address) is allocation:  # or it was freed, which is a fault already
                ctypes.memmove(address, staged.data_ptr(), staged.nbytes)
        TIMELINE.wait(driver.current_stream(self._gpu), self._clock)
        self._on_host, self._arrivals, self._held = None, [], []
        return True

    def get_future(self):
        results, future = self._held, torch.futures.Future()
        self.wait()
        future.set_result(results)
        return future


def install():
    """The result must be kept alive."""
    distributed_c10d._NCCL_AVAILABLE, distributed_c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL2 = ProcessGroupNCCL
    torch.cuda.nccl.version = lambda: (2, 29, 7)
    library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(op, partial(_operation, op), "CUDA")
    return library


def _work_of(posted):
    return dist.Work.unbox(posted[-1] if isinstance(posted, tuple) else posted)


def _operation(op, *values):
    name, schema = op._opname, op._schema
    arguments = dict(zip((argument.name for argument in schema.arguments), values, strict=False))
    backend = dist.ProcessGroup.unbox(arguments["process_group"])._get_backend(torch.device("cuda"))
    # Every op takes its results first, and then its inputs unless it works in place.
    first, *inputs = (tensors_in(value) for value in values[:2])
    tensors, is_message = tensors_in(values), name in _MESSAGES
    written, read = [] if name == "send" else first, [] if name == "recv_" else inputs[0] or first
    gpu = tensors[0].get_device()
    if not all(x.get_device() == gpu and x.is_contiguous() for x in tensors):
        raise ValueError(f"{name} needs contiguous tensors on one GPU")

    with on_the_host(tensors):
        staged = {id(x): x.clone() for x in tensors}
    on_host = tree_map_only(torch.Tensor, lambda x: staged[id(x)], arguments)
    stream = current = driver.current_stream(gpu)
    if isinstance(backend, ProcessGroupNCCL):
        on_host["process_group"] = backend.on_host.boxed()
        backend.connect(gpu, is_message)
        if is_message and gpu != torch.cuda.current_device():
            TIMELINE.fault(f"a batch of messages on GPU {gpu} is posted while another GPU is current")
        if arguments.get("async_op", True):
            stream = backend.stream
            TIMELINE.wait(stream, TIMELINE.clock_of(current))
    elif is_message:
        raise RuntimeError("gloo's messages take only CPU tensors")
    posted = op.redispatch(_CPU_KEYS, *on_host.values())

    TIMELINE.launch_on(f"nccl::{name}", stream, read, written)
    if is_message:
        TIMELINE.recorded_bytes += sum(x.nbytes for x in tensors if TIMELINE.owner_of(x))
    arrivals = [(TIMELINE.memory.find(x.data_ptr()), x.data_ptr(), staged[id(x)]) for x in written if x.numel()]
    on_host_work = _work_of(posted)
    work = Work(on_host_work, stream, arrivals, held=read)
    TIMELINE.captured(lambda: setattr(work, "repeated", _work_of(_operation(op, *values))))
    if stream == current or name == "barrier":
        work.wait()
    if name == "barrier":
        TIMELINE.synchronize_current("a barrier", gpu)
    return (values[0], work.boxed()) if len(schema.returns) == 2 else work.boxed()
