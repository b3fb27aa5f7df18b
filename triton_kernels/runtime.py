"""What every kernel needs in order to run on the right device, and to be right in Triton's interpreter too."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Wrap each launch in this: Triton launches on the current device, wherever the tensors are."""
    if INTERPRETED.value:
        return np.errstate(all="ignore")  # numpy warns of each inf - inf, even in lanes that are masked
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The fp32 `x` rounded to the nearest value of `dtype`. The interpreter's own cast to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """`x` in fp32. The interpreter's own cast gets bf16's subnormals wrong."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)
