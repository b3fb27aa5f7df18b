"""Blocks that are chosen for each head, without Triton: each block of queries attends to a copy of the keys it sees.

It reads the choice on the host. That is free on a CPU; on a GPU it waits for the device, so `auto` takes Triton there.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks import chunked
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import EMPTY, FULL, PATTERN_BITS, KernelRequest, Merged, Sparsity
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.ops import FusedOps
from cp_kernels.plan.block import Block
from cp_kernels.plan.runs import consecutive


class _Part(NamedTuple):
    """The queries of one block, in the batch rows and heads that share a choice, with the keys that they see."""

    queries: tuple[slice, slice, slice]  # batch, tokens, heads
    kv_heads: slice
    keys: Tensor  # their rows
    inputs: BlockInputs

    def of_lse(self, lse: Tensor) -> Tensor:
        batch, tokens, heads = self.queries
        return lse[batch, heads, tokens]


class SparseKernel(BlockwiseKernel):
    """`inner` computes the parts, and must take a bias."""

    band_rows = 4096

    def __init__(self, inner: BlockwiseKernel) -> None:
        self.name, self._inner = inner.name, inner

    def why_not(self, request: KernelRequest) -> str | None:
        return self._inner.why_not(request._replace(bias=True))

    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        batch, queries, heads, _ = inputs.query.shape
        out = inputs.query.new_empty((batch, queries, heads, inputs.value.shape[3]), dtype=torch.float32)
        lse = out.new_full((batch, heads, queries), -torch.inf)
        for part in _parts(inputs):
            out[part.queries], part.of_lse(lse)[:] = self._inner.forward(part.inputs, ops)
        return out, lse

    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in inputs[:3])
        lse = merged.lse.masked_fill(merged.lse == -torch.inf, 0.0)  # as `with_finite_lse` explains
        for part in _parts(inputs):
            own = Merged(merged.out[part.queries], merged.dout[part.queries], part.of_lse(lse))
            dq[part.queries], *gradients = self._inner.backward(part.inputs, own, ops)
            for total, gradient in zip((dk, dv), gradients, strict=True):
                total[part.queries[0], :, part.kv_heads].index_add_(1, part.keys, gradient.float())
        return dq, dk, dv


def hidden_pairs(sparsity: Sparsity, queries: Tensor, keys: Tensor) -> Tensor:
    """Return bool (1 or batch, 1 or heads, queries, keys), from their global positions: True where a pair is hidden."""
    states = sparsity.states[:, :, queries[:, None] // sparsity.q_size, keys // sparsity.k_size]
    if sparsity.patterns is None:
        return states == EMPTY
    rows, columns = queries[:, None] % sparsity.q_size, keys % sparsity.k_size
    return (sparsity.patterns[states, rows, columns // PATTERN_BITS] >> (columns % PATTERN_BITS).int()) & 1 != 0


def _parts(inputs: BlockInputs) -> Iterator[_Part]:
    sparsity, positions, (batch, _, heads, _) = inputs.scoring.sparsity, inputs.positions, inputs.query.shape
    assert sparsity is not None and positions is not None
    by_row, by_head = (size > 1 for size in sparsity.states.shape[:2])
    query_blocks, sizes = (positions[0] // sparsity.q_size).unique_consecutive(return_counts=True)
    key_blocks, per_kv = positions[1] // sparsity.k_size, heads // inputs.key.shape[2]
    for block, (start, stop) in zip(query_blocks.tolist(), consecutive(sizes.tolist()), strict=True):
        band = inputs.block.within(start, stop, 0, inputs.block.keys)
        assert band is not None
        for row, head in product(range(batch if by_row else 1), range(heads if by_head else 1)):
            own = sparsity._replace(states=sparsity.states[row : row + 1, head : head + 1])
            states = own.states[0, 0, block, key_blocks[band.k_start : band.k_stop]]
            if len(keys := states.nonzero()[:, 0] + band.k_start):
                some = (slice(row, row + 1 if by_row else batch), slice(head, head + 1 if by_head else heads))
                kv_heads = slice(head // per_kv, (some[1].stop - 1) // per_kv + 1)
                hidden = _hidden(own, positions, band, keys, (states > FULL).nonzero()[:, 0] + band.k_start)
                yield _part(inputs, (some[0], slice(start, stop), some[1]), kv_heads, keys, hidden)


def _hidden(
    sparsity: Sparsity, positions: tuple[Tensor, Tensor], band: Block, keys: Tensor, partial: Tensor
) -> Tensor | None:
    """Return bool (the band's queries, keys), or None if all pairs attend. `partial` are some of the keys."""
    if band.is_full and not len(partial):
        return None
    diagonals = keys - torch.arange(band.q_start, band.q_stop, device=keys.device)[:, None]
    hidden = (diagonals < band.lower) | (diagonals > band.upper)
    in_patterns = hidden_pairs(sparsity, positions[0][band.q_start : band.q_stop], positions[1][partial])
    hidden[:, torch.searchsorted(keys, partial)] |= in_patterns[0, 0]
    return hidden


def _part(
    inputs: BlockInputs, queries: tuple[slice, slice, slice], kv_heads: slice, keys: Tensor, hidden: Tensor | None
) -> _Part:
    assert inputs.positions is not None
    (batch, tokens, heads), query = queries, inputs.query[queries]

    def own(x: Tensor) -> Tensor:
        return x[batch if x.shape[0] > 1 else slice(None), heads if x.shape[1] > 1 else slice(None)]

    mask = None if inputs.mask is None else own(inputs.mask).index_select(2, keys)
    bias = None if inputs.bias is None else own(inputs.bias)[:, :, tokens].index_select(3, keys)
    if hidden is not None:
        bias = torch.where(hidden[None, None], -torch.inf, 0.0 if bias is None else bias)
    scoring = inputs.scoring._replace(sparsity=None).from_head(heads.start)
    if scoring.dropout is not None:
        scoring = scoring._replace(dropout=scoring.dropout._replace(first_row=batch.start))
    # Along any dim but the first, index_select first copies all of a strided tensor.
    key, value = (x.transpose(0, 1)[:, batch, kv_heads].index_select(0, keys).transpose(0, 1) for x in inputs[1:3])
    block = Block(0, query.shape[1], 0, len(keys), 1 - query.shape[1], len(keys) - 1)
    positions = inputs.positions[0][tokens], inputs.positions[1][keys]
    return _Part(queries, kv_heads, keys, BlockInputs(query, key, value, mask, bias, block, scoring, positions))


CPU_FLASH, PLAIN = SparseKernel(cpu_flash.KERNEL), SparseKernel(chunked.KERNEL)
