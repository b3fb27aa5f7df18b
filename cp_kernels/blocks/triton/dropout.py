"""Dropout's arguments for the Triton attention kernels."""

from ctypes import c_int32
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Dropout
from cp_kernels.blocks.dropout import kept_scale, threshold
from cp_kernels.blocks.triton.configs import MAX_BLOCK_MN
from cp_kernels.blocks.triton.operands import padded_length
from cp_kernels.ops.indices import indices
from cp_kernels.plan.runs import Runs
from cp_kernels.triton_kernels.attention.dropout import dropout_hashes
from cp_kernels.triton_kernels.runtime import launching_on


class DropoutInputs(NamedTuple):
    """The defaults turn it off. The hashes are matrices for `operands.for_load_slice`."""

    query_hashes: Tensor | None = None
    key_hashes: Tensor | None = None
    threshold: int = 0
    kept_scale: float | None = None

    @staticmethod
    def of_queries(dropout: Dropout, positions: Runs, query: Tensor) -> "DropoutInputs":
        hashes = _hashes(dropout, positions, query, of_queries=True)
        return DropoutInputs(hashes, None, c_int32(threshold(dropout)).value, kept_scale(dropout))

    def with_keys(self, dropout: Dropout, positions: Runs, key: Tensor) -> "DropoutInputs":
        return self._replace(key_hashes=_hashes(dropout, positions, key, of_queries=False))


def _hashes(dropout: Dropout, positions: Runs, tokens: Tensor, of_queries: bool) -> Tensor:
    batches, length, heads, _ = tokens.shape
    on_device = indices(positions).on(tokens.device)
    assert len(on_device) == length, "dropout needs the position of each token"
    hashes = tokens.new_empty(batches * heads if of_queries else 1, padded_length(length), dtype=torch.int32)
    with launching_on(tokens.device):
        # As int32, whatever the seed: Triton compiles again for a wider integer.
        dropout_hashes[(hashes.numel() // MAX_BLOCK_MN,)](
            positions=on_device, length=length,
            seed_low=c_int32(dropout.seed).value, seed_high=c_int32(dropout.seed >> 32).value,
            heads=heads, first_head=dropout.first_head, hashes=hashes, hashes_stride=hashes.shape[1],
            BLOCK=MAX_BLOCK_MN, OF_QUERIES=of_queries,
        )  # fmt: skip
    return hashes
