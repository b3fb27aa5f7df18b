"""A block together with its tensors: what a blockwise kernel computes at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.bundles import hidden_in
from cp_kernels.blocks.contract import HIDDEN_BELOW, Keys, Merged, Scoring
from cp_kernels.blocks.selection import take
from cp_kernels.plan.block import Block
from cp_kernels.plan.launches import Launch, Sequences
from cp_kernels.plan.pieces import aligned
from cp_kernels.plan.runs import Runs

Positions = tuple[Tensor, Tensor]  # global: of the queries, and of the keys

BIAS_ALIGNMENT = 16  # elements; what torch's SDPA pads a mask's rows to before its GPU kernels see it


class BlockInputs(NamedTuple):
    """The tensors hold the block's rows and no others, and the block counts from their first."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # as in `Keys`
    bias: Tensor | None
    block: Block
    scoring: Scoring
    positions: Positions | None = None  # only if the scoring needs them
    sequences: Sequences | None = None  # only for a kernel with a variable-length entry; they then say who sees whom

    @staticmethod
    def of(
        query: Tensor, keys: Keys, block: Block, scoring: Scoring, positions: Positions | None = None
    ) -> "BlockInputs":
        launch = Launch(((block.q_start, block.q_stop),), ((block.k_start, block.k_stop),), block.at_origin(), True)
        return BlockInputs.of_launch(query, keys, launch, scoring, positions)

    @staticmethod
    def of_launch(
        query: Tensor, keys: Keys, launch: Launch, scoring: Scoring, positions: Positions | None
    ) -> "BlockInputs":
        rows, columns, block, masked, sequences, bundle = launch
        bias = take(take(keys.bias, rows, dim=2), columns, dim=3) if masked and keys.bias is not None else None
        if bundle is not None:
            bias = torch.where(hidden_in(bundle, query.device), -torch.inf, 0.0 if bias is None else bias)
        return BlockInputs(
            take(query, rows),
            take(keys.key, columns),
            take(keys.value, columns),
            take(keys.mask, columns, dim=2) if masked and keys.mask is not None else None,
            bias,
            block,
            scoring,
            None if positions is None else (take(positions[0], rows, dim=0), take(positions[1], columns, dim=0)),
            sequences,
        )

    def part(self, block: Block) -> "BlockInputs":
        keys = Keys(self.key, self.value, self.mask, self.bias)
        return BlockInputs.of(self.query, keys, block, self.scoring, self.positions)

    def heads_first(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as (batch, heads, tokens, dim) views, as aten takes them."""
        return self.query.transpose(1, 2), self.key.transpose(1, 2), self.value.transpose(1, 2)

    def hidden_pairs(self) -> Tensor:
        """Return bool (queries, keys), True outside the block's band."""
        everything = self.query.new_ones((self.block.queries, self.block.keys), dtype=torch.bool)
        return everything.triu(self.block.upper + 1) | everything.tril(self.block.lower - 1)

    def additive_mask(self) -> Tensor | None:
        """Return whatever a kernel's causal flag cannot say, as fp32 (1 or batch, 1 or heads, 1 or queries, keys).

        Hidden pairs are -inf. A key mask alone stays one row.
        """
        terms = []
        if self.mask is not None:
            mask = self.mask[:, :, None]
            terms.append(_additive(~mask) if mask.dtype == torch.bool else mask)
        if self.bias is not None:
            terms.append(hide_lowest(self.bias))
        if not (self.block.is_full or self.block.is_causal):
            terms.append(_additive(self.hidden_pairs())[None, None])
        return sum(terms[1:], terms[0]) if terms else None

    def mark_empty_rows(self, lse: Tensor, additive_mask: Tensor | None) -> Tensor:
        """Return lse with -inf where a query sees no key. Vendors give 0, +inf or NaN there."""
        if self.mask is None and self.bias is None:
            return lse
        assert additive_mask is not None
        any_visible, first_visible = (additive_mask != -torch.inf).max(dim=-1)
        if self.block.is_causal:
            any_visible = any_visible & (first_visible <= torch.arange(self.block.queries, device=lse.device))
        return lse.where(any_visible, -torch.inf)


def merged_rows(merged: Merged, block: Block) -> Merged:
    return take_merged(merged, ((block.q_start, block.q_stop),))


def take_merged(merged: Merged, rows: Runs) -> Merged:
    if rows == ((0, merged.out.shape[1]),):
        return merged
    return Merged(take(merged.out, rows), take(merged.dout, rows), take(merged.lse, rows, dim=2))


def hide_lowest(additive: Tensor) -> Tensor:
    """Return it as fp32, with -inf for the values that stand for it."""
    additive = additive.float()
    return additive.masked_fill(additive <= HIDDEN_BELOW, -torch.inf)


def aligned_bias(additive_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask in the query's dtype, with every row on a 16-byte boundary, as GPU kernels read it."""
    *outer, keys = additive_mask.shape
    padded = additive_mask.new_zeros((*outer, aligned(keys, BIAS_ALIGNMENT)), dtype=dtype)
    # A finite value beyond fp16's range must stay finite: its row is not an empty one.
    finite = additive_mask.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return padded[..., :keys].copy_(finite.where(additive_mask.isfinite(), additive_mask))


def _additive(hidden: Tensor) -> Tensor:
    return torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
