"""The order in which `auto` tries the block kernels, with the evidence for it. docs/kernels.md has the order too.

Figures are TFLOP/s, forward / backward. "MagiAttention" is its kernel benchmark (`docs/source/blog/cp_benchmark.md`,
commit 2c64135), read off the charts at 32k tokens. "Ours" is docs/performance.md's run on an H200.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cp_kernels.blocks import chunked, cudnn, cudnn_varlen
from cp_kernels.blocks.aten import cpu_flash, efficient
from cp_kernels.blocks.contract import Kernel, KernelRequest
from cp_kernels.blocks.flash import kernel as flash
from cp_kernels.blocks.triton import kernel as triton


class Row(NamedTuple):
    calls: str
    applies: Callable[[KernelRequest], bool]
    kernels: tuple[Kernel, ...]  # fastest first
    source: str


def _on_hopper(request: KernelRequest) -> bool:
    return torch.version.hip is None and request.capability[0] == 9  # AMD numbers its own differently


def _on_blackwell(request: KernelRequest) -> bool:
    """The data centre's. The 12.x of GeForce and RTX PRO cards has other tensor cores."""
    return torch.version.hip is None and request.capability[0] in (10, 11)


def _has_many_blocks(request: KernelRequest) -> bool:
    return request.documents or request.window


_FLASH_4_AND_3, _FLASH_2 = flash.KERNELS[:2], flash.KERNELS[2:]  # torch's own is a copy of 2
_CUDNN, _TRITON, _EFFICIENT, _PLAIN = cudnn.KERNEL, triton.KERNEL, efficient.KERNEL, chunked.KERNEL

# A call takes the first row that applies.
ROWS = (
    Row(
        "On a CPU",
        lambda call: call.device.type != "cuda",
        (cpu_flash.KERNEL, _PLAIN),
        "Triton's interpreter is only for testing.",
    ),
    Row(
        "fp32",
        lambda call: call.dtype == torch.float32,
        (_EFFICIENT, _TRITON, _PLAIN),
        "Not timed. Only the memory-efficient kernel uses tensor cores in fp32.",
    ),
    Row(
        "Documents or a window, on Hopper and Blackwell",
        lambda call: _has_many_blocks(call) and not call.sparse and (_on_hopper(call) or _on_blackwell(call)),
        (*_FLASH_4_AND_3, cudnn_varlen.KERNEL, _TRITON, *_FLASH_2, _CUDNN, _EFFICIENT, _PLAIN),
        "MagiAttention, documents on an H100: flash-attn 3 585 / 425, cuDNN 490 / 355, FlexAttention 270 / 180. "
        "Forward on a B200: flash-attn 4 1,080, cuDNN 1,020, FlexAttention 215. Ours: Triton 284 / 309, "
        "FlexAttention 294 / 289.",
    ),
    Row(
        "Any other window or mask of many blocks",
        _has_many_blocks,
        (_TRITON, *flash.KERNELS, _CUDNN, _EFFICIENT, _PLAIN),
        "Ours, a window: Triton 488 / 447, torch's flash 262 / 276, cuDNN 24 / 32.",
    ),
    Row(
        "A bias; on Hopper also a key mask, unless it is known to affect few keys",
        lambda call: call.bias or (call.key_mask is not None and not call.few_masked_keys and _on_hopper(call)),
        (*_FLASH_4_AND_3, _TRITON, _CUDNN, *_FLASH_2, _EFFICIENT, _PLAIN),
        "Ours, 2% padding: Triton 507 / 345, cuDNN 425 / 297, torch's flash 352 / 245. flash-attn 4 and 3 are not "
        "timed; they apply a key mask through their inputs, and run their unmasked kernels.",
    ),
    Row(
        "Any other, on Hopper",
        _on_hopper,
        (*_FLASH_4_AND_3, _CUDNN, _TRITON, *_FLASH_2, _EFFICIENT, _PLAIN),
        "MagiAttention, an H100: flash-attn 3 700 / 600, SDPA 620 / 535. Ours: cuDNN 674 / 485, Triton 501 / 374, "
        "torch's flash 343 / 276, memory-efficient 149 / 128.",
    ),
    Row(
        "Any other, on Blackwell",
        _on_blackwell,
        (_CUDNN, *flash.KERNELS, _EFFICIENT, _TRITON, _PLAIN),
        "MagiAttention, a B200: SDPA 1,370 / 1,065, flash-attn 4 1,300 / 1,130.",
    ),
    Row(
        "Any other",
        lambda call: True,
        (*flash.KERNELS, _CUDNN, _EFFICIENT, _TRITON, _PLAIN),
        "transformers' PR 48163: cuDNN has 0.82 of the speed of torch's flash on an A100, and 0.88 on an RTX PRO 6000.",
    ),
)


def row_for(request: KernelRequest) -> Row:
    return next(row for row in ROWS if row.applies(request))
