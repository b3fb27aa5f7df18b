"""cuDNN's variable-length entry, for packed documents.

Read in torch 2.15's and 2.16's `nn/attention/varlen.py`, in PyTorch's `MHA.cpp`, and in cudnn-frontend's SDPA node:
- tensors are (all tokens, heads, dim), lse is a contiguous (heads, all tokens), and there is no window or bias;
- causality is top-left, so a causal sequence must be a square;
- offsets are counted in 32 bits, and backward's workspace grows with sequences x longest, on both sides;
- a plan is built for each number of sequences, pair of longest lengths, and shape of the tensors. Those differ in every
  batch of documents, so all are rounded up to powers of two, and a single block comes here too.

Earlier releases have faults that no shape avoids. torch 2.14 lacks the fixes of PyTorch's PR 194818, and grouped heads.
cuDNN takes empty sequences from 9.25 (cudnn-frontend's issue 943), and before 9.26 has the faults of `cudnn_faults`.
"""

from functools import lru_cache

import torch
from torch import Tensor

from cp_kernels.blocks import compat, cudnn_faults, vendor
from cp_kernels.blocks.contract import KernelRequest, Merged, Scoring
from cp_kernels.blocks.cudnn import CudnnKernel, padded
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.blocks.sequences import Lengths, most_sequences, power_of_two, rounded_lengths
from cp_kernels.plan.block import Block
from cp_kernels.plan.launches import FlashWindow, Sequences, Varlen
from cp_kernels.plan.mask import UNBOUNDED

aten = torch.ops.aten

_FULL, _CAUSAL = FlashWindow(), FlashWindow(UNBOUNDED, 0)
_MOST_ELEMENTS = 2**30 - 1  # rounding up may double them
_FEWEST_ROWS = 1024  # that a tensor is padded to, so that small calls share a plan


class CudnnVarlenKernel(CudnnKernel):
    """A block that the entry cannot take goes to the dense one."""

    name = "cudnn (variable-length)"

    def why_not(self, request: KernelRequest) -> str | None:
        if not request.documents or vendor.needs_bias(request):
            return "it is for packed documents with no window, key_mask or bias"
        if reason := super().why_not(request):
            return reason
        if torch.__version__ < "2.15.0.dev0" or cudnn_faults.version() < 92600:
            return "it needs torch 2.15 and cuDNN 9.26 or later; upgrade torch"
        if reason := compat.CUDNN_VARLEN.why_not():
            return reason
        major, head_dims = request.capability[0], vendor.aligned_dims(request.head_dim, request.value_dim)
        if not (major in (9, 10) if request.assumed_capability else compat.torch_enables_cudnn_varlen(request.device)):
            return "torch does not enable it on this GPU"
        if max(head_dims) > 128 and (major, head_dims) != (10, (192, 128)):
            return "it takes heads of at most 128, and on Blackwell of 192 with values of 128"
        return None

    def varlen(self, query: Tensor, value_dim: int, scoring: Scoring, masked: bool) -> Varlen | None:
        if masked:
            return None
        return Varlen(_takes, most_sequences(query, value_dim), _most_rows(query, value_dim), pads=True, pads_keys=True)

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        if (sequences := _sequences_of(inputs)) is None:
            return super().run_forward(inputs)
        batch, queries, _, _ = inputs.query.shape
        out, lse, *_ = aten._cudnn_attention_forward.default(
            *map(_end_to_end, inputs[:3]),
            None,
            *_lengths(sequences, inputs),
            True,
            0.0,
            sequences.window == _CAUSAL,
            False,
            scale=inputs.scoring.scale,
        )
        return _by_row(out, batch, queries), _by_row(lse.mT, batch, queries).mT

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        if (sequences := _sequences_of(inputs)) is None:
            return super().run_backward(inputs, merged)
        (batch, queries, _, _), keys = inputs.query.shape, inputs.key.shape[1]
        dout, lse = _end_to_end(merged.dout), merged.lse.transpose(0, 1).flatten(1)
        unused_seed = lse.new_empty((), dtype=torch.int64)  # read only for dropout
        dq, dk, dv = aten._cudnn_attention_backward.default(
            dout,
            *map(_end_to_end, (*inputs[:3], merged.out)),
            padded(lse, len(dout)).contiguous(),
            unused_seed,
            unused_seed,
            None,
            *_lengths(sequences, inputs),
            0.0,
            sequences.window == _CAUSAL,
            scale=inputs.scoring.scale,
        )
        return _by_row(dq, batch, queries), _by_row(dk, batch, keys), _by_row(dv, batch, keys)


def _takes(block: Block, window: FlashWindow) -> bool:
    is_square = block.queries == block.keys
    return min(block.queries, block.keys) > 1 and (window == _FULL or (window == _CAUSAL and is_square))


def _most_rows(query: Tensor, value_dim: int) -> int:
    batch, _, heads, head_dim = query.shape
    return _MOST_ELEMENTS // (batch * heads * max(vendor.aligned_dims(head_dim, value_dim)))


def _sequences_of(inputs: BlockInputs) -> Sequences | None:
    """None for a block that must go to the dense entry."""
    block = inputs.block
    if inputs.sequences is not None:
        return inputs.sequences
    fits = max(block.queries, block.keys) <= _most_rows(inputs.query, inputs.value.shape[3])
    return _alone(block) if fits and _takes(block, FlashWindow.of(block)) else None


@lru_cache(maxsize=256)  # which keeps its tables on the device
def _alone(block: Block) -> Sequences:
    return Sequences((block,), FlashWindow.of(block))


def _lengths(sequences: Sequences, inputs: BlockInputs) -> Lengths:
    queries, keys, *longest = rounded_lengths(sequences, inputs.query.shape[0], inputs.query.device)
    # Up to four times the mean, the longest length follows from the other sizes, and so adds no plans.
    floors = (_rows(x) // max((len(queries) - 1) // 4, 1) for x in (inputs.query, inputs.key))
    return Lengths(queries, queries if sequences.window == _CAUSAL else keys, *map(max, longest, floors))


def _rows(x: Tensor) -> int:
    return max(power_of_two(x.shape[0] * x.shape[1]), _FEWEST_ROWS)


def _end_to_end(x: Tensor) -> Tensor:
    """The added rows are in no sequence. They are zeros, since a tile may load them and 0 * NaN is NaN."""
    return padded(x.flatten(0, 1), _rows(x), dim=0).contiguous()


def _by_row(x: Tensor, batch: int, tokens: int) -> Tensor:
    return x[: batch * tokens].unflatten(0, (batch, tokens))


KERNEL = CudnnVarlenKernel()
