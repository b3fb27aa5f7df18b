"""The only code that sends anything.

It keeps to NCCL's rules on every backend: no tags, point-to-point messages only in batches, no empty message, and
buffers held until their batch is waited for. Tensors on a device that the backend cannot read go through one that
it can, which is how several ranks share one GPU over gloo.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.dlpack import to_dlpack

from cp_kernels.ops.graphs import WARM_UP, refuse_capture
from cp_kernels.parallel import compat
from cp_kernels.parallel.mesh import Grid

Message = tuple[int, Tensor]  # (the peer's rank in the group, a contiguous tensor)

_wires: WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, torch.device]] = WeakKeyDictionary()
_gpus: WeakKeyDictionary[dist.ProcessGroup, torch.device] = WeakKeyDictionary()  # this rank's, in each group
_side_streams: dict[torch.device, torch.cuda.Stream] = {}


class Work(Protocol):
    def wait(self) -> object: ...


class Transfer(NamedTuple):
    """Messages in flight."""

    works: Sequence[Work]
    sent: Sequence[Tensor]  # held, so that their memory is not reused
    arrivals: Sequence[tuple[Tensor, Tensor]]  # (where it is wanted, where it lands)
    on_stream: bool = False  # it is the current stream that waits, not the host

    def wait(self) -> None:
        """Once only."""
        for work in self.works:
            work.wait()
        for wanted, landed in self.arrivals:
            if wanted is not landed:
                wanted.copy_(landed)

    def abandon(self) -> None:
        """Instead of `wait`, after a failure. The stream's next use of the buffers' memory must still come later.

        Nothing else sees to that: in torch 2.16, NCCL neither holds a receive buffer nor calls `record_stream`.
        """
        if self.on_stream:
            self.wait()


class Transport(Protocol):
    """What the ring and Ulysses need of their ranks' network. Benchmarks and tests hand in their own."""

    rank: int

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        """Post one batch. Messages between two ranks pair up in the order given."""

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        """Of 1-D bytes."""


def group_of(name: str) -> dist.ProcessGroup:
    if (group := compat.find_group(name)) is None:
        raise RuntimeError(
            f"this rank has no process group {name!r}: it was destroyed, or the sharding or model that names it was "
            "not built on this rank. Build those on every rank, rather than sending them"
        )
    return group


class GroupTransport:
    """A process group, for tensors on one device. All of its ranks make their first one together."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._group = name, ref(group_of(name))  # a program that is kept must not keep its group
        self._messages: dict[tuple[Callable[..., Any], int], dict[str, Any]] = {}
        self.size, self.rank = self.group.size(), self.group.rank()
        wires = _wires.setdefault(self.group, {})
        if device not in wires:
            refuse_capture("a process group's first operation", WARM_UP)
            wire = _wire_device(self.group, device)
            # NCCL's first call on a group needs every rank, and a ring's first batch may involve only some.
            dist.all_reduce(torch.zeros(1, device=wire), group=self.group)
            wires[device] = wire
        self.wire = wires[device]
        self._on_stream = self.wire.type == "cuda"
        if self.wire != device:
            refuse_capture(f"{device.type} tensors that travel as {self.wire.type} ones", "use NCCL and GPU tensors")

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group() or group_of(self._name)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        group, batch, sent, arrivals = self.group, [], [], []
        is_tracked = self._on_stream and torch.cuda.get_allocator_backend() == "native"
        for post, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in messages:
                if not tensor.numel():
                    continue
                if post is dist.isend:
                    sent.append(wired := tensor.to(self.wire))
                else:
                    arrivals.append((tensor, wired := self._landing(tensor)))
                batch.append(self._message(post, peer, untracked(wired) if is_tracked else wired, group))
        if batch and self._on_stream and self.wire.index != torch.cuda.current_device():
            with torch.cuda.device(self.wire):  # NCCL posts a batch on the current GPU
                return Transfer(dist.batch_isend_irecv(batch), sent, arrivals, True)
        return Transfer(dist.batch_isend_irecv(batch) if batch else [], sent, arrivals, self._on_stream)

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        sent, landed = send.to(self.wire), self._landing(receive)
        work = compat.start_all_to_all(self.group, landed, sent, receive_sizes, send_sizes)
        return Transfer([work], [sent], [(receive, landed)], self._on_stream)

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        total = tensor.to(self.wire).contiguous()
        dist.all_reduce(total, op=op, group=self.group)
        if total is not tensor:
            tensor.copy_(total)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """(size, *shape) from a tensor of one shape on every rank."""
        sent = tensor.to(self.wire).contiguous().view(-1).view(torch.uint8)  # gloo lacks some dtypes
        gathered = sent.new_empty(self.size * sent.numel())
        compat.all_gather(self.group, gathered, sent)
        return gathered.view(tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """The sum over the ranks of their `parts[self.rank]`."""
        sent = parts.to(self.wire).contiguous().view(-1)
        total = sent.new_empty(sent.numel() // self.size)
        compat.reduce_scatter(self.group, total, sent)
        return total.view(parts.shape[1:]).to(parts.device)

    def _message(self, post: Callable[..., Any], peer: int, tensor: Tensor, group: dist.ProcessGroup) -> dist.P2POp:
        """Making a `P2POp` takes as long as posting it, so each is a copy of the first for that peer."""
        if (post, peer) not in self._messages:
            first = dist.P2POp(post, tensor, group=group, group_peer=peer)
            self._messages[post, peer] = vars(first) | {"tensor": None, "group": None}
        message = object.__new__(dist.P2POp)
        vars(message).update(self._messages[post, peer], tensor=tensor, group=group)
        return message

    def _landing(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self.wire else torch.empty_like(tensor, device=self.wire)


def untracked(tensor: Tensor) -> Tensor:
    """The same memory, in a storage that the caching allocator does not own.

    The older of torch's NCCL backends marks a message's tensor with `record_stream`. A freed one is then unusable until
    the GPU has passed the transfer, so a host that runs ahead by n layers would reserve n times the buffers. The
    allocator skips storages that are not its own. Holding each buffer until the stream has waited is as safe.
    This needs torch's default allocator: `cudaMallocAsync` tracks such aliases too.
    """
    return torch.from_dlpack(to_dlpack(tensor.detach()))


def use_gpu(grid: Grid, device: torch.device) -> None:
    """Name the device of this rank's tensors, before the mesh first carries CPU tensors. It sends nothing.

    On NCCL alone, CPU tensors travel through a GPU. A script need not make its GPU the current one, so that is only
    the last resort. A group that has carried a GPU's tensors knows it already.
    """
    for name in (grid.ulysses_group, grid.ring_group):
        if name and device.type not in ("cpu", "meta"):
            _gpus.setdefault(group_of(name), device)


def _wire_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    backends = dict(entry.split(":") for entry in str(dist.get_backend_config(group)).split(","))
    if backends.get(device.type, "gloo") != "gloo":
        if device.type != "cpu":
            _gpus.setdefault(group, device)
        return device
    if "cpu" in backends:
        return torch.device("cpu")  # gloo's send reads host memory only
    gpu = _gpus.get(group) or group.bound_device_id
    return gpu or torch.device(next(iter(backends)), torch.accelerator.current_device_index())


def _groups(grid: Grid, tensor: Tensor) -> list[GroupTransport]:
    """Ulysses, then the ring. Going through both reaches every rank with no third group to create."""
    return [
        GroupTransport(name, tensor.device) for name in (grid.ulysses_group, grid.ring_group) if name and tensor.numel()
    ]


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """Backends round after each addition, so 16-bit tensors are summed in fp32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def all_reduce(tensor: Tensor, grid: Grid, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
    """Over all ranks, in place."""
    for group in _groups(grid, tensor):
        group.all_reduce(tensor, op)


def start_all_reduce(flat: Tensor, grid: Grid) -> Transfer:
    """Start to sum a contiguous 1-D tensor over all ranks, in place, while the current stream goes on.

    A mesh of two dims sends as many bytes as one group would: the ring sums only this rank's part of Ulysses' sum.
    """
    first, *second = _groups(grid, flat)
    if not second:
        total = flat.to(first.wire)
        return Transfer([dist.all_reduce(total, group=first.group, async_op=True)], [total], [(flat, total)])
    with beside_current_stream(flat.device) as work:
        padding = -len(flat) % first.size
        part = first.reduce_scatter((pad(flat, (0, padding)) if padding else flat).view(first.size, -1))
        second[0].all_reduce(part)
        flat.copy_(first.all_gather(part).flatten()[: len(flat)])
    return Transfer(work, [flat], [])


@contextmanager
def beside_current_stream(device: torch.device) -> Iterator[list[Work]]:
    """On a GPU, the work inside follows the current stream's on a side stream. Yields what to wait for afterwards."""
    if device.type != "cuda":
        yield []
        return
    if device not in _side_streams:
        _side_streams[device] = torch.cuda.Stream(device, priority=-1)
    side, done = _side_streams[device], torch.cuda.Event()
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        yield [_EventWork(done, device)]
        done.record(side)


class _EventWork(NamedTuple):
    event: torch.cuda.Event
    device: torch.device

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).wait_event(self.event)


def all_gather(tensor: Tensor, grid: Grid) -> Tensor:
    """(world, *shape), in rank order."""
    shape = (grid.world, *tensor.shape)
    for group in _groups(grid, tensor):
        tensor = group.all_gather(tensor)
    return tensor.reshape(shape)


def reduce_scatter(parts: Tensor, grid: Grid) -> Tensor:
    """The sum over all ranks of their `parts[grid.rank]`."""
    shape = parts.shape[1:]
    for group in reversed(_groups(grid, parts)):
        parts = group.reduce_scatter(parts.reshape(group.size, -1))
    return parts.reshape(shape)
