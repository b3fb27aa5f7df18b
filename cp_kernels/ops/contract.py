"""What every implementation of the fused operations does. `tests/ops/` holds each of them to it.

Tensors are (batch, tokens, heads, dim) unless noted and lie on one device. They may have any strides, and inputs may
have strides of 0. Empty tensors are fine. No operation waits for the device, and autograd sees none of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from cp_kernels.plan.pieces import ALIGNMENT, Packing

MAX_TENSORS = 5  # in one launch of pack, unpack or dense: Q, K, V, a key mask and a bias


class Unavailable(RuntimeError):
    """An implementation cannot run on a device. The message gives the reason and the remedy."""


class FusedOps(ABC):
    name: str

    @abstractmethod
    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor], new_out: Tensor, new_lse: Tensor) -> None:
        """Join the attention of the same queries to 1 to `MAX_TERMS` disjoint sets of keys.

        Each out is fp32, fp16 or bf16, and each lse is (batch, tokens, heads) in fp32. The weighted terms are added as
        in `accumulate`. `new_out` may be any one of `outs` itself, but `new_lse` is never an input: other threads may
        still have to read the row's old value.

        A term whose lse is -inf is ignored even if it holds NaN, and a row of only such terms gives zeros and -inf.
        Terms whose lse is +inf share all of the weight. A NaN in an lse makes its row NaN.
        """

    @abstractmethod
    def accumulate(self, terms: Sequence[Tensor], result: Tensor) -> None:
        """Add 1 to `MAX_TERMS` terms in fp32, in the order given, and round once.

        Each tensor is fp32, fp16 or bf16, and `result` may be any one of the terms itself.
        """

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor], packing: Packing, buffer: Tensor) -> None:
        """Copy the pieces of tensors of any dtypes and shapes into the 1-D uint8 buffer, leaving its other bytes."""

    @abstractmethod
    def unpack(self, buffer: Tensor, packing: Packing, tensors: Sequence[Tensor]) -> None:
        """The reverse of `pack`. The pieces of a tensor must not overlap."""

    @abstractmethod
    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copy each source, of up to four dimensions, to a target of the same shape and dtype."""

    def dense(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The tensors with the strides of a new tensor and an aligned start, copying only those that need it.

        `Tensor.contiguous` is not enough: it leaves any stride in a dimension of size 1, and cuDNN compares those too.
        """
        results, sources, targets = [], [], []
        for tensor in tensors:
            if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
                sources.append(tensor)
                tensor = torch.empty_like(tensor, memory_format=torch.contiguous_format)
                targets.append(tensor)
            strides = _dense_strides(tensor.shape)
            results.append(tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides))
        for start in range(0, len(sources), MAX_TENSORS):
            self.copy(sources[start : start + MAX_TENSORS], targets[start : start + MAX_TENSORS])
        return tuple(results)


@lru_cache(maxsize=256)
def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return tuple(strides[::-1])
