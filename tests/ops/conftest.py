from pathlib import Path

import pytest
import torch

from cp_kernels.ops import select_ops, why_not
from cp_kernels.ops.native_ops import CppOps, open_library
from tests.ops.builds import CudaOnHost, needs_compiler

pytest.register_assert_rewrite("tests.ops.tensors")

IMPLEMENTATIONS = [
    "torch-cpu",
    "triton-cpu",
    pytest.param("cpp-cpu", marks=needs_compiler),
    pytest.param("threads_forwards-cpu", marks=needs_compiler),
    pytest.param("threads_backwards-cpu", marks=needs_compiler),
    pytest.param("torch-cuda", marks=pytest.mark.gpu),
    pytest.param("triton-cuda", marks=pytest.mark.gpu),
    pytest.param("cuda-cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    torch.manual_seed(0)
    return request.param.split("-")


@pytest.fixture
def device(implementation):
    return torch.device(implementation[1])


@pytest.fixture
def ops(implementation, device, request):
    name = implementation[0]
    sanitized = request.config.getoption("--sanitized-libraries", None)
    if name.startswith("threads"):
        library = sanitized and open_library(Path(sanitized, "cuda_on_host.so"), "g++")
        return CudaOnHost(name == "threads_backwards", library)
    if name == "cpp" and sanitized:
        return CppOps("cpu", open_library(Path(sanitized, "cpu.so"), "g++"))
    if (name, device.type) == ("triton", "cpu") and torch.cuda.is_available():
        pytest.skip(why_not(name, device) or "the GPU runs these kernels")
    return select_ops(name, device)


@pytest.fixture
def kernel_ops(ops):
    if ops.name == "torch":
        pytest.skip("only kernels work on bare addresses")
    return ops


def pytest_addoption(parser):
    parser.addoption("--sanitized-libraries", help="a folder with the builds that test_sanitizers.py makes")
