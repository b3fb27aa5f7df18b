"""Flash attention from any of its libraries. It takes no bias, so a boolean key mask is applied through the inputs.

In a full block the valid keys are moved together, on the device, for the variable-length entry. In a causal block or a
band that would shift the diagonal, and dropping the masked positions' queries too would lose their outputs. There the
mask rides in an extra channel of q and k instead, as it does for a library without that entry.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cp_kernels.blocks import vendor
from cp_kernels.blocks.contract import KernelRequest, Merged
from cp_kernels.blocks.flash.libraries import BEST_FIRST, Lengths, Library, Problem
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.plan.mask import UNBOUNDED

_EXTRA_CHANNELS = 8  # head sizes are multiples of 8
_LARGE = 2.0**15  # exact in fp16. A masked key's score falls by its square, so its weight is exactly 0.


class FlashKernel(vendor.VendorKernel):
    band_rows = UNBOUNDED  # it has windows of its own

    def __init__(self, library: Library) -> None:
        self.library = library
        self.name = f"flash ({library.name})"

    def why_not(self, request: KernelRequest) -> str | None:
        if request.dropout:
            return vendor.NO_DROPOUT
        if request.bias or request.key_mask == "additive" or request.key_mask_per_head:
            return 'it takes no bias and no additive or per-head key_mask; use block="cudnn", "triton" or "native"'
        head_dim, _ = self.head_dims(request.head_dim, request.value_dim)
        can_compact = self.library.takes_lengths and not (request.causal or request.window)
        needs_channel = request.key_mask is not None and not can_compact
        if needs_channel and request.softcap:
            return 'it cannot hide keys under a softcap in a causal or windowed call; use block="triton" or "native"'
        return (
            vendor.why_not_gpu(request, torch.float16, torch.bfloat16)
            or self.library.why_not(request, head_dim)
            or (self.library.why_not(request, head_dim + _EXTRA_CHANNELS) if needs_channel else None)
        )

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        widest = max(super().head_dims(head_dim, value_dim))
        return widest, widest

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        if inputs.mask is None:
            return self.library.forward(_problem(inputs))
        batch, queries, _, head_dim = inputs.query.shape
        if inputs.block.is_full and self.library.takes_lengths:
            out, lse = self.library.forward(_compacted(inputs, _valid_first(inputs.mask)))
            out, lse = out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1)
        else:
            out, lse = self.library.forward(_with_mask_channel(inputs, inputs.mask))
        return out[..., :head_dim], lse.where(_sees_a_key(inputs, inputs.mask), -torch.inf)

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        out, dout, lse = merged
        if inputs.mask is None:
            return self.library.backward(_problem(inputs), out, dout, lse)
        if not (inputs.block.is_full and self.library.takes_lengths):
            dq, dk, dv = self.library.backward(
                _with_mask_channel(inputs, inputs.mask), _widened(out), _widened(dout), lse
            )
            return dq[..., :-_EXTRA_CHANNELS], dk[..., :-_EXTRA_CHANNELS], dv[..., :-_EXTRA_CHANNELS]
        order = _valid_first(inputs.mask)
        lse = lse.transpose(0, 1).flatten(1).contiguous()
        dq, *compact = self.library.backward(_compacted(inputs, order), out.flatten(0, 1), dout.flatten(0, 1), lse)
        # The kernel never writes the rows past the last valid key.
        masked = ~inputs.mask[:, 0, :, None, None]
        dk, dv = (torch.empty_like(x).index_copy_(0, order, x).view(inputs.key.shape) for x in compact)
        return dq.view(inputs.query.shape), dk.masked_fill_(masked, 0), dv.masked_fill_(masked, 0)


def _problem(inputs: BlockInputs) -> Problem:
    block, window = inputs.block, None
    if block.has_lower_edge:
        # Both sides are given, and a band is never taller than wide: flash-attn 2 reads a side that is missing, or
        # as long as the keys, in ways that are right only then.
        bottom_right = block.keys - block.queries
        window = (bottom_right - block.lower, block.upper - bottom_right)
    scale, softcap, _ = inputs.scoring
    return Problem(inputs.query, inputs.key, inputs.value, scale, softcap, block.is_causal, window)


def _valid_first(mask: Tensor) -> Tensor:
    """The whole batch's keys, reordered so that the valid ones come first and stay in order."""
    return (~mask).flatten().to(torch.uint8).argsort(stable=True)


def _compacted(inputs: BlockInputs, order: Tensor) -> Problem:
    """The masked keys stay behind the last sequence, so no size depends on the mask and the host need not read it."""
    assert inputs.mask is not None
    batch, queries = inputs.query.shape[:2]
    query_bounds = torch.arange(0, (batch + 1) * queries, queries, dtype=torch.int32, device=order.device)
    key_bounds = pad(inputs.mask.sum(dim=(1, 2)).cumsum(0, dtype=torch.int32), (1, 0))
    key, value = (x.flatten(0, 1).index_select(0, order) for x in (inputs.key, inputs.value))
    lengths = Lengths(query_bounds, key_bounds, queries, inputs.block.keys)
    return _problem(inputs)._replace(q=inputs.query.flatten(0, 1), k=key, v=value, lengths=lengths)


def _with_mask_channel(inputs: BlockInputs, mask: Tensor) -> Problem:
    query, key = _widened(inputs.query), _widened(inputs.key)
    query[..., -1].fill_(_LARGE)
    key[..., -1].masked_fill_(~mask.mT, -_LARGE)
    return _problem(inputs)._replace(q=query, k=key, v=_widened(inputs.value))


def _widened(x: Tensor) -> Tensor:
    return pad(x, (0, _EXTRA_CHANNELS))


def _sees_a_key(inputs: BlockInputs, mask: Tensor) -> Tensor:
    """(batch, 1, queries)."""
    valid_before = pad(mask.cumsum(dim=2), (1, 0))
    rows = torch.arange(inputs.block.queries, device=mask.device)
    first, stop = (
        (rows + offset).clamp(0, inputs.block.keys) for offset in (inputs.block.lower, inputs.block.upper + 1)
    )
    return valid_before[..., stop] > valid_before[..., first]


KERNELS = tuple(FlashKernel(library) for library in BEST_FIRST)
