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
from cp_kernels.blocks.contract import Call, Merged
from cp_kernels.blocks.inputs import Tile, aligned_bias

aten = torch.ops.aten


class CudnnKernel(vendor.VendorKernel):
    name = "cudnn"

    def why_not(self, call: Call) -> str | None:
        if call.softcap:
            return vendor.NO_SOFTCAP
        return vendor.why_not_gpu(call, torch.float16, torch.bfloat16) or vendor.why_torch_declines(
            SDPBackend.CUDNN_ATTENTION,
            torch.backends.cuda.can_use_cudnn_attention,
            call,
            self.head_dims(call.head_dim, call.value_dim),
            vendor.needs_bias(call),
        )

    def run_forward(self, tile: Tile) -> tuple[Tensor, Tensor]:
        mask = tile.additive_mask()
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *tile.heads_first(), _bias(tile, mask), True, 0.0, tile.block.is_causal, False, scale=tile.scoring.scale
        )
        return out.transpose(1, 2), tile.mark_empty_rows(lse[..., 0], mask)

    def run_backward(self, tile: Tile, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        unused_seed = merged.lse.new_empty((), dtype=torch.int64)  # read only for dropout
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward.default(
            merged.dout.transpose(1, 2),
            *tile.heads_first(),
            merged.out.transpose(1, 2),
            merged.lse[..., None],
            unused_seed,
            unused_seed,
            _bias(tile, tile.additive_mask()),
            None,
            None,
            tile.block.queries,
            tile.block.keys,
            0.0,
            tile.block.is_causal,
            scale=tile.scoring.scale,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _bias(tile: Tile, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else aligned_bias(mask, tile.query.dtype)


KERNEL = CudnnKernel()
