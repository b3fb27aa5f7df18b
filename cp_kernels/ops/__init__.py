"""The fused, memory-bound operations around the attention blocks, each in Triton, CUDA, C++ and plain torch."""

from cp_kernels.ops.contract import FusedOps
from cp_kernels.ops.select import NAMES, select_ops, why_not

__all__ = ["NAMES", "FusedOps", "select_ops", "why_not"]
