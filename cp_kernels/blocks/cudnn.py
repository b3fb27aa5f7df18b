"""aten's cuDNN attention.

Read in torch 2.13's meta kernels and in PyTorch's `MHA.cpp` (commit 01d4728), `attention_backward.cu` (00afd8f) and
`sdp_utils.cpp` (001f694), and run on torch 2.11:
- out and the gradients take the layouts of q, k and v; lse is (batch, heads, queries, 1);
- backward needs out and dout with equal strides, and may look up its plan without regard to their strides or lse's,
  so they must come in the same layout every time;
- the bias is 4-D, in the query's dtype, and aten expands it over batch and queries with strides of 0;
- causality is top-left, and head sizes are multiples of 8.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from cp_kernels.blocks import vendor
from cp_kernels.blocks.contract import KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs, aligned_bias

aten = torch.ops.aten


class CudnnKernel(vendor.VendorKernel):
    name = "cudnn"

    def why_not(self, request: KernelRequest) -> str | None:
        if request.softcap:
            return vendor.NO_SOFTCAP
        return vendor.why_not_gpu(request, torch.float16, torch.bfloat16) or vendor.why_torch_declines(
            SDPBackend.CUDNN_ATTENTION,
            torch.backends.cuda.can_use_cudnn_attention,
            request,
            self.head_dims(request.head_dim, request.value_dim),
            vendor.needs_bias(request),
        )

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        mask = inputs.additive_mask()
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *inputs.heads_first(),
            _bias(inputs, mask),
            True,
            0.0,
            inputs.block.is_causal,
            False,
            scale=inputs.scoring.scale,
        )
        return out.transpose(1, 2), inputs.mark_empty_rows(lse[..., 0], mask)

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        unused_seed = merged.lse.new_empty((), dtype=torch.int64)  # read only for dropout
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward.default(
            merged.dout.transpose(1, 2),
            *inputs.heads_first(),
            merged.out.transpose(1, 2),
            merged.lse[..., None],
            unused_seed,
            unused_seed,
            _bias(inputs, inputs.additive_mask()),
            None,
            None,
            inputs.block.queries,
            inputs.block.keys,
            0.0,
            inputs.block.is_causal,
            scale=inputs.scoring.scale,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _bias(inputs: BlockInputs, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else aligned_bias(mask, inputs.query.dtype)


KERNEL = CudnnKernel()
