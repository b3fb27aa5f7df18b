"""Compile Triton kernels for real GPUs, through their real launchers, on a machine that has none.

    def launch():  # at module level; CPU and meta tensors will do, since nothing runs
        merge(...)

    [launch] = compile_launches("sm_90", launch)
    assert launch.spilled_bytes == 0 and launch.count(r"LDG\\S*\\.128")

A launcher that picks its configuration by GPU should ask `triton.runtime.driver.active.get_current_target()`.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

# Each target with the most shared memory that a block may have there, in bytes.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_86": (GPUTarget("cuda", 86, 32), 101_376),
    "sm_89": (GPUTarget("cuda", 89, 32), 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "sm_120": (GPUTarget("cuda", 120, 32), 101_376),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
NVIDIA_TARGETS = ("sm_80", "sm_90", "sm_100")


@dataclass(frozen=True)
class Launch:
    name: str
    hash: str  # equal for two launches of one compiled kernel
    grid: tuple[int, int, int]
    shared_bytes: int
    registers: int
    spilled_bytes: int
    assembly: str  # SASS or AMDGCN

    def count(self, pattern):
        return len(re.findall(pattern, self.assembly))


def compile_launches(target, function, *args, **kwargs):
    """Call the module-level `function` as if on `target`, and return each launch that it made.

    A kernel that needs more shared memory than the target has raises, as it would there.
    """
    # One process cannot both interpret and compile, so a worker does this. It starts with the first job.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        job = _worker().submit(_record, target, function, args, kwargs)
    return job.result()


@cache
def _worker():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def _record(target, function, args, kwargs):
    driver = _StandInDriver(target)
    triton.runtime.driver.set_active(driver)
    try:
        function(*args, **kwargs)
    except triton.TritonError as error:
        raise AssertionError(f"{target}: {type(error).__name__}: {error}") from error  # not all of them pickle
    return driver.launches


class _StandInDriver:
    def __init__(self, name):
        self.launches = []
        self._name = name
        self._target, shared_bytes = TARGETS[name]
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared_bytes, "multiprocessor_count": 132},
            # Returns (module, function, registers, spills, most threads). The launcher is handed the function.
            load_binary=lambda name, binary, shared, device: (name, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return list(TARGETS).index(self._name)  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")

    @staticmethod
    def launcher_cls(source, metadata):
        def launch(x, y, z, stream, binary, *arguments):
            usage = _inspect_cubin(binary) if metadata.target.backend == "cuda" else _inspect_amdgcn(metadata)
            record = Launch(metadata.name, metadata.hash, (x, y, z), metadata.shared, *usage)
            triton.runtime.driver.active.launches.append(record)

        return launch


@cache
def _inspect_cubin(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        return inspect_cubin(file.name)


def inspect_cubin(path):
    """The most registers and spilled bytes of any kernel in the file, and all their SASS."""
    usage, sass = (
        subprocess.run([tool.path, flag, path], check=True, capture_output=True, text=True).stdout
        for tool, flag in ((triton.knobs.nvidia.cuobjdump, "-res-usage"), (triton.knobs.nvidia.nvdisasm, "-c"))
    )
    # Spills show as STACK, not as LOCAL.
    registers, stack = (max(map(int, re.findall(rf"{field}:(\d+)", usage))) for field in ("REG", "STACK"))
    return registers, stack, sass


def _inspect_amdgcn(metadata):
    with open(triton.runtime.cache.get_cache_manager(metadata.hash).get_file(f"{metadata.name}.amdgcn")) as file:
        assembly = file.read()
    registers, scratch = (re.search(rf"; {field}: (\d+)", assembly)[1] for field in ("TotalNumVgprs", "ScratchSize"))
    return int(registers), int(scratch), assembly
