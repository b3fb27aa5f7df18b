"""The public functions of ring-flash-attn 0.1, with its arguments, layouts and results, on `cp_kernels.attention`.

    from cp_kernels.ring_flash_attn import zigzag_ring_flash_attn_func

Each takes this rank's tokens, and every rank of `group` makes the call. They need no flash-attn.
"""

from cp_kernels.ring_flash_attn.functions import batch_family, varlen_family, with_packed_forms
from cp_kernels.ring_flash_attn.huggingface import (
    substitute_hf_flash_attn,
    update_ring_flash_attn_params,
    use_ring_attn,
)
from cp_kernels.ring_flash_attn.layouts import in_order, striped, zigzag
from cp_kernels.ring_flash_attn.llama3 import llama3_attention, llama3_flash_attn_prepare_cu_seqlens

(
    ring_flash_attn_func,
    ring_flash_attn_kvpacked_func,
    ring_flash_attn_qkvpacked_func,
) = batch_family("ring_flash_attn", in_order)
(
    zigzag_ring_flash_attn_func,
    zigzag_ring_flash_attn_kvpacked_func,
    zigzag_ring_flash_attn_qkvpacked_func,
) = batch_family("zigzag_ring_flash_attn", zigzag)
(
    stripe_flash_attn_func,
    stripe_flash_attn_kvpacked_func,
    stripe_flash_attn_qkvpacked_func,
) = batch_family("stripe_flash_attn", striped)
(
    ring_flash_attn_varlen_func,
    ring_flash_attn_varlen_kvpacked_func,
    ring_flash_attn_varlen_qkvpacked_func,
) = varlen_family("ring_flash_attn_varlen", in_order)
(
    zigzag_ring_flash_attn_varlen_func,
    zigzag_ring_flash_attn_varlen_kvpacked_func,
    zigzag_ring_flash_attn_varlen_qkvpacked_func,
) = varlen_family("zigzag_ring_flash_attn_varlen", zigzag)
(
    llama3_flash_attn_varlen_func,
    llama3_flash_attn_varlen_kvpacked_func,
    llama3_flash_attn_varlen_qkvpacked_func,
) = with_packed_forms("llama3_flash_attn_varlen", llama3_attention)

__all__ = [
    "llama3_flash_attn_prepare_cu_seqlens",
    "llama3_flash_attn_varlen_func",
    "llama3_flash_attn_varlen_kvpacked_func",
    "llama3_flash_attn_varlen_qkvpacked_func",
    "ring_flash_attn_func",
    "ring_flash_attn_kvpacked_func",
    "ring_flash_attn_qkvpacked_func",
    "ring_flash_attn_varlen_func",
    "ring_flash_attn_varlen_kvpacked_func",
    "ring_flash_attn_varlen_qkvpacked_func",
    "stripe_flash_attn_func",
    "stripe_flash_attn_kvpacked_func",
    "stripe_flash_attn_qkvpacked_func",
    "substitute_hf_flash_attn",
    "update_ring_flash_attn_params",
    "use_ring_attn",
    "zigzag_ring_flash_attn_func",
    "zigzag_ring_flash_attn_kvpacked_func",
    "zigzag_ring_flash_attn_qkvpacked_func",
    "zigzag_ring_flash_attn_varlen_func",
    "zigzag_ring_flash_attn_varlen_kvpacked_func",
    "zigzag_ring_flash_attn_varlen_qkvpacked_func",
]
