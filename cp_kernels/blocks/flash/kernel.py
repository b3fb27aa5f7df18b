"""Flash attention from any of its libraries. Every block is one of its windows, so a step's blocks share a few calls.

It takes no bias, so a boolean key mask is applied through the inputs.
In a full block the valid keys are moved together, on the device, for the variable-length entry. In a causal block or a
band that would shift the diagonal, and dropping the masked positions' queries too would lose their outputs. There the
mask goes in an extra channel of q and k instead, as it does for a library without that entry.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from cp_kernels.blocks import vendor
from cp_kernels.blocks.contract import KernelRequest, Merged, Scoring
from cp_kernels.blocks.flash.libraries import BEST_FIRST, Library, Problem
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.blocks.sequences import Lengths, lengths, most_sequences, seen_keys
from cp_kernels.blocks.vendor import resized
from cp_kernels.plan.block import Block
from cp_kernels.plan.launches import FlashWindow, Varlen
from cp_kernels.plan.mask import UNBOUNDED

_EXTRA_CHANNELS = 8  # head sizes are multiples of 8
_LARGE = 2.0**15  # a masked key's channel, negated; exact in fp16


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
        can_compact = self.library.takes_lengths and not (request.causal or request.window)
        needs_channel = request.key_mask is not None and not can_compact
        if needs_channel and request.softcap:
            return 'it cannot hide keys under a softcap in a causal or windowed call; use block="triton" or "native"'
        if reason := vendor.why_not_gpu(request, torch.float16, torch.bfloat16):
            return reason
        padded = partial(self.library.head_dims, grouped=request.heads_per_kv > 1, major=request.capability[0])
        head_dim, value_dim = padded(*vendor.aligned_dims(request.head_dim, request.value_dim))
        return self.library.why_not(request, head_dim) or (
            self.library.why_not(request, padded(head_dim + _EXTRA_CHANNELS, value_dim)[0]) if needs_channel else None
        )

    def head_dims(self, inputs: BlockInputs, extra_channels: int = 0) -> tuple[int, int]:
        head_dim, value_dim = super().head_dims(inputs)
        head_dim += extra_channels
        if (widest := max(head_dim, value_dim)) <= 128:  # the same for every library and GPU
            return widest, widest
        major, _ = torch.cuda.get_device_capability(inputs.query.device)
        return self.library.head_dims(head_dim, value_dim, inputs.query.shape[2] > inputs.key.shape[2], major)

    def needs_plain_torch(self, inputs: BlockInputs) -> bool:
        """A softcap would undo the mask's channel. Rectangles of a `Mask` can join into a triangle that needs it."""
        is_capped = inputs.mask is not None and inputs.scoring.softcap is not None and not inputs.block.is_full
        return is_capped or super().needs_plain_torch(inputs)

    def varlen(self, query: Tensor, value_dim: int, scoring: Scoring, masked: bool) -> Varlen | None:
        if not self.library.takes_lengths:
            return None
        takes = _is_rectangle if masked and scoring.softcap else _takes_any
        return Varlen(takes, most_sequences(query, value_dim), (2**31 - 1) // query.shape[0])

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        (batch, queries, _, _), mask = inputs.query.shape, inputs.mask
        problem, _ = self._problem(inputs)
        out, lse = self.library.forward(problem)
        if problem.lengths is not None:
            out, lse = out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1)
        if mask is None:
            return out, lse
        return resized(out, inputs.value.shape[3]), lse.where(_sees_a_key(inputs, mask), -torch.inf)

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        (out, dout, lse), (batch, _, _, head_dim) = merged, inputs.query.shape
        problem, order = self._problem(inputs)
        out, dout = resized(out, problem.v.shape[-1]), resized(dout, problem.v.shape[-1])
        if problem.lengths is not None:
            out, dout, lse = out.flatten(0, 1), dout.flatten(0, 1), lse.transpose(0, 1).flatten(1).contiguous()
        dq, dk, dv = self.library.backward(problem, out, dout, lse)
        if order is not None and inputs.mask is not None:  # the kernel never writes the rows past the last valid key
            masked = ~inputs.mask.reshape(-1, 1, 1)
            dk, dv = (torch.empty_like(x).index_copy_(0, order, x).masked_fill_(masked, 0) for x in (dk, dv))
        if problem.lengths is not None:
            dq, dk, dv = (x.unflatten(0, (batch, -1)) for x in (dq, dk, dv))
        return resized(dq, head_dim), resized(dk, head_dim), resized(dv, inputs.value.shape[3])

    def _problem(self, inputs: BlockInputs) -> tuple[Problem, Tensor | None]:
        """And the order of its keys, if the valid ones were moved together."""
        problem, mask = _unmasked(inputs), inputs.mask
        if mask is None:
            return _flattened(problem), None
        if problem.causal or problem.window or not self.library.takes_lengths:
            return _flattened(_with_mask_channel(problem, mask, *self.head_dims(inputs, _EXTRA_CHANNELS))), None
        order = _valid_first(mask)
        return _compacted(problem, mask, order), order


def _takes_any(block: Block, window: FlashWindow) -> bool:
    return True


def _is_rectangle(block: Block, window: FlashWindow) -> bool:
    return window == FlashWindow()


def _unmasked(inputs: BlockInputs) -> Problem:
    """flash-attn 2 drops a side of the window that is as long as the keys, and makes a missing side that long.

    Both are right only if there are no more queries than keys. So a taller block goes to the variable-length entry,
    which compares with `max_seqlen_k`, and that may be too large.
    """
    (query, key, value), sequences, given = inputs[:3], inputs.sequences, None
    left, right = FlashWindow.of(inputs.block) if sequences is None else sequences.window
    longest = key.shape[1]
    if sequences is not None and (len(sequences.blocks) > 1 or query.shape[1] > key.shape[1]):
        given = lengths(sequences, query.shape[0], query.device)
        longest = max(given.max_seqlen_q, given.max_seqlen_k)
        # If no sequence had two queries, it would move the heads into their place, and lay lse out to match.
        given = given._replace(max_seqlen_q=max(given.max_seqlen_q, 2), max_seqlen_k=longest)
    causal = (left, right) == (UNBOUNDED, 0)
    window = None if causal or left == right == UNBOUNDED else (min(left, longest - 1), min(right, longest - 1))
    return Problem(query, key, value, inputs.scoring.scale, inputs.scoring.softcap, causal, window, given)


def _flattened(problem: Problem) -> Problem:
    if problem.lengths is None:
        return problem
    return problem._replace(q=problem.q.flatten(0, 1), k=problem.k.flatten(0, 1), v=problem.v.flatten(0, 1))


def _valid_first(mask: Tensor) -> Tensor:
    """The whole batch's keys, reordered so that the valid ones come first and stay in order."""
    return (~mask).flatten().to(torch.uint8).argsort(stable=True)


def _compacted(problem: Problem, mask: Tensor, order: Tensor) -> Problem:
    """The masked keys stay behind the last sequence, so no size depends on the mask and the host need not read it."""
    (batch, queries), keys = problem.q.shape[:2], problem.k.shape[1]
    valid_before = pad(mask.flatten().cumsum(0, dtype=torch.int32), (1, 0))
    if problem.lengths is None:
        query_bounds = torch.arange(0, (batch + 1) * queries, queries, dtype=torch.int32, device=order.device)
        valid = Lengths(query_bounds, valid_before[::keys].contiguous(), queries, keys)
    else:
        valid = problem.lengths._replace(cu_seqlens_k=valid_before.index_select(0, problem.lengths.cu_seqlens_k))
    key, value = (x.flatten(0, 1).index_select(0, order) for x in (problem.k, problem.v))
    return problem._replace(q=problem.q.flatten(0, 1), k=key, v=value, lengths=valid)


def _with_mask_channel(problem: Problem, mask: Tensor, head_dim: int, value_dim: int) -> Problem:
    query, key = resized(problem.q, head_dim), resized(problem.k, head_dim)
    # A masked key's logit falls by 2^24 to 2^25, so its weight is exactly 0. No further: the packages fuse the scale
    # into the exponent, which in a tile of only such keys keeps the logit's rounding error, and fp16 ends at 2^16.
    query[..., -1].fill_(min(2.0 ** (10 - math.frexp(problem.scale)[1]), _LARGE))
    key[..., -1].masked_fill_(~mask.mT, -_LARGE)
    return problem._replace(q=query, k=key, v=resized(problem.v, value_dim))


def _sees_a_key(inputs: BlockInputs, mask: Tensor) -> Tensor:
    """(batch, 1, queries)."""
    valid_before = pad(mask.cumsum(dim=2), (1, 0))
    if inputs.sequences is None:
        rows, block = torch.arange(inputs.block.queries, device=mask.device), inputs.block
        first, stop = ((rows + offset).clamp(0, block.keys) for offset in (block.lower, block.upper + 1))
    else:
        first, stop = seen_keys(inputs.sequences, mask.device)
    return valid_before[..., stop] > valid_before[..., first]


KERNELS = tuple(FlashKernel(library) for library in BEST_FIRST)
