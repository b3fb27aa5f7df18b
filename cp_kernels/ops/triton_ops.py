"""The fused operations in Triton. Importing this imports Triton, which reads TRITON_INTERPRET at that moment."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from cp_kernels.ops.contract import Unavailable
from cp_kernels.ops.copy_jobs import TILE_UNITS
from cp_kernels.ops.kernel_ops import KernelOps
from cp_kernels.triton_kernels.accumulate import launch_accumulate
from cp_kernels.triton_kernels.copy import launch_copy
from cp_kernels.triton_kernels.merge import launch_merge
from cp_kernels.triton_kernels.runtime import INTERPRETED


class TritonOps(KernelOps):
    name = "triton"

    def _launch_merge(
        self, outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor, device: torch.device
    ) -> None:
        launch_merge(outs, lses, new_out, new_lse)

    def _launch_accumulate(self, terms: Sequence[Tensor], result: Tensor, device: torch.device) -> None:
        launch_accumulate(terms, result)

    def _launch_copy(self, jobs: Tensor, addresses: Sequence[int], tiles: int) -> None:
        launch_copy(jobs, addresses, tiles, TILE_UNITS)


def load(device: torch.device) -> TritonOps:
    if INTERPRETED.value:
        if device.type != "cpu":
            raise Unavailable("Triton's interpreter is on, and takes only CPU tensors; unset TRITON_INTERPRET")
    elif device.type != "cuda":
        raise Unavailable("Triton needs a GPU; to run it slowly on a CPU, set TRITON_INTERPRET=1 before Python starts")
    else:
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:  # Triton compiles its driver module here, which can fail in many ways
            needs = "a GPU driver, a C compiler and Python's headers"
            raise Unavailable(f"Triton cannot start ({error}); install {needs}") from error
    return TritonOps(device.type)
