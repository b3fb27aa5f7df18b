"""aten's memory-efficient attention, the one vendor kernel that takes fp32 on a GPU.

Read in torch 2.13's meta kernels and in PyTorch's `attention_backward.cu` (commit 00afd8f), and run on torch 2.11:
K/V must have as many heads as Q; the bias has the
query's dtype and the full (batch, heads, queries, keys) shape, in which strides may be 0; lse is padded to a multiple
of 32 queries, except on ROCm; and backward takes the token stride of `out` to be the dense one.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from cp_kernels.blocks import vendor
from cp_kernels.blocks.contract import KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs, aligned_bias

aten = torch.ops.aten
_LSE_ALIGNMENT = 1 if torch.version.hip else 32


class EfficientKernel(vendor.VendorKernel):
    name = "native (efficient)"

    def why_not(self, request: KernelRequest) -> str | None:
        if request.dropout:
            return vendor.NO_DROPOUT
        if request.softcap:
            return vendor.NO_SOFTCAP
        return vendor.why_not_gpu(request, torch.float32, torch.float16, torch.bfloat16) or vendor.why_torch_declines(
            SDPBackend.EFFICIENT_ATTENTION,
            torch.backends.cuda.can_use_efficient_attention,
            request,
            self.head_dims(request.head_dim, request.value_dim),
            vendor.needs_bias(request),
        )

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        mask = inputs.additive_mask()
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention.default(
            *_inputs(inputs, mask), True, 0.0, inputs.block.is_causal, scale=inputs.scoring.scale
        )
        return out.transpose(1, 2), inputs.mark_empty_rows(lse[..., : inputs.block.queries], mask)

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        unused_seed = torch.empty((), dtype=torch.int64, device="cpu")  # read only for dropout
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward.default(
            merged.dout.transpose(1, 2),
            *_inputs(inputs, inputs.additive_mask()),
            merged.out.transpose(1, 2),
            pad(merged.lse, (0, -inputs.block.queries % _LSE_ALIGNMENT), value=torch.inf),
            unused_seed,
            unused_seed,
            0.0,
            [True, True, True, False],
            inputs.block.is_causal,
            scale=inputs.scoring.scale,
        )
        kv_heads = inputs.key.shape[2]
        if kv_heads != inputs.query.shape[2]:
            dk, dv = (x.unflatten(1, (kv_heads, -1)).sum(dim=2, dtype=torch.float32) for x in (dk, dv))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _inputs(inputs: BlockInputs, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    batch, queries, heads, _ = inputs.query.shape
    if (per_kv := heads // inputs.key.shape[2]) > 1:
        inputs = inputs._replace(
            key=inputs.key.repeat_interleave(per_kv, 2), value=inputs.value.repeat_interleave(per_kv, 2)
        )
    bias = None if mask is None else aligned_bias(mask, inputs.query.dtype).expand(batch, heads, queries, -1)
    return *inputs.heads_first(), bias


KERNEL = EfficientKernel()
