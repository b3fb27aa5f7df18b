import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.triton.kernel import KERNEL
from tests.triton_attention.problems import DEVICE


@pytest.mark.parametrize(
    ("dtype", "dims", "reason"),
    [
        (torch.float64, (64, 64), "not torch.float64"),
        (torch.float16, (257, 64), "up to 256, not 257"),
        (torch.float16, (64, 512), "up to 256, not 512"),
    ],
)
def test_what_it_cannot_take(dtype, dims, reason):
    assert reason in KERNEL.why_not(KernelRequest(torch.device(DEVICE), dtype, *dims))


def test_it_takes_everything_else_at_once():
    everything = {"window": True, "documents": True, "key_mask": "bool", "bias": True, "softcap": True, "dropout": True}
    assert (
        KERNEL.why_not(KernelRequest(torch.device(DEVICE), torch.bfloat16, 256, 3, deterministic=True, **everything))
        is None
    )


def test_an_old_gpu_is_refused():
    with (
        mock.patch("cp_kernels.ops.why_not", return_value=None),
        mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)),
        mock.patch("torch.version.hip", None),
    ):
        assert "compute capability 8.0" in KERNEL.why_not(KernelRequest(torch.device("cuda", 0), torch.float16, 64, 64))


@pytest.mark.parametrize(
    ("triton", "numpy", "refused"), [("3.6.0", "2.4.1", True), ("3.6.0", "2.3.5", False), ("3.10.0", "2.5.0", False)]
)
def test_an_interpreter_that_cannot_loop_is_refused(triton, numpy, refused):
    with (
        mock.patch("cp_kernels.ops.why_not", return_value=None),
        mock.patch("triton.__version__", triton),
        mock.patch("numpy.__version__", numpy),
    ):
        reason = KERNEL.why_not(KernelRequest(torch.device("cpu"), torch.float16, 64, 64))
    assert "numpy<2.4" in reason if refused else reason is None


def test_triton_is_imported_when_asked_and_refuses_a_cpu_without_the_interpreter():
    script = """
import sys, torch
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.triton.kernel import KERNEL
assert "triton" not in sys.modules
print(KERNEL.why_not(KernelRequest(torch.device("cpu"), torch.float32, 64, 64)))
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert "TRITON_INTERPRET=1" in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
