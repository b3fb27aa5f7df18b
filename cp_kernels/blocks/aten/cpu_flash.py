"""aten's flash attention for the CPU.

Seen in torch 2.13: lse is (batch, heads, queries) and 0 for an empty row; masks must be floating; values must be as
wide as keys; an empty dimension kills the process; and a last stride other than 1 is silently wrong.
"""

import torch
from torch import Tensor

from cp_kernels.blocks import chunked, compat
from cp_kernels.blocks.contract import KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.blocks.vendor import NO_DROPOUT, NO_SOFTCAP, VendorKernel
from cp_kernels.ops import FusedOps
from cp_kernels.plan.block import Block

aten = torch.ops.aten


class CpuFlashKernel(VendorKernel):
    name = "native (CPU flash)"
    band_rows = 256
    call_cost = 1 << 21

    def is_too_thin(self, block: Block) -> bool:
        return False

    def why_not(self, request: KernelRequest) -> str | None:
        if request.device.type != "cpu":
            return "it runs on the CPU only"
        if request.dropout:
            return NO_DROPOUT
        return NO_SOFTCAP if request.softcap else compat.CPU_FLASH.why_not()

    def head_dims(self, inputs: BlockInputs) -> tuple[int, int]:
        head_dim, value_dim = inputs.query.shape[3], inputs.value.shape[3]
        widest = max(head_dim, value_dim)
        return widest, widest

    def takes_view(self, x: Tensor) -> bool:
        # Its matrix products need rows that do not overlap, and it allocates the output in the query's layout.
        (batch, token, head, element), dim = x.stride(), x.shape[3]
        return element == 1 and batch >= dim and token >= dim and head >= dim

    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        out, lse = super().forward(inputs, ops)
        return chunked.KERNEL.attend(inputs, torch.float64) if chunked.has_large_scores(lse) else (out, lse)

    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        if chunked.has_large_scores(merged.lse):
            return chunked.KERNEL.backward(inputs, merged, ops)
        return super().backward(inputs, merged, ops)

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        mask, dtype = inputs.additive_mask(), inputs.query.dtype
        if inputs.key.dtype != dtype:
            inputs = inputs._replace(key=inputs.key.to(dtype), value=inputs.value.to(dtype))
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            *inputs.heads_first(), 0.0, inputs.block.is_causal, attn_mask=mask, scale=inputs.scoring.scale
        )
        return out.transpose(1, 2), inputs.mark_empty_rows(lse, mask)

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        # In 16 bits the backward adds up in 16 bits, and is several times slower without hardware for them.
        tensors = (merged.dout, inputs.query, inputs.key, inputs.value, merged.out)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *[(x if x.dtype == torch.float32 else x.float()).transpose(1, 2) for x in tensors],
            merged.lse,
            0.0,
            inputs.block.is_causal,
            attn_mask=inputs.additive_mask(),
            scale=inputs.scoring.scale,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


KERNEL = CpuFlashKernel()
