import os

import pytest
import torch

from cp_kernels.ops import select_ops
from cp_kernels.ops.native_ops import CppOps
from tests.ops.builds import PREBUILT, CudaOnHost, library, needs_compiler

pytest.register_assert_rewrite("tests.ops.tensors")

IMPLEMENTATIONS = [
    "torch-cpu",
    "triton-cpu",
    pytest.param("cpp-cpu", marks=needs_compiler),
    pytest.param("cpp_baseline-cpu", marks=needs_compiler),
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
def ops(implementation, device, monkeypatch):
    name = implementation[0]
    if name.startswith("threads"):
        return CudaOnHost(backwards=name == "threads_backwards")
    if name == "cpp_baseline":
        return CppOps("cpu", library("cpu_baseline"))
    if name == "cpp" and PREBUILT in os.environ:
        return CppOps("cpu", library("cpu"))
    if (name, device.type) == ("triton", "cpu"):
        if torch.cuda.is_available():
            pytest.skip("the interpreter is off where there is a GPU")
        monkeypatch.setattr("cp_kernels.triton_kernels.rows.TILE", 2048)  # as on a GPU
    return select_ops(name, device)


@pytest.fixture
def kernel_ops(ops):
    if ops.name == "torch":
        pytest.skip("only kernels work on bare addresses")
    return ops
