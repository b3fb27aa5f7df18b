"""`make demo` as ranks of simulated H100s: the unsharded result, on the kernels that a real image would get."""

import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.simulator import TIMELINE, run_on_gpus

pytest.importorskip("diffusers")

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
CUDNN = "aten::_scaled_dot_product_cudnn_attention"
FUSED_OPS = {"cuda::cp_copy", "cuda::cp_merge", "cuda::cp_accumulate"}
RUNS, LAYERS, HEAD_DIM = 3, 2, 32


def _run_demo():
    os.environ["CP_KERNELS_OPS"] = "cuda"  # Triton's would take many minutes in its interpreter
    sys.argv = [str(DEMO), "--steps=1"]
    with redirect_stdout(io.StringIO()) as printed:
        status = runpy.run_path(str(DEMO))["main"]()
    return status, printed.getvalue(), TIMELINE.launches


@pytest.mark.slow
def test_the_demo():
    results = run_on_gpus("H100", 3, _run_demo, backend=None, set_device=False)
    printed = results[0][1]  # the first rank compares the output and each gradient with the unsharded model's
    assert "3 ranks (nccl, cuda)" in printed
    assert printed.count(" ok\n") == printed.count("kernels: block=cudnn ops=cuda;") == RUNS, printed
    ulysses, *rings = re.findall("schedule: (.*)", printed)
    assert ulysses.startswith("Ulysses")
    assert rings == ["ring (own keys, then 1 + 1 peers)", "staged (own keys, then 2 peers)"]

    for rank, (status, _, launches) in enumerate(results):
        assert status == 0
        assert {launch.stream[0] for launch in launches} == {rank}
        kernels = {launch.kernel for launch in launches}
        assert {name for name in kernels if "attention" in name} == {CUDNN, f"{CUDNN}_backward"}
        assert {name for name in kernels if name.startswith(("cuda::", "triton::"))} == FUSED_OPS
        assert {"nccl::alltoall_base_", "nccl::send", "nccl::recv_"} <= kernels

        backwards = [launch.strides for launch in launches if launch.kernel == f"{CUDNN}_backward"]
        assert len(backwards) >= RUNS * LAYERS
        for strides in backwards:  # of (batch, heads, tokens, dim), which lies in memory with tokens before heads
            batch, head, token, element = strides["out"]
            assert strides["grad_out"] == strides["out"]
            assert (element, head) == (1, HEAD_DIM) and token % head == batch % token == 0
