"""The C++ kernels on several threads."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cp_kernels.ops import select_ops
from cp_kernels.ops.native_ops import CppOps
from tests.ops.builds import library, needs_compiler
from tests.ops.tensors import place, random_values, unwritten
from tests.ops.test_accumulate import check_accumulate
from tests.ops.test_copies import check_round_trip, records
from tests.ops.test_merge import check_merge, partial_result

pytestmark = needs_compiler
CPU = torch.device("cpu")

FORK = """
import os, signal, numpy, torch
from cp_kernels.ops import select_ops

torch.set_num_threads(3)
array = numpy.ones((1, 64, 8, 256), numpy.float32)  # torch's own operations would start threads, and hang in the child
ops, ones = select_ops("cpp", torch.device("cpu")), torch.from_numpy(array)
threads = len(os.listdir("/proc/self/task"))
ops.accumulate((ones, ones), ones)
assert len(os.listdir("/proc/self/task")) == threads + 2
if os.fork() == 0:
    signal.alarm(20)
    ops.accumulate((ones, ones), ones)
    os._exit(0 if (array == 4).all() else 1)
assert os.wait()[1] == 0
"""


@pytest.fixture(params=["cpp", "cpp_baseline"])
def ops(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    return select_ops("cpp", CPU) if request.param == "cpp" else CppOps("cpu", library("cpu_baseline"))


@pytest.mark.parametrize("tokens", [53, 101])  # enough for two threads, and for three
@pytest.mark.parametrize("count", [2, 5])
def test_shares_that_end_in_mid_token(ops, tokens, count):
    shape = (3, tokens, 5, 88)
    out, lse = partial_result(shape, torch.float32, CPU)
    out = place(out, "heads_first")
    check_merge(ops, [(out, lse), *(partial_result(shape, torch.bfloat16, CPU) for _ in range(count - 1))], out)
    terms = [out, *(random_values(shape, torch.float16, CPU) for _ in range(count - 1))]
    check_accumulate(ops, terms, unwritten(shape, torch.bfloat16, CPU))
    values = [random_values(shape, dtype, CPU) for dtype in (torch.float32, torch.bool)]
    check_round_trip(ops, values, records(values, [(0, 2, 5)] * 2), ("fused", "contiguous"))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_torch_sets_the_thread_count_and_a_forked_child_does_not_hang():
    subprocess.run([sys.executable, "-c", FORK], cwd=Path(__file__).parents[2], check=True, timeout=120)
