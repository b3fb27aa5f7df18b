"""A kernel that is given as plain functions: a user's, or one of `quantized.py`. A built-in one does what it cannot."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.blocks.vendor import VendorKernel
from cp_kernels.ops import FusedOps


class Functions(NamedTuple):
    """As `cp_kernels.register_block` describes them."""

    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    why_not: Callable[[KernelRequest], str | None] = lambda request: None


def has_plain_blocks(request: KernelRequest) -> bool:
    """Whether some of a call's blocks may be what the functions take: rectangles or causal squares of plain scores."""
    return not (request.bias or request.softcap or request.dropout or request.chosen)


class RegisteredKernel(VendorKernel):
    def __init__(self, name: str, functions: Functions, built_in: BlockwiseKernel) -> None:
        self.name, self._functions, self._built_in = name, functions, built_in
        self.band_rows = min(self.band_rows, built_in.band_rows)

    def why_not(self, request: KernelRequest) -> str | None:
        return self._functions.why_not(request)

    def head_dims(self, inputs: BlockInputs) -> tuple[int, int]:
        return inputs.query.shape[3], inputs.value.shape[3]

    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        return super().forward(inputs, ops) if _is_plain(inputs) else self._built_in.forward(inputs, ops)

    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        if self._functions.backward is None or not _is_plain(inputs):
            return self._built_in.backward(inputs, merged, ops)
        return super().backward(inputs, merged, ops)

    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]:
        query, key, value = given = inputs[:3]
        results = self._functions.forward(query, key, value, causal=inputs.block.is_causal, scale=inputs.scoring.scale)
        rows = query.shape[:3]
        expected = {"out": ((*rows, value.shape[3]), query.dtype), "lse": (rows, torch.float32)}
        out, lse = self._checked("forward", results, expected, given)
        return out, lse.mT

    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]:
        assert self._functions.backward is not None
        given = merged.dout, *inputs[:3], merged.out, merged.lse.mT
        results = self._functions.backward(*given, causal=inputs.block.is_causal, scale=inputs.scoring.scale)
        expected = {name: (x.shape, x.dtype) for name, x in zip(("dq", "dk", "dv"), inputs[:3], strict=True)}
        dq, dk, dv = self._checked("backward", results, expected, given)
        return dq, dk, dv

    def _checked(
        self,
        function: str,
        results: Any,
        expected: Mapping[str, tuple[Sequence[int], torch.dtype]],
        given: Sequence[Tensor],
    ) -> list[Tensor]:
        """Return the results as tensors that the merge may overwrite."""
        prefix, device = f'the {function} of block="{self.name}"', given[0].device
        if not isinstance(results, (tuple, list)) or [isinstance(x, Tensor) for x in results] != [True] * len(expected):
            got = [type(x).__name__ for x in results] if isinstance(results, (tuple, list)) else type(results).__name__
            raise TypeError(f"{prefix} returned {got}; it must return the tensors ({', '.join(expected)})")
        for x, (name, (shape, dtype)) in zip(results, expected.items(), strict=True):
            if (x.shape, x.dtype, x.device) != (shape, dtype, device):
                raise ValueError(
                    f"{prefix} returned {name} as {x.dtype} of shape {tuple(x.shape)} on {x.device}; it must be "
                    f"{dtype} of shape {tuple(shape)} on {device}, with the tokens before the heads"
                )
        taken, owned = {x.untyped_storage().data_ptr() for x in given}, []
        for x in results:
            is_shared = x.untyped_storage().data_ptr() in taken or 0 in x.stride()
            taken.add(x.untyped_storage().data_ptr())
            owned.append(x.clone(memory_format=torch.contiguous_format) if is_shared else x)
        return owned


def _is_plain(inputs: BlockInputs) -> bool:
    return inputs.mask is None and (inputs.block.is_full or inputs.block.is_causal)
