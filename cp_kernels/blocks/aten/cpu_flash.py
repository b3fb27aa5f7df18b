"""aten's flash attention for the CPU.

Seen in torch 2.13: lse is (batch, heads, queries) and 0 for an empty row; masks must be floating; values must be as
wide as keys; an empty dimension kills the process; and a last stride other than 1 is silently wrong.
"""

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Call, Merged
from cp_kernels.blocks.inputs import Tile
from cp_kernels.blocks.vendor import NO_SOFTCAP, VendorKernel
from cp_kernels.plan.block import Block

aten = torch.ops.aten


class CpuFlashKernel(VendorKernel):
    name = "native (CPU flash)"
    band_rows = 256

    def is_too_thin(self, block: Block) -> bool:
        return False

    def why_not(self, call: Call) -> str | None:
        if call.device.type != "cpu":
            return "it runs on the CPU only"
        return NO_SOFTCAP if call.softcap else None

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        widest = max(head_dim, value_dim)
        return widest, widest

    def takes_view(self, x: Tensor) -> bool:
        # Its matrix products need rows that do not overlap, and it allocates the output in the query's layout.
        (batch, token, head, element), dim = x.stride(), x.shape[3]
        return element == 1 and batch >= dim and token >= dim and head >= dim

    def run_forward(self, tile: Tile) -> tuple[Tensor, Tensor]:
        mask, dtype = tile.additive_mask(), tile.query.dtype
        if tile.key.dtype != dtype:
            tile = tile._replace(key=tile.key.to(dtype), value=tile.value.to(dtype))
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            *tile.heads_first(), 0.0, tile.block.is_causal, attn_mask=mask, scale=tile.scoring.scale
        )
        return out.transpose(1, 2), tile.mark_empty_rows(lse, mask)

    def run_backward(self, tile: Tile, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        # In 16 bits the backward adds up in 16 bits, and is several times slower without hardware for them.
        tensors = (merged.dout, tile.query, tile.key, tile.value, merged.out)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *[(x if x.dtype == torch.float32 else x.float()).transpose(1, 2) for x in tensors],
            merged.lse,
            0.0,
            tile.block.is_causal,
            attn_mask=tile.additive_mask(),
            scale=tile.scoring.scale,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


KERNEL = CpuFlashKernel()
