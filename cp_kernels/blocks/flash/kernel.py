"""Flash attention from any of its libraries. It takes no bias, so a boolean key mask is folded into the inputs.

In a full tile the valid keys are moved together, on the device, for the variable-length entry. In a causal tile or a
band that would shift the diagonal, and dropping the masked positions' queries too would lose their outputs. There the
mask rides in an extra channel of q and k instead.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cp_kernels.blocks import vendor
from cp_kernels.blocks.contract import Call, Merged
from cp_kernels.blocks.flash.libraries import BEST_FIRST, Lengths, Library, Problem
from cp_kernels.blocks.inputs import Tile
from cp_kernels.plan.mask import UNBOUNDED

_EXTRA_CHANNELS = 8  # head sizes are multiples of 8
_LARGE = 2.0**15  # exact in fp16. A masked key's score falls by its square, so its weight is exactly 0.


class FlashKernel(vendor.VendorKernel):
    band_rows = UNBOUNDED  # it has windows of its own

    def __init__(self, library: Library) -> None:
        self.library = library
        self.name = f"flash ({library.name})"

    def why_not(self, call: Call) -> str | None:
        if call.bias or call.key_mask == "additive" or call.key_mask_per_head:
            return 'it takes no bias and no additive or per-head key_mask; use block="cudnn", "triton" or "native"'
        head_dim, _ = self.head_dims(call.head_dim, call.value_dim)
        needs_channel = call.key_mask is not None and (call.causal or call.window)
        if needs_channel and call.softcap:
            return 'it cannot hide keys under a softcap in a causal or windowed call; use block="triton" or "native"'
        return (
            vendor.why_not_gpu(call, torch.float16, torch.bfloat16)
            or self.library.why_not(call, head_dim)
            or (self.library.why_not(call, head_dim + _EXTRA_CHANNELS) if needs_channel else None)
        )

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        widest = max(super().head_dims(head_dim, value_dim))
        return widest, widest

    def run_forward(self, tile: Tile) -> tuple[Tensor, Tensor]:
        if tile.mask is None:
            return self.library.forward(_problem(tile))
        batch, queries, _, head_dim = tile.query.shape
        if tile.block.is_full:
            out, lse = self.library.forward(_compacted(tile, _valid_first(tile.mask)))
            out, lse = out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1)
        else:
            out, lse = self.library.forward(_with_mask_channel(tile, tile.mask))
        return out[..., :head_dim], lse.where(_sees_a_key(tile, tile.mask), -torch.inf)

    def run_backward(self, tile: Tile, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        out, dout, lse = merged
        if tile.mask is None:
            return self.library.backward(_problem(tile), out, dout, lse)
        if not tile.block.is_full:
            dq, dk, dv = self.library.backward(_with_mask_channel(tile, tile.mask), _widened(out), _widened(dout), lse)
            return dq[..., :-_EXTRA_CHANNELS], dk[..., :-_EXTRA_CHANNELS], dv[..., :-_EXTRA_CHANNELS]
        order = _valid_first(tile.mask)
        lse = lse.transpose(0, 1).flatten(1).contiguous()
        dq, *compact = self.library.backward(_compacted(tile, order), out.flatten(0, 1), dout.flatten(0, 1), lse)
        # The kernel never writes the rows past the last valid key.
        masked = ~tile.mask[:, 0, :, None, None]
        dk, dv = (torch.empty_like(x).index_copy_(0, order, x).view(tile.key.shape) for x in compact)
        return dq.view(tile.query.shape), dk.masked_fill_(masked, 0), dv.masked_fill_(masked, 0)


def _problem(tile: Tile) -> Problem:
    block, window = tile.block, None
    if block.has_lower_edge:
        # Both sides are given, and a band is never taller than wide: flash-attn 2 reads a side that is missing, or
        # as long as the keys, in ways that are right only then.
        bottom_right = block.keys - block.queries
        window = (bottom_right - block.lower, block.upper - bottom_right)
    return Problem(tile.query, tile.key, tile.value, *tile.scoring, block.is_causal, window)


def _valid_first(mask: Tensor) -> Tensor:
    """The whole batch's keys, reordered so that the valid ones come first and stay in order."""
    return (~mask).flatten().to(torch.uint8).argsort(stable=True)


def _compacted(tile: Tile, order: Tensor) -> Problem:
    """The masked keys stay behind the last sequence, so no size depends on the mask and the host need not read it."""
    assert tile.mask is not None
    batch, queries = tile.query.shape[:2]
    query_bounds = torch.arange(0, (batch + 1) * queries, queries, dtype=torch.int32, device=order.device)
    key_bounds = pad(tile.mask.sum(dim=(1, 2)).cumsum(0, dtype=torch.int32), (1, 0))
    key, value = (x.flatten(0, 1).index_select(0, order) for x in (tile.key, tile.value))
    lengths = Lengths(query_bounds, key_bounds, queries, tile.block.keys)
    return _problem(tile)._replace(q=tile.query.flatten(0, 1), k=key, v=value, lengths=lengths)


def _with_mask_channel(tile: Tile, mask: Tensor) -> Problem:
    query, key = _widened(tile.query), _widened(tile.key)
    query[..., -1].fill_(_LARGE)
    key[..., -1].masked_fill_(~mask.mT, -_LARGE)
    return _problem(tile)._replace(q=query, k=key, v=_widened(tile.value))


def _widened(x: Tensor) -> Tensor:
    return pad(x, (0, _EXTRA_CHANNELS))


def _sees_a_key(tile: Tile, mask: Tensor) -> Tensor:
    """(batch, 1, queries)."""
    valid_before = pad(mask.cumsum(dim=2), (1, 0))
    rows = torch.arange(tile.block.queries, device=mask.device)
    first, stop = ((rows + offset).clamp(0, tile.block.keys) for offset in (tile.block.lower, tile.block.upper + 1))
    return valid_before[..., stop] > valid_before[..., first]


KERNELS = tuple(FlashKernel(library) for library in BEST_FIRST)
