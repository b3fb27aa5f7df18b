"""aten's memory-efficient attention, the one vendor kernel that takes fp32 on a GPU.

Read in torch 2.13's meta kernels and in PyTorch's `attention_backward.cu` (commit 00afd8f), and run on torch 2.11:
- K/V must have as many heads as Q;
- the bias has the query's dtype and the full (batch, heads, queries, keys) shape, in which strides may be 0;
- lse is padded to a multiple of 32 queries, except on ROCm;
- backward takes the token stride of `out` to be the dense one;
- forward multiplies a key's row by its stride in 32 bits. Earlier releases do so for the bias too (PyTorch's issue
  187227), and in backward. So a block that large is computed in parts.

Its variable-length entry (`kernel_forward.h` and `kernel_backward.h` of torch 2.13) takes a batch of 1 and no bias. lse
is (sequences, heads, longest), padded alike, and backward's workspace grows with that product. Backward counts elements
in 32 bits. A window is the number of keys up to the query's own, and xformers reports NaN in its backward unless the
block is a square. ROCm has other kernels behind the same op, without windows.
"""

import math

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from cp_kernels.blocks import compat, in_parts, vendor
from cp_kernels.blocks.contract import KernelRequest, Merged, Scoring
from cp_kernels.blocks.inputs import BIAS_ALIGNMENT, BlockInputs, aligned_bias
from cp_kernels.blocks.sequences import lengths, most_sequences, places
from cp_kernels.ops import FusedOps
from cp_kernels.plan.block import Block
from cp_kernels.plan.launches import FlashWindow, Sequences, Varlen
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.plan.pieces import aligned

aten = torch.ops.aten
_LSE_ALIGNMENT = 1 if torch.version.hip else 32
_MOST_ELEMENTS = 2**31 - 1


class EfficientKernel(vendor.VendorKernel):
    name = "native (efficient)"

    def why_not(self, request: KernelRequest) -> str | None:
        if request.dropout:
            return vendor.NO_DROPOUT
        if request.softcap:
            return vendor.NO_SOFTCAP
        if reason := compat.EFFICIENT.why_not():
            return reason
        return vendor.why_not_gpu(request, torch.float32, torch.float16, torch.bfloat16) or vendor.why_torch_declines(
            SDPBackend.EFFICIENT_ATTENTION,
            torch.backends.cuda.can_use_efficient_attention,
            request,
            vendor.aligned_dims(request.head_dim, request.value_dim),
            vendor.needs_bias(request),
        )

    def varlen(self, query: Tensor, value_dim: int, scoring: Scoring, masked: bool) -> Varlen | None:
        if masked or torch.version.hip is not None:
            return None
        batch, _, heads, head_dim = query.shape
        most_rows = _MOST_ELEMENTS // (batch * heads * max(vendor.aligned_dims(head_dim, value_dim)))
        return Varlen(_takes, most_sequences(query, value_dim), most_rows, pads=True)

    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        if rows := _rows_of_a_part(inputs):
            return in_parts.forward(self, inputs, rows, ops)
        return super().forward(inputs, ops)

    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        if rows := _rows_of_a_part(inputs):
            return in_parts.backward(self, inputs, merged, rows, ops)
        return super().backward(inputs, merged, ops)

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        if inputs.sequences is not None:
            return _varlen_forward(inputs, inputs.sequences)
        mask = inputs.additive_mask()
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention.default(
            *_inputs(inputs, mask), True, 0.0, inputs.block.is_causal, scale=inputs.scoring.scale
        )
        return out.transpose(1, 2), inputs.mark_empty_rows(lse[..., : inputs.block.queries], mask)

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        if inputs.sequences is None:
            dq, dk, dv = _backward(inputs, merged)
        else:
            dq, dk, dv = _varlen_backward(inputs, inputs.sequences, merged)
        kv_heads = inputs.key.shape[2]
        if kv_heads != inputs.query.shape[2]:
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(dim=3, dtype=torch.float32) for x in (dk, dv))
        return dq, dk, dv


def _rows_of_a_part(inputs: BlockInputs) -> int | None:
    """None if the offsets of the whole block fit, as those of a variable-length call do by `Varlen.most_rows`."""
    if inputs.sequences is not None:
        return None
    (query, key, value), block = inputs[:3], inputs.block
    dense = query.shape[2] * aligned(max(query.shape[3], value.shape[3]), 8)  # K/V too are copied for all heads
    rows = _MOST_ELEMENTS // max(dense, query.stride(1), key.stride(1), value.stride(1))
    if inputs.bias is not None and block.queries * aligned(block.keys, BIAS_ALIGNMENT) > _MOST_ELEMENTS:
        rows = min(rows, math.isqrt(_MOST_ELEMENTS) // BIAS_ALIGNMENT * BIAS_ALIGNMENT)
    return max(rows, 1) if max(block.queries, block.keys) > max(rows, 1) else None


def _takes(block: Block, window: FlashWindow) -> bool:
    return window == FlashWindow() or (window.right == 0 and block.queries == block.keys)


def _backward(inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
    unused_seed = _unused_seed()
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
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _varlen_forward(inputs: BlockInputs, sequences: Sequences) -> tuple[Tensor, Tensor]:
    (batch, queries, _, _), device = inputs.query.shape, inputs.query.device
    mask_type, window = _mask_of(sequences)
    out, lse, *_ = aten._efficient_attention_forward.default(
        *map(_end_to_end, _with_all_heads(inputs)[:3]),
        None,
        *lengths(sequences, batch, device),
        0.0,
        mask_type,
        True,
        scale=inputs.scoring.scale,
        window_size=window,
    )
    sequence, row = places(sequences, batch, device)
    return out[0].unflatten(0, (batch, queries)), lse[sequence, :, row].unflatten(0, (batch, queries)).mT


def _varlen_backward(inputs: BlockInputs, sequences: Sequences, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
    (batch, _, heads, _), device = inputs.query.shape, inputs.query.device
    bounds, (sequence, row) = lengths(sequences, batch, device), places(sequences, batch, device)
    shape = batch * len(sequences.blocks), heads, aligned(bounds.max_seqlen_q, _LSE_ALIGNMENT)
    lse = merged.lse.new_full(shape, torch.inf)
    lse[sequence, :, row] = merged.lse.mT.flatten(0, 1)
    (mask_type, window), unused_seed = _mask_of(sequences), _unused_seed()
    gradients = aten._efficient_attention_backward.default(
        *map(_end_to_end, (merged.dout, *_with_all_heads(inputs)[:3])),
        None,
        _end_to_end(merged.out),
        *bounds,
        lse,
        0.0,
        unused_seed,
        unused_seed,
        mask_type,
        False,
        scale=inputs.scoring.scale,
        window_size=window,
    )
    dq, dk, dv = (x[0].unflatten(0, (batch, -1)) for x in gradients[:3])
    return dq, dk, dv


def _mask_of(sequences: Sequences) -> tuple[int, int | None]:
    """The entry's `custom_mask_type`, in which 1 is causal, and its `window_size`."""
    left, right = sequences.window
    return int(right == 0), None if left == UNBOUNDED else left + 1


def _end_to_end(x: Tensor) -> Tensor:
    """Dense, since the limit on a call's rows takes their stride to be."""
    return x.contiguous().flatten(0, 1)[None]


def _unused_seed() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")  # read only for dropout


def _with_all_heads(inputs: BlockInputs) -> BlockInputs:
    if (per_kv := inputs.query.shape[2] // inputs.key.shape[2]) == 1:
        return inputs
    return inputs._replace(key=inputs.key.repeat_interleave(per_kv, 2), value=inputs.value.repeat_interleave(per_kv, 2))


def _inputs(inputs: BlockInputs, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    batch, queries, heads, _ = inputs.query.shape
    bias = None if mask is None else aligned_bias(mask, inputs.query.dtype).expand(batch, heads, queries, -1)
    return *_with_all_heads(inputs).heads_first(), bias


KERNEL = EfficientKernel()
