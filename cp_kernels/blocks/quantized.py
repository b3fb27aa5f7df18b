"""Two kernels that multiply in 8 bits, as `register_block` takes them. They are not exact, so `auto` has neither.

Read in SageAttention 2.2 and in flash-attn 2.8.3's `hopper` folder. Each block is quantized by itself.
"""

import inspect
from importlib import import_module

import torch
from torch import Tensor

from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.flash.libraries import FLASH_ATTENTION_3, Problem
from cp_kernels.blocks.registered import Functions
from cp_kernels.blocks.vendor import resized, why_not_gpu
from cp_kernels.plan.pieces import aligned

_SAGE_CAPABILITIES = ((8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (12, 1))
_SAGE_WIDEST_HEAD = 128
_FP8 = torch.float8_e4m3fn


def sage(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """It subtracts the keys' mean, and corrects its lse for that. So blocks with different means still merge."""
    dim = max(q.shape[3], v.shape[3])  # it has one head size
    out, lse = import_module("sageattention").sageattn(
        *(resized(x, dim) for x in (q, k, v)), tensor_layout="NHD", is_causal=causal, sm_scale=scale, return_lse=True
    )
    return resized(out, v.shape[3]), lse.mT


def why_not_sage(request: KernelRequest) -> str | None:
    if reason := why_not_gpu(request, torch.float16, torch.bfloat16):
        return reason
    if (size := max(request.head_dim, request.value_dim)) > _SAGE_WIDEST_HEAD:
        return f'it takes heads of at most {_SAGE_WIDEST_HEAD}, not {size}; use block="auto"'
    if request.capability not in _SAGE_CAPABILITIES:
        return 'SageAttention has no kernel for compute capability {}.{}; use block="auto"'.format(*request.capability)
    try:
        function = import_module("sageattention").sageattn
    except Exception as error:  # a build for another torch fails in many ways
        return f"importing sageattention failed ({error}); install SageAttention 2 to use it"
    if "return_lse" not in inspect.signature(function).parameters:
        return "this release of SageAttention returns no lse; install SageAttention 2"
    return None


def flash_fp8(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Its output is bf16 whatever the inputs were."""
    dim = aligned(max(q.shape[3], v.shape[3]), 16)
    (q8, q_descale), (k8, k_descale), (v8, v_descale) = (_to_fp8(resized(x, dim), k.shape[2]) for x in (q, k, v))
    problem = Problem(q8, k8, v8, scale, None, causal, None)
    out, lse = FLASH_ATTENTION_3.forward(problem, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return resized(out, v.shape[3]).to(q.dtype), lse.mT


def _to_fp8(x: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Return x in fp8, and its fp32 factors as (batch, K/V heads). Query heads that share K/V share a factor."""
    grouped = x.unflatten(2, (kv_heads, -1))
    largest = torch.linalg.vector_norm(grouped, torch.inf, dim=(1, 3, 4), keepdim=True).float()
    descale = (largest / torch.finfo(_FP8).max).clamp_(min=torch.finfo(torch.float32).tiny)
    return (grouped / descale).to(_FP8, memory_format=torch.contiguous_format).flatten(2, 3), descale.flatten(1)


def why_not_flash_fp8(request: KernelRequest) -> str | None:
    head_dim = max(request.head_dim, request.value_dim)
    return why_not_gpu(request, torch.float16, torch.bfloat16) or FLASH_ATTENTION_3.why_not(
        request._replace(training=False), head_dim
    )


READY = {"sage": Functions(sage, None, why_not_sage), "flash-fp8": Functions(flash_fp8, None, why_not_flash_fp8)}
