"""The Triton block kernel: a whole ring step in one launch, with the merge inside it. Triton is imported on first use."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from cp_kernels.blocks.contract import BackwardPass, Call, ForwardPass, Merged, Scoring
from cp_kernels.blocks.triton_configs import HEAD_SIZES
from cp_kernels.ops import FusedOps
from cp_kernels.plan.schedule import Schedule


class TritonKernel:
    name = "triton"

    def why_not(self, call: Call) -> str | None:
        if call.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f'it takes fp16, bf16 and fp32, not {call.dtype}; cast the inputs, or use block="native"'
        if (size := max(call.head_dim, call.value_dim)) > HEAD_SIZES[-1]:
            return f'it takes head sizes up to {HEAD_SIZES[-1]}, not {size}; use block="native"'
        return _why_not_on(call.device)

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> ForwardPass:
        from cp_kernels.blocks.triton_passes import TritonForward

        return TritonForward(schedule, query, value_dim, sinks, scoring, ops)

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> BackwardPass:
        from cp_kernels.blocks.triton_passes import TritonBackward

        return TritonBackward(schedule, query, merged, scoring, ops)


@cache
def _why_not_on(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return 'Triton is not installed; run `pip install triton`, or use block="native"'
    from cp_kernels.triton_kernels.runtime import INTERPRETED

    if device.type == "cpu" and not INTERPRETED.value:
        return 'on a CPU it runs only in the interpreter; set TRITON_INTERPRET=1 before Python starts, or use block="native"'
    if device.type not in ("cpu", "cuda"):
        return f'it runs on NVIDIA and AMD GPUs, not on {device.type}; use block="native"'
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return 'it needs compute capability 8.0 or later; use block="native"'
    return None


KERNEL = TritonKernel()
