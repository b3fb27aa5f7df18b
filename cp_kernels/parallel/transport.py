"""The only code that sends anything.

It keeps to NCCL's rules on every backend: no tags, point-to-point messages only in batches, no empty message, and
buffers held until their batch is waited for. Tensors on a device that the backend cannot read go through one that
it can, which is how several ranks share one GPU over gloo.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import ReduceScatterOptions, _resolve_process_group

from cp_kernels.parallel.mesh import Grid

Message = tuple[int, Tensor]  # (the peer's rank in the group, a contiguous tensor)

_wires: WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, torch.device]] = WeakKeyDictionary()


class Transfer(NamedTuple):
    """Messages in flight."""

    works: Sequence[dist.Work]
    sent: Sequence[Tensor]  # held, so that their memory is not reused
    arrivals: Sequence[tuple[Tensor, Tensor]]  # (where it is wanted, where it lands)

    def wait(self) -> None:
        """Once only. With NCCL it is the current stream that waits, not the host."""
        for work in self.works:
            work.wait()
        for wanted, landed in self.arrivals:
            if wanted is not landed:
                wanted.copy_(landed)


class Group:
    """A process group, for tensors on one device. All of its ranks make their first `Group` together."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.group = _resolve_process_group(name)  # type: ignore[arg-type]
        self.size, self.rank = self.group.size(), self.group.rank()
        wires = _wires.setdefault(self.group, {})
        if device not in wires:
            wire = _wire_device(self.group, device)
            # NCCL's first call on a group needs every rank, and a ring's first batch may involve only some.
            dist.all_reduce(torch.zeros(1, device=wire), group=self.group)
            wires[device] = wire
        self.wire = wires[device]

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        """Post one batch. Messages between two ranks pair up in the order given."""
        sent = [(peer, tensor.to(self.wire)) for peer, tensor in sends if tensor.numel()]
        arrivals = [(peer, tensor, self._landing(tensor)) for peer, tensor in receives if tensor.numel()]
        batch = [dist.P2POp(dist.irecv, landed, group=self.group, group_peer=peer) for peer, _, landed in arrivals]
        batch += [dist.P2POp(dist.isend, tensor, group=self.group, group_peer=peer) for peer, tensor in sent]
        with current_device(self.wire):
            works = dist.batch_isend_irecv(batch) if batch else []
        return Transfer(works, [tensor for _, tensor in sent], [(wanted, landed) for _, wanted, landed in arrivals])

    def all_to_all(self, send: Tensor, send_sizes: list[int], receive: Tensor, receive_sizes: list[int]) -> Transfer:
        sent, landed = send.to(self.wire), self._landing(receive)
        work = dist.all_to_all_single(landed, sent, receive_sizes, send_sizes, group=self.group, async_op=True)
        return Transfer([work], [sent], [(receive, landed)])

    def all_reduce(self, tensor: Tensor) -> None:
        total = tensor.to(self.wire).contiguous()
        dist.all_reduce(total, group=self.group)
        if total is not tensor:
            tensor.copy_(total)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """(size, *shape) from a tensor of one shape on every rank."""
        sent = tensor.to(self.wire).contiguous().view(-1).view(torch.uint8)  # gloo lacks some dtypes
        gathered = sent.new_empty(self.size * sent.numel())
        self.group._allgather_base(gathered, sent).wait()
        return gathered.view(tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """The sum over the ranks of their `parts[self.rank]`."""
        sent = parts.to(self.wire).contiguous().view(-1)
        total = sent.new_empty(sent.numel() // self.size)
        self.group._reduce_scatter_base(total, sent, ReduceScatterOptions()).wait()
        return total.view(parts.shape[1:]).to(parts.device)

    def _landing(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self.wire else torch.empty_like(tensor, device=self.wire)


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """NCCL posts a batch on the current device, and CPU tensors travel through that one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _wire_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    backends = dict(entry.split(":") for entry in str(dist.get_backend_config(group)).split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device
    if "cpu" in backends:
        return torch.device("cpu")  # gloo's send reads host memory only
    return group.bound_device_id or torch.device(next(iter(backends)), torch.accelerator.current_device_index())


def _groups(grid: Grid, tensor: Tensor) -> list[Group]:
    """Ulysses, then the ring. Going through both reaches every rank with no third group to create."""
    return [Group(name, tensor.device) for name in (grid.ulysses_group, grid.ring_group) if name and tensor.numel()]


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """Backends round after each addition, so 16-bit tensors are summed in fp32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def all_reduce(tensor: Tensor, grid: Grid) -> None:
    """Sum over all ranks, in place."""
    for group in _groups(grid, tensor):
        group.all_reduce(tensor)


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
