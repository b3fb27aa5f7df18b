"""The Triton block kernel: a ring step in one launch, with the merge inside it. Triton is imported on first use."""

from importlib import import_module

import torch
from torch import Tensor

from cp_kernels import ops as fused_ops
from cp_kernels.blocks.contract import BackwardPass, ForwardPass, KernelRequest, Merged, Scoring
from cp_kernels.blocks.triton.configs import DEFAULT, MAX_HEAD_SIZE, Variant
from cp_kernels.ops import FusedOps
from cp_kernels.plan.schedule import Schedule


class TritonKernel:
    def __init__(self, name: str, variant: Variant) -> None:
        self.name, self.variant = name, variant

    def why_not(self, request: KernelRequest) -> str | None:
        if request.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f'it takes fp16, bf16 and fp32, not {request.dtype}; cast the inputs, or use block="native"'
        if (size := max(request.head_dim, request.value_dim)) > MAX_HEAD_SIZE:
            return f'it takes head sizes up to {MAX_HEAD_SIZE}, not {size}; use block="native"'
        if request.assumed_capability:
            return None
        if reason := fused_ops.why_not("triton", request.device):  # whether Triton runs there at all
            return reason
        if request.device.type == "cpu" and _release("triton") < (3, 7) and _release("numpy") >= (2, 4):
            return "its loops fail in the interpreter before Triton 3.7; upgrade Triton, or install numpy<2.4"
        on_nvidia = request.device.type == "cuda" and torch.version.hip is None
        if on_nvidia and request.capability < (8, 0):
            return 'it needs compute capability 8.0 or later; use block="native"'
        return None

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> ForwardPass:
        from cp_kernels.blocks.triton.passes import TritonForward

        return TritonForward(schedule, query, value_dim, sinks, scoring, ops, variant=self.variant)

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> BackwardPass:
        from cp_kernels.blocks.triton.passes import TritonBackward

        return TritonBackward(schedule, query, merged, scoring, ops, variant=self.variant)


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, import_module(package).__version__.split(".")[:2]))


KERNEL = TritonKernel("triton", DEFAULT)
VARIANTS: tuple[TritonKernel, ...] = (
    KERNEL,
    TritonKernel("triton (look-ahead)", Variant(look_ahead=True)),
    TritonKernel("triton (longest first)", Variant(longest_first=True)),
    TritonKernel("triton (split dK/dV)", Variant(split_key_gradients=True)),
    TritonKernel("triton (all three)", Variant(look_ahead=True, longest_first=True, split_key_gradients=True)),
)
