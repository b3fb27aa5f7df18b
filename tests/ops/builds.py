"""Builds of csrc/ that only tests need."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from cp_kernels.ops.native_ops import NativeOps, open_library

ROOT = Path(__file__).parents[2]
CPU_SOURCES = tuple(sorted((ROOT / "csrc/cpu").glob("*.cpp")))
CUDA_ON_HOST_SOURCES = (Path(__file__).with_name("cuda_on_host.cpp"),)

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def compile_library(path, sources, *flags):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fopenmp", f"-I{ROOT / 'csrc'}", *flags]
    subprocess.run([*command, *sources, "-o", path], check=True)


@cache
def _cuda_on_host():
    with tempfile.TemporaryDirectory() as folder:
        compile_library(Path(folder, "library.so"), CUDA_ON_HOST_SOURCES, "-O1")
        return open_library(Path(folder, "library.so"), "g++")


class CudaOnHost(NativeOps):
    """The bodies of the CUDA kernels, run thread by thread on CPU tensors."""

    name = "cuda on the host"

    def __init__(self, backwards, library=None):
        super().__init__("cpu", library or _cuda_on_host())
        self._backwards = backwards

    def _call(self, entry, arguments, device):
        entry(arguments, 0, int(self._backwards))
