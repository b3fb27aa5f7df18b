"""Attention in plain torch and fp32, a few queries at a time. It takes every call, in memory linear in the length."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cp_kernels.blocks import dropout
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs, merged_rows
from cp_kernels.ops import FusedOps
from cp_kernels.plan.block import Block

_CHUNK_QUERIES = 128
_LARGE_SCORE = 256.0  # one fp32 rounding of it changes a weight by 3e-5


class ChunkedKernel(BlockwiseKernel):
    """Inside, tensors are (batch, K/V heads, query heads per K/V head, tokens, dim), so that K/V broadcast."""

    name = "native (plain torch)"
    band_rows = 4096
    call_cost = 1 << 21

    def why_not(self, request: KernelRequest) -> str | None:
        return None

    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        out, lse = self.attend(inputs, torch.float32)
        return self.attend(inputs, torch.float64) if has_large_scores(lse) else (out, lse)

    def attend(self, inputs: BlockInputs, products: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return out and lse. `products` is the dtype in which q . k is summed."""
        outs, lses = [], []
        for _, chunk in _chunks(inputs):
            scores = _masked(chunk, _scores(chunk, products))
            lse = scores.logsumexp(dim=-1, keepdim=True)
            weights = scores.softmax(dim=-1)
            if (factors := _dropout_factors(chunk)) is not None:
                weights *= factors
            outs.append(_ungrouped(weights @ _grouped(chunk.value, chunk)))
            lses.append(lse.flatten(1, 2).squeeze(-1))
        return torch.cat(outs, dim=1), torch.cat(lses, dim=2)

    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (inputs.query, inputs.key, inputs.value))
        scale, softcap, *_ = inputs.scoring
        products = torch.float64 if has_large_scores(merged.lse) else torch.float32
        for block, chunk in _chunks(inputs):
            out, dout, lse = merged_rows(merged, block)
            query, key, value, out, dout = (_grouped(x, chunk) for x in (*chunk[:3], out, dout))
            scores = _scores(chunk, products)
            weights = (_masked(chunk, scores) - lse.unflatten(1, query.shape[1:3])[..., None]).exp_()
            factors = _dropout_factors(chunk)
            dscores = _dp_minus_delta(block, value, out, dout, factors).mul_(scale) * weights
            if factors is not None:
                weights *= factors
            if softcap is not None:
                dscores *= 1 - (scores / softcap).square()
            keys = slice(block.k_start, block.k_stop)
            dq[:, block.q_start : block.q_stop] = _ungrouped(dscores @ key)
            dk[:, keys] += (dscores.flatten(2, 3).mT @ query.flatten(2, 3)).transpose(1, 2)
            dv[:, keys] += (weights.flatten(2, 3).mT @ dout.flatten(2, 3)).transpose(1, 2)
        return dq, dk, dv


def has_large_scores(lse: Tensor) -> bool:
    """Return whether q . k must be summed in fp64, so that forward and backward get the same fp32 scores.

    A CPU's matrix product rounds differently for each shape, and the two passes cut their blocks differently.
    Backward's weights are exp(score - lse), so their relative error is the scores' absolute one.
    """
    return lse.is_cpu and float(lse.nan_to_num(neginf=0.0).abs_().max()) > _LARGE_SCORE


def _chunks(inputs: BlockInputs) -> Iterator[tuple[Block, BlockInputs]]:
    inputs = inputs._replace(key=inputs.key.float(), value=inputs.value.float())
    queries = max(_CHUNK_QUERIES, _CHUNK_QUERIES**2 // inputs.block.keys)  # more of them where the keys are few
    for start in range(0, inputs.block.queries, queries):
        block = inputs.block.within(start, start + queries, 0, inputs.block.keys)
        assert block is not None
        yield block, inputs.part(block)


def _dp_minus_delta(block: Block, value: Tensor, out: Tensor, dout: Tensor, factors: Tensor | None) -> Tensor:
    """Return (factor * v - out) . dout for each pair. Subtracting first gives exactly 0 where a query has one key."""
    if block.has_one_key_a_row:
        if factors is not None:
            value = value * (factors if block.keys == 1 else factors.diagonal(dim1=-2, dim2=-1)[..., None])
        return (value - out).mul_(dout).sum(dim=-1, keepdim=True)
    products = dout @ value.mT
    return (products if factors is None else products.mul_(factors)).sub_((out * dout).sum(dim=-1, keepdim=True))


def _dropout_factors(inputs: BlockInputs) -> Tensor | None:
    if inputs.scoring.dropout is None:
        return None
    assert inputs.positions is not None
    batch, _, heads, _ = inputs.query.shape
    factors = dropout.factors(inputs.scoring.dropout, batch, heads, *inputs.positions)
    return factors.unflatten(1, (inputs.key.shape[2], -1))


def _grouped(x: Tensor, inputs: BlockInputs) -> Tensor:
    return x.float().transpose(1, 2).unflatten(1, (inputs.key.shape[2], -1))


def _ungrouped(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2)


def _scores(inputs: BlockInputs, products: torch.dtype) -> Tensor:
    scale, softcap, *_ = inputs.scoring
    query, key = (_grouped(x, inputs).to(products) for x in (inputs.query, inputs.key))
    scores = (query @ key.mT).mul_(scale).float()
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def _masked(inputs: BlockInputs, scores: Tensor) -> Tensor:
    if (mask := inputs.additive_mask()) is not None:
        scores = (scores.flatten(1, 2) + mask).view(scores.shape)
    return scores.masked_fill(inputs.hidden_pairs(), -torch.inf) if inputs.block.is_causal else scores


KERNEL = ChunkedKernel()
