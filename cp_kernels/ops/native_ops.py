"""The fused operations in C++ and in CUDA: two libraries with the one C interface of csrc/api.h."""

import ctypes
import os
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from cp_kernels.ops.compat import current_stream
from cp_kernels.ops.contract import Unavailable
from cp_kernels.ops.kernel_ops import DTYPES, SLOTS, KernelOps
from cp_kernels.plan.pieces import MAX_TERMS

_FOLDER = Path(__file__).parent
_INTERFACE_VERSION = 3
_REINSTALL = "reinstall cp-kernels with `pip install --force-reinstall --no-deps --no-cache-dir`"

# The structs of csrc/api.h. Packing them is several times faster than filling a ctypes.Structure.
# A sum has a format for each number of terms, which pads its arrays to their full length.
_ACCUMULATE = {n: struct.Struct("5q" + "Pq4q" * (1 + n) + "48x" * (MAX_TERMS - n)) for n in range(1, MAX_TERMS + 1)}
_MERGE = {n: struct.Struct(outs.format + "P3q" * (1 + n) + "32x" * (MAX_TERMS - n)) for n, outs in _ACCUMULATE.items()}
_COPY = struct.Struct(f"Pqq{SLOTS}P")

_Entry = Callable[[bytes, int, int], bytes | None]  # (arguments, threads, stream) -> error
_IMPORTING_PROCESS = os.getpid()


class NativeOps(KernelOps):
    def __init__(self, device_type: str, library: ctypes.CDLL) -> None:
        super().__init__(device_type)
        self._library = library

    def _launch_merge(
        self, outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor, device: torch.device
    ) -> None:
        fields = _accumulate_fields(outs, new_out)
        for lse in (new_lse, *lses):
            fields += (lse.data_ptr(), *lse.stride())
        self._call(self._library.cp_merge, _MERGE[len(outs)].pack(*fields), device)

    def _launch_accumulate(self, terms: Sequence[Tensor], result: Tensor, device: torch.device) -> None:
        fields = _accumulate_fields(terms, result)
        self._call(self._library.cp_accumulate, _ACCUMULATE[len(terms)].pack(*fields), device)

    def _launch_copy(self, jobs: Tensor, addresses: Sequence[int], tiles: int) -> None:
        self._call(self._library.cp_copy, _COPY.pack(jobs.data_ptr(), jobs.shape[0], tiles, *addresses), jobs.device)

    @abstractmethod
    def _call(self, entry: _Entry, arguments: bytes, device: torch.device) -> None: ...


class CppOps(NativeOps):
    name = "cpp"

    def _call(self, entry: _Entry, arguments: bytes, device: torch.device) -> None:
        # OpenMP's threads do not survive a fork, and a child would wait for them for ever.
        entry(arguments, torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1, 0)


class CudaOps(NativeOps):
    name = "cuda"

    def _call(self, entry: _Entry, arguments: bytes, device: torch.device) -> None:
        with torch.cuda.device(device.index):
            if error := entry(arguments, 0, current_stream(device)):
                raise RuntimeError(f"a CUDA kernel of cp-kernels failed to launch on {device}: {error.decode()}")


def load_cpp(device: torch.device) -> CppOps:
    if device.type != "cpu":
        raise Unavailable('the C++ kernels take only CPU tensors; use ops="auto"')
    return CppOps("cpu", open_library(_FOLDER / "libcp_kernels_cpu.so", "a C++17 compiler"))


def load_cuda(device: torch.device) -> CudaOps:
    if device.type != "cuda" or torch.version.hip:
        raise Unavailable('the CUDA kernels take only tensors on an NVIDIA GPU; use ops="auto"')
    library = open_library(_FOLDER / "libcp_kernels_cuda.so", "nvcc 11.8 or later")
    if not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU; install a CUDA build of torch and a GPU driver")
    with torch.cuda.device(device):
        if error := library.cp_why_not():
            remedy = f"put an nvcc that suits this GPU and driver on PATH and {_REINSTALL}"
            raise Unavailable(f"the CUDA kernels cannot start ({error.decode()}); {remedy}")
    return CudaOps("cuda", library)


def open_library(path: Path, compiler: str) -> ctypes.CDLL:
    remedy = f"put {compiler} on PATH and {_REINSTALL}"
    if not path.exists():
        raise Unavailable(f"{path.name} was not built; {remedy}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{path.name} does not load ({error}); {remedy}") from error
    if library.cp_interface_version() != _INTERFACE_VERSION:
        raise Unavailable(f"{path.name} was built from another version of the source; {remedy}")
    library.cp_why_not.restype = ctypes.c_char_p
    for entry in (library.cp_merge, library.cp_accumulate, library.cp_copy):
        entry.argtypes, entry.restype = (ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p), ctypes.c_char_p
    return library


def _accumulate_fields(terms: Sequence[Tensor], result: Tensor) -> list[int]:
    fields = [*result.shape, len(terms)]
    for tensor in (result, *terms):
        fields += (tensor.data_ptr(), DTYPES[tensor.dtype], *tensor.stride())
    return fields
