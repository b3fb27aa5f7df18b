"""The one shortcut: a call of one block has nothing to send or to merge, and if short its time is mostly the host's."""

from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.blockwise import BlockwiseKernel, with_finite_lse
from cp_kernels.blocks.contract import Merged
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.parallel.runner import Gradients, Inputs, Kernels, Results
from cp_kernels.plan.block import Block


class SingleBlock(NamedTuple):
    """It gives what a ring of one would, for a call without sinks, a bias or dropout."""

    block: Block
    kernel: BlockwiseKernel
    kernels: Kernels

    def forward(self, inputs: Inputs) -> Results:
        query, key, value, _, mask, _ = inputs
        _, ops, scoring, out_dtype = self.kernels
        widened = query if query.dtype == out_dtype else query.to(out_dtype)
        out, lse = self.kernel.forward(BlockInputs(widened, key, value, mask, None, self.block, scoring), ops)
        if mask is None:
            return Results.rounded(_as_result(out, out_dtype), lse.contiguous(), query.dtype)
        new_out, new_lse = widened.new_empty(out.shape), lse.new_empty(lse.shape)
        ops.merge([out], [lse.mT], new_out, new_lse.mT)  # which zeroes the rows that see no key
        return Results.rounded(new_out, new_lse, query.dtype)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        query, keys, (_, ops, scoring, _) = inputs.query, inputs.keys, self.kernels
        merged = with_finite_lse(Merged(results.unrounded, dout, results.lse), keys)
        dq, dk, dv = self.kernel.backward(BlockInputs(query, *keys, self.block, scoring), merged, ops)
        return Gradients(_as_result(dq, query.dtype), _as_result(dk, query.dtype), _as_result(dv, query.dtype))

    def from_head(self, head: int) -> "SingleBlock":
        return self

    def describe(self, inputs: Inputs) -> str:
        return "one block"


def _as_result(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.contiguous() if x.dtype == dtype else x.to(dtype, memory_format=torch.contiguous_format)
