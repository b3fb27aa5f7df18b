"""aten's cuDNN attention.

Read in torch 2.13's meta kernels and in PyTorch's `MHA.cpp` (commit 01d4728), `attention_backward.cu` (00afd8f) and
`sdp_utils.cpp` (001f694), and run on torch 2.11:
- out and the gradients take the layouts of q, k and v; lse is (batch, heads, queries, 1);
- backward needs out and dout with equal strides, and may look up its plan without regard to their strides or lse's,
  so they must come in the same layout every time;
- the bias is 4-D, in the query's dtype, and aten expands it over batch and queries with strides of 0;
- causality is top-left, and head sizes are multiples of 8.

Backward pads or cuts the blocks that `cudnn_faults` names. `cudnn_varlen` has the variable-length entry.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from cp_kernels.blocks import compat, cudnn_faults, vendor
from cp_kernels.blocks.accumulation import rows_of
from cp_kernels.blocks.contract import HIDDEN_BELOW, KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs, aligned_bias

aten = torch.ops.aten


class CudnnKernel(vendor.VendorKernel):
    name = "cudnn"

    def why_not(self, request: KernelRequest) -> str | None:
        if request.dropout:
            return vendor.NO_DROPOUT
        if request.softcap:
            return vendor.NO_SOFTCAP
        if reason := compat.CUDNN.why_not():
            return reason
        return vendor.why_not_gpu(request, torch.float16, torch.bfloat16) or vendor.why_torch_declines(
            SDPBackend.CUDNN_ATTENTION,
            torch.backends.cuda.can_use_cudnn_attention,
            request,
            vendor.aligned_dims(request.head_dim, request.value_dim),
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
        block, mask = inputs.block, inputs.additive_mask()
        fault = cudnn_faults.fault_on(inputs.query.device)
        parts = cudnn_faults.safe_parts(fault, block.queries, block.keys, block.is_causal, mask is not None)
        if not parts:
            return _backward(inputs, merged, mask)
        # A padded query has no gradient, and weights of zero.
        rows = parts[0].padded_queries
        inputs = inputs._replace(query=padded(inputs.query, rows))
        merged = Merged(
            padded(merged.out, rows), padded(merged.dout, rows), padded(merged.lse, rows, dim=2, value=-HIDDEN_BELOW)
        )
        dqs, dks, dvs = zip(*(_backward_of_part(inputs, merged, mask, part) for part in parts), strict=True)
        if len(parts) == 1:
            return dqs[0], dks[0], dvs[0]
        return dqs[0].add_(dqs[1]), torch.cat(dks, dim=1), torch.cat(dvs, dim=1)


def _backward_of_part(
    inputs: BlockInputs, merged: Merged, mask: Tensor | None, part: cudnn_faults.Part
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries come padded. The gradients leave without any padding."""
    keys = part.k_stop - part.k_start
    key, value = (padded(rows_of(x, part.k_start, part.k_stop), part.padded_keys) for x in (inputs.key, inputs.value))
    if mask is not None:
        mask = rows_of(mask, part.k_start, part.k_stop, dim=3)
    elif part.padded_keys > keys and not inputs.block.is_causal:
        mask = merged.lse.new_zeros(1, 1, 1, keys)
    if mask is not None:
        mask = padded(mask, part.padded_keys, dim=3, value=-torch.inf)
        mask = mask if mask.shape[2] == 1 else padded(mask, part.padded_queries, dim=2)
    dq, dk, dv = _backward(inputs._replace(key=key, value=value), merged, mask)
    return rows_of(dq, 0, inputs.block.queries), rows_of(dk, 0, keys), rows_of(dv, 0, keys)


def _backward(inputs: BlockInputs, merged: Merged, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths are the tensors', which may not be the block's."""
    unused_seed = merged.lse.new_empty((), dtype=torch.int64)  # read only for dropout
    lse = merged.lse
    if mask is None and cudnn_faults.reads_lse_by_token(*inputs[:3]):
        lse = lse.new_empty(lse.mT.shape).mT.copy_(lse)
    dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward.default(
        merged.dout.transpose(1, 2),
        *inputs.heads_first(),
        merged.out.transpose(1, 2),
        lse[..., None],
        unused_seed,
        unused_seed,
        _bias(inputs, mask),
        None,
        None,
        inputs.query.shape[1],
        inputs.key.shape[1],
        0.0,
        inputs.block.is_causal,
        scale=inputs.scoring.scale,
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def padded(x: Tensor, length: int, dim: int = 1, value: float = 0.0) -> Tensor:
    """`x`, extended to `length` along `dim`."""
    missing = length - x.shape[dim]
    return pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing), value=value) if missing else x


def _bias(inputs: BlockInputs, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else aligned_bias(mask, inputs.query.dtype)


KERNEL = CudnnKernel()
