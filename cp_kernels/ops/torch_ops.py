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
    def merge(
        self, out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor, new_out: Tensor, new_lse: Tensor
    ) -> None:
        new_out.copy_(_share(out, lse, block_lse).add_(_share(block_out, block_lse, lse)))
        new_lse.copy_(torch.logaddexp(lse, block_lse))

    @torch.no_grad()
    def accumulate(self, total: Tensor, block: Tensor, result: Tensor) -> None:
        result.copy_(total.float() + block)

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


def _share(out: Tensor, lse: Tensor, other_lse: Tensor) -> Tensor:
    """One side's term of the merged output, in fp32."""
    # From the gap, since exp(lse - new_lse) would inherit the rounding error of a large new_lse.
    weight = torch.sigmoid(lse - other_lse)
    return (out * weight[..., None]).masked_fill_((lse == -math.inf)[..., None], 0)


def _views(tensors: Sequence[Tensor], packing: Packing, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece as a view of its tensor and as a view of the buffer."""
    for piece in packing.pieces:
        view = tensors[piece.tensor][:, piece.token_start : piece.token_stop, piece.head_start : piece.head_stop]
        if view.numel():
            size = view.element_size()
            packed = buffer[piece.offset : len(buffer) // size * size].view(view.dtype)
            strides = (piece.batch_stride // size, piece.token_stride // size, view.shape[3], 1)
            yield view, packed.as_strided(view.shape, strides)
