"""Choosing the block kernel for a call."""

from functools import lru_cache
from typing import NamedTuple

import torch

from cp_kernels.blocks import chunked, cudnn, sdpa_flags
from cp_kernels.blocks.aten import cpu_flash, efficient
from cp_kernels.blocks.contract import Kernel, KernelRequest
from cp_kernels.blocks.flash import kernel as flash
from cp_kernels.blocks.triton import kernel as triton

# What each value of `block=` stands for, best first.
FAMILIES: dict[str, tuple[Kernel, ...]] = {
    "cudnn": (cudnn.KERNEL,),
    "flash": flash.KERNELS,
    "native": (cpu_flash.KERNEL, efficient.KERNEL, chunked.KERNEL),
    "triton": (triton.KERNEL,),
}
NAMES = tuple(FAMILIES)


class Choice(NamedTuple):
    kernel: Kernel
    passed_over: dict[str, str]  # why each kernel that would have come first did not


@lru_cache(maxsize=256)
def choose(name: str, request: KernelRequest) -> Choice:
    passed_over: dict[str, str] = {}
    for kernel in _fastest_first(request) if name == "auto" else FAMILIES[name]:
        reason = (sdpa_flags.why_switched_off(kernel, request) if name == "auto" else None) or kernel.why_not(request)
        if reason is None:
            return Choice(kernel, passed_over)
        passed_over[kernel.name] = reason
    # The last of a family is the one that needs nothing installed, so its reason is the one that matters.
    raise ValueError(f'block="{name}" cannot take this call: {list(passed_over.values())[-1]}')


def trains_in_fp32(name: str, on_cpu: bool) -> bool:
    """Whether the kernels attend with fp32 queries when training, and get that unrounded output in backward.

    Backward subtracts out . dout from each key's v . dout. With few keys the two nearly cancel, and the rounding of
    `out` is what remains. A CPU's backward is in fp32 anyway; on a GPU this would double the saved output.
    """
    return on_cpu and name in ("auto", "native")


def _fastest_first(request: KernelRequest) -> tuple[Kernel, ...]:
    if request.device.type != "cuda":
        return FAMILIES["native"]  # Triton's interpreter is for testing
    major, _ = torch.cuda.get_device_capability(request.device)
    vendors = (cudnn.KERNEL, *flash.KERNELS) if major >= 9 else (*flash.KERNELS, cudnn.KERNEL)
    if request.window or request.documents:  # cuDNN would need dense masks, or a launch and a plan for each document
        return (triton.KERNEL, *flash.KERNELS, cudnn.KERNEL, efficient.KERNEL, chunked.KERNEL)
    # On Hopper cuDNN loses 40% of its speed on the keys that it masks.
    slow_key_mask = request.key_mask is not None and major == 9 and request.dtype != torch.float32
    if request.bias or (slow_key_mask and not request.few_masked_keys):
        return (triton.KERNEL, *vendors, efficient.KERNEL, chunked.KERNEL)
    return (*vendors, efficient.KERNEL, triton.KERNEL, chunked.KERNEL)
