"""The interface that the ring, Ulysses and a single block share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Kernel, Keys, Scoring
from cp_kernels.ops import FusedOps
from cp_kernels.plan.heads import Heads


class Inputs(NamedTuple):
    """A call's tensors on this rank. The first four have gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None  # (heads,), fp32
    key_mask: Tensor | None = None  # (batch, 1 or heads, keys)
    bias: Tensor | None = None  # (1 or batch, 1 or heads, this rank's queries, all keys in global order)

    @property
    def keys(self) -> Keys:
        return Keys(self.key, self.value, self.key_mask, self.bias)

    def some_heads(self, heads: Heads) -> "Inputs":
        if heads.query == (0, self.query.shape[2]):
            return self
        query, kv = slice(*heads.query), slice(*heads.kv)
        return Inputs(
            query=self.query[:, :, query],
            key=self.key[:, :, kv],
            value=self.value[:, :, kv],
            sinks=None if self.sinks is None else self.sinks[query],
            key_mask=_unless_shared(self.key_mask, query),
            bias=_unless_shared(self.bias, query),
        )


class Results(NamedTuple):
    out: Tensor  # in the query's dtype
    lse: Tensor  # (batch, heads, queries)
    saved: list[Tensor]  # what else backward needs; from a ring or a block, `out` before it was rounded, if it was

    @staticmethod
    def rounded(out: Tensor, lse: Tensor, dtype: torch.dtype) -> "Results":
        return Results(out, lse, []) if out.dtype == dtype else Results(out.to(dtype), lse, [out])

    @property
    def unrounded(self) -> Tensor:
        return self.saved[0] if self.saved else self.out

    def some_heads(self, heads: Heads) -> "Results":
        """For backward."""
        query = slice(*heads.query)
        return Results(self.unrounded[:, :, query], self.lse[:, query], [])


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None  # this rank's share


class Kernels(NamedTuple):
    """Who does the arithmetic, and how."""

    block: Kernel
    ops: FusedOps
    scoring: Scoring
    out_dtype: torch.dtype  # the query's, or fp32


class Runner(Protocol):
    def forward(self, inputs: Inputs) -> Results: ...

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients: ...

    def describe(self, inputs: Inputs) -> str:
        """The schedule of the forward pass, for the log."""


class InnerRunner(Runner, Protocol):
    """What Ulysses runs on all of its group's tokens."""

    def from_head(self, head: int) -> "InnerRunner":
        """For inputs that hold the call's heads from this one on, which dropout must know."""


def join_heads(parts: Sequence[Tensor], dim: int = 2) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _unless_shared(x: Tensor | None, heads: slice) -> Tensor | None:
    return x if x is None or x.shape[1] == 1 else x[:, heads]
