"""The fused operations in plain torch: the definition that the kernels follow, and the fallback on any device."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cp_kernels.ops.contract import FusedOps
from cp_kernels.plan.pieces import Packing


class TorchOps(FusedOps):
    name = "torch"

    @torch.no_grad()
    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor) -> None:
        lse = torch.stack(tuple(lses))[..., None]  # (terms, batch, tokens, heads, 1)
        row_max = lse.amax(0)
        # From the gap, since exp(lse - new_lse) would inherit the rounding error of a large new_lse.
        weights = torch.where(lse == row_max, 0, lse - row_max).exp_()  # inf - inf would be NaN
        row_sum = weights.sum(0)
        weights, empty = weights.div_(row_sum), lse == -math.inf
        acc = (outs[0] * weights[0]).masked_fill_(empty[0], 0)
        for out, weight, is_empty in zip(outs[1:], weights[1:], empty[1:], strict=True):
            acc.addcmul_(torch.where(is_empty, 0, out), weight)
        new_out.copy_(acc)
        new_lse.copy_(row_sum.log_().add_(row_max)[..., 0])

    @torch.no_grad()
    def accumulate(self, terms: Sequence[Tensor], result: Tensor) -> None:
        acc = terms[0].to(torch.float32, copy=True)
        for term in terms[1:]:
            acc.add_(term)
        result.copy_(acc)

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor], packing: Packing, buffer: Tensor) -> None:
        for piece, packed in _views(tensors, packing, buffer):
            packed.copy_(piece)

    @torch.no_grad()
    def unpack(self, buffer: Tensor, packing: Packing, tensors: Sequence[Tensor]) -> None:
        for piece, packed in _views(tensors, packing, buffer):
            piece.copy_(packed)

    @torch.no_grad()
    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)


def _views(tensors: Sequence[Tensor], packing: Packing, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece as a view of its tensor and as a view of the buffer."""
    for piece in packing.pieces:
        view = tensors[piece.tensor][:, piece.token_start : piece.token_stop, piece.head_start : piece.head_stop]
        if view.numel():
            size = view.element_size()
            packed = buffer[piece.offset : len(buffer) // size * size].view(view.dtype)
            strides = (piece.batch_stride // size, piece.token_stride // size, view.shape[3], 1)
            yield view, packed.as_strided(view.shape, strides)
