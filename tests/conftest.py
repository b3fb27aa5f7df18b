import gc
import os
from types import SimpleNamespace

# Asking NVML leaves CUDA uninitialised, so that test ranks can still be forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# These caches do not notice a change in an op's fake implementation.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# Inductor would probe each of the processor's vector extensions in a new interpreter, on every rank.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from tests.triton_support.interpreter import speed_up

    speed_up()

# Each `torch.manual_seed` formats the whole stack for each uninitialised kind of device, for an error message.
for device in (torch.cuda, torch.xpu, torch.mtia):
    device.traceback = SimpleNamespace(format_stack=list)

pytest.register_assert_rewrite("tests.cases")


@pytest.fixture(autouse=True)
def _without_earlier_programs():
    """They would bypass what a test has replaced, and keep what an earlier one had."""
    from cp_kernels.runtime import programs

    programs.forget()


def pytest_addoption(parser):
    parser.addoption("--drawn-calls", type=int, default=150, help="how many random calls test_drawn.py makes")
    parser.addoption("--drawn-scripts", type=int, default=8, help="how many scripts test_drawn_scripts.py runs")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects and little garbage, so the collector need not walk them, now or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
