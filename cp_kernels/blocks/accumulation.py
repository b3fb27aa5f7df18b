"""Accumulating blocks of rows into one result, with no pass just to initialise it or to cast it.

The plan says how many terms each row will get. They are held until the last is there, or until `most_terms` are, and
then combined in one pass: into the result, in its final dtype, or else into an fp32 total that counts as one term.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from typing import Generic, TypeVar

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps
from cp_kernels.plan.runs import Depths

Partial = tuple[Tensor, Tensor]  # out and lse, over some of the keys
Term = TypeVar("Term")


class _Accumulator(ABC, Generic[Term]):
    """Rows that get the same terms form a span: one entry of `depths`."""

    def __init__(self, like: Tensor, shape: tuple[int, ...], depths: Depths, ops: FusedOps, most_terms: int) -> None:
        """The result has `shape`, with its rows on dim 1, and `like`'s dtype and device."""
        self.like, self.shape, self.depths, self.ops, self.most_terms = like, shape, depths, ops, most_terms
        self._awaited = [depth for _, _, depth in depths]
        self._all_awaited, self._deepest = sum(self._awaited), max(self._awaited, default=0)
        self._held: dict[int, list[Term]] = {}  # by span
        self._result: Tensor | None = None
        self._total: Tensor | None = None

    @abstractmethod
    def _combine(self, terms: list[Term], rows: slice, done: bool) -> Term: ...

    def _spans(self, start: int, rows: int) -> list[tuple[int, slice]]:
        """The spans that a block covers, each with its rows in the block."""
        covered = range(bisect_left(self.depths, (start,)), bisect_left(self.depths, (start + rows,)))
        return [(span, slice(self.depths[span][0] - start, self.depths[span][1] - start)) for span in covered]

    def _hold(self, span: int, term: Term) -> None:
        terms = self._held.setdefault(span, [])
        terms.append(term)
        self._awaited[span] -= 1
        self._all_awaited -= 1
        if len(terms) == self.most_terms or not self._awaited[span]:
            self._reduce(span)
        if not self._all_awaited:
            self._total = None

    def _reduce(self, span: int) -> None:
        done = not self._awaited[span]
        total = self._combine(self._held.pop(span), slice(*self.depths[span][:2]), done)
        if not done:
            self._held[span] = [total]

    def _reuse_as_result(self, block: Tensor) -> None:
        """A term that looks like the result is overwritten with it, unless it would idle beside an fp32 total."""
        fits = self._result is None and block.shape == self.shape and block.dtype == self.like.dtype
        needs_total = block.dtype != torch.float32 and self._deepest > self.most_terms
        if fits and not needs_total and block.is_contiguous():
            self._result = block

    def _destination(self, rows: slice, done: bool) -> Tensor:
        if done or self.like.dtype == torch.float32:
            return rows_of(self._whole_result(), rows)
        if self._total is None:
            self._total = self.like.new_empty(self.shape, dtype=torch.float32)
        return rows_of(self._total, rows)

    def _whole_result(self) -> Tensor:
        if self._result is None:
            self._result = self.like.new_empty(self.shape)
        return self._result

    def _unreached(self) -> list[slice]:
        assert not self._all_awaited, "the plan promised more blocks"
        return [slice(start, stop) for start, stop, depth in self.depths if depth == 0]


class RowSum(_Accumulator[Tensor]):
    """The sum of gradient blocks."""

    def __init__(
        self,
        like: Tensor,
        shape: tuple[int, ...],
        depths: Depths,
        ops: FusedOps,
        most_terms: int,
        result: Tensor | None = None,
    ) -> None:
        super().__init__(like, shape, depths, ops, most_terms)
        self._result = result
        self._borrowing: set[int] = set()  # spans

    def add(self, start: int, block: Tensor, borrowed: bool = False) -> None:
        """It takes over the block. A borrowed one is only read, and only until `release`."""
        if not borrowed:
            self._reuse_as_result(block)
        for span, rows in self._spans(start, block.shape[1]):
            if borrowed:
                self._borrowing.add(span)
            self._hold(span, rows_of(block, rows))

    def release(self) -> None:
        for span in sorted(self._borrowing):
            self._reduce(span)

    def finish(self) -> Tensor:
        for rows in self._unreached():
            self._destination(rows, done=True).zero_()
        return self._whole_result()

    def _reduce(self, span: int) -> None:
        self._borrowing.discard(span)
        super()._reduce(span)

    def _combine(self, terms: list[Tensor], rows: slice, done: bool) -> Tensor:
        total = self._destination(rows, done)
        if len(terms) > 1:
            self.ops.accumulate(terms, total)
        elif total is not terms[0]:
            total.copy_(terms[0])
        return total


class RowMerge(_Accumulator[Partial]):
    """The online softmax over blocks of attention output. It takes over the blocks that it is given."""

    _lse: Tensor | None = None

    def add(self, start: int, out: Tensor, lse: Tensor) -> None:
        """`lse` is (batch, heads, rows). Where it is -inf, `out` may hold anything."""
        # Merging in pairs is for the least memory. A long ring's fp32 total is then best made from its first block,
        # while only one receive buffer exists.
        in_pairs = self.most_terms == 2 and self.like.dtype != torch.float32
        self._reuse_as_result(out)
        for span, rows in self._spans(start, out.shape[1]):
            self._hold(span, (rows_of(out, rows), rows_of(lse, rows, dim=2)))
            is_first = self._awaited[span] == self.depths[span][2] - 1
            if in_pairs and is_first and self._awaited[span] > 2:
                self._reduce(span)

    def finish(self) -> Partial:
        for rows in self._unreached():
            self._destination(rows, done=True).zero_()
            self._lse_rows(rows).fill_(-torch.inf)
        return self._whole_result(), self._lse_rows(slice(0, self.shape[1]))

    def _combine(self, terms: list[Partial], rows: slice, done: bool) -> Partial:
        # lse is never updated in place: all of the threads that share a row read it.
        out, lse = (
            self._destination(rows, done),
            self._lse_rows(rows) if done else terms[0][1].new_empty(terms[0][1].shape),
        )
        self.ops.merge([term[0] for term in terms], [term[1].mT for term in terms], out, lse.mT)
        return out, lse

    def _lse_rows(self, rows: slice) -> Tensor:
        if self._lse is None:
            batch, queries, heads, _ = self.shape
            self._lse = self.like.new_empty((batch, heads, queries), dtype=torch.float32)
        return rows_of(self._lse, rows, dim=2)


def rows_of(tensor: Tensor, rows: slice, dim: int = 1) -> Tensor:
    """A view costs microseconds, and most blocks are whole."""
    length = rows.stop - rows.start
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, rows.start, length)
