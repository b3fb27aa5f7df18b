"""Builds of csrc/ that only tests need."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from cp_kernels.ops.native_ops import NativeOps, open_library

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = {
    "cpu": sorted(CSRC.glob("cpu/*.cpp")),  # as installed, for the sanitizers
    "cpu_baseline": sorted(CSRC.glob("cpu/*.cpp")),  # as a processor without AVX2 runs it
    "cuda_on_host": [Path(__file__).with_name("cuda_on_host.cpp")],
}
PREBUILT = "CP_KERNELS_TEST_LIBRARIES"  # test_sanitizers.py passes the folder of its builds in this variable

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def build(name, folder, *flags):
    command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fopenmp", f"-I{CSRC}", *flags]
    command += ["-DCP_BASELINE_ONLY"] if name == "cpu_baseline" else []
    subprocess.run([*command, "-Wall", "-Wextra", "-Werror", *SOURCES[name], "-o", Path(folder, name)], check=True)


@cache
def library(name):
    if PREBUILT in os.environ:
        return open_library(Path(os.environ[PREBUILT], name), "g++")
    with tempfile.TemporaryDirectory() as folder:
        build(name, folder)
        return open_library(Path(folder, name), "g++")


class CudaOnHost(NativeOps):
    """The bodies of the CUDA kernels, run thread by thread on CPU tensors."""

    name = "cuda on the host"

    def __init__(self, backwards):
        super().__init__("cpu", library("cuda_on_host"))
        self._backwards = backwards

    def _call(self, entry, arguments, device):
        entry(arguments, 0, int(self._backwards))
