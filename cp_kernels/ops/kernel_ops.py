"""What the Triton, CUDA and C++ operations share: the checks that their kernels rely on, and the copy jobs."""

from abc import abstractmethod
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from cp_kernels.ops.contract import MAX_TENSORS, FusedOps
from cp_kernels.ops.copy_jobs import CopyJobs, geometries_of, packing_jobs, pair_jobs
from cp_kernels.plan.pieces import MAX_TERMS, Packing

SLOTS = 2 * MAX_TENSORS  # `kSlots` in csrc/api.h
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Dtype` there
_DEVICE = attrgetter("device")


class KernelOps(FusedOps):
    """Kernels get bare addresses, so a wrong shape, dtype or device that reached them would corrupt memory."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor) -> None:
        rows = _common_shape(outs, new_out)[:3]
        if len(lses) != len(outs):
            raise ValueError(f"each out needs one lse, but got {len(outs)} outs and {len(lses)} lses")
        for each in (*lses, new_lse):
            if each.shape != rows or each.dtype != torch.float32:
                raise ValueError(f"each lse must be {tuple(rows)} in fp32, but got {tuple(each.shape)} in {each.dtype}")
        self._launch_merge(outs, lses, new_out, new_lse, self._common_device((*outs, *lses, new_out, new_lse)))

    def accumulate(self, terms: Sequence[Tensor], result: Tensor) -> None:
        _common_shape(terms, result)
        self._launch_accumulate(terms, result, self._common_device((*terms, result)))

    def pack(self, tensors: Sequence[Tensor], packing: Packing, buffer: Tensor) -> None:
        slots = (*tensors, buffer)
        self._run(packing_jobs(packing, geometries_of(slots), False), slots)

    def unpack(self, buffer: Tensor, packing: Packing, tensors: Sequence[Tensor]) -> None:
        slots = (*tensors, buffer)
        self._run(packing_jobs(packing, geometries_of(slots), True), slots)

    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        slots = (*sources, *targets)
        self._run(pair_jobs(geometries_of(slots)), slots)

    def _run(self, jobs: CopyJobs, slots: Sequence[Tensor]) -> None:
        if len(slots) > SLOTS:
            raise ValueError(f"one launch takes at most {SLOTS} tensors, but got {len(slots)}")
        if jobs.tiles:
            addresses = [tensor.data_ptr() for tensor in slots] + [0] * (SLOTS - len(slots))
            self._launch_copy(jobs.rows.on(self._common_device(slots)), addresses, jobs.tiles)

    def _common_device(self, tensors: Sequence[Tensor]) -> torch.device:
        devices = list(map(_DEVICE, tensors))
        if devices.count(devices[0]) != len(devices) or devices[0].type != self._device_type:
            got = ", ".join(map(str, devices))
            raise ValueError(f"ops={self.name!r} needs all tensors on one {self._device_type} device, but got {got}")
        return devices[0]

    @abstractmethod
    def _launch_merge(
        self, outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor, device: torch.device
    ) -> None: ...

    @abstractmethod
    def _launch_accumulate(self, terms: Sequence[Tensor], result: Tensor, device: torch.device) -> None: ...

    @abstractmethod
    def _launch_copy(self, jobs: Tensor, addresses: Sequence[int], tiles: int) -> None: ...


def _common_shape(terms: Sequence[Tensor], result: Tensor) -> torch.Size:
    if not 1 <= len(terms) <= MAX_TERMS:
        raise ValueError(f"one launch takes 1 to {MAX_TERMS} terms, but got {len(terms)}")
    tensors, shape = (*terms, result), result.shape
    for tensor in tensors:
        if len(shape) != 4 or tensor.shape != shape or tensor.dtype not in DTYPES:
            got = ", ".join(f"{tuple(each.shape)} in {each.dtype}" for each in tensors)
            raise ValueError(f"the tensors must have one 4-D shape and be fp32, fp16 or bf16, but got {got}")
    return shape
