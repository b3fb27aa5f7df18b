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
from cp_kernels.plan.runs import Depths, Run

Partial = tuple[Tensor, Tensor]  # out, and lse as (batch, rows, heads), over some of the keys
Term = TypeVar("Term")


class _Accumulator(ABC, Generic[Term]):
    """Rows that get the same terms form a span: one entry of `depths`."""

    _result: Tensor | None = None
    _total: Tensor | None = None

    def __init__(self, like: Tensor, shape: tuple[int, ...], depths: Depths, ops: FusedOps, most_terms: int) -> None:
        """The result has `shape`, with its rows on dim 1, and `like`'s dtype and device."""
        self.like, self.shape, self.depths, self.ops, self.most_terms = like, shape, depths, ops, most_terms
        self._awaited = [depth for _, _, depth in depths]
        self._all_awaited = sum(self._awaited)
        self._held: dict[int, list[Term]] = {}  # by span

    @abstractmethod
    def _combine(self, terms: list[Term], start: int, stop: int, done: bool) -> Term: ...

    def _spans(self, start: int, rows: int) -> range:
        return range(bisect_left(self.depths, (start,)), bisect_left(self.depths, (start + rows,)))

    def _hold(self, span: int, term: Term) -> None:
        terms = self._held.setdefault(span, [])
        terms.append(term)
        self._awaited[span] -= 1
        self._all_awaited -= 1
        if len(terms) == self.most_terms or not self._awaited[span]:
            self._reduce(span)

    def _reduce(self, span: int) -> None:
        (start, stop, _), done = self.depths[span], not self._awaited[span]
        total = self._combine(self._held.pop(span), start, stop, done)
        if not done:
            self._held[span] = [total]
        elif not self._all_awaited:
            self._total = None

    def _reuse_as_result(self, block: Tensor) -> None:
        """A term that looks like the result is overwritten with it, unless it would idle beside an fp32 total."""
        if self._result is None and block.shape == self.shape and block.dtype == self.like.dtype:
            needs_total = block.dtype != torch.float32 and max(self._awaited, default=0) > self.most_terms
            self._result = block if block.is_contiguous() and not needs_total else None

    def _destination(self, start: int, stop: int, done: bool) -> Tensor:
        if done or self.like.dtype == torch.float32:
            return rows_of(self._whole_result(), start, stop)
        if self._total is None:
            self._total = self.like.new_empty(self.shape, dtype=torch.float32)
        return rows_of(self._total, start, stop)

    def _whole_result(self) -> Tensor:
        if self._result is None:
            self._result = self.like.new_empty(self.shape)
        return self._result

    def _unreached(self) -> list[Run]:
        assert not self._all_awaited, "the plan promised more blocks"
        return [(start, stop) for start, stop, depth in self.depths if depth == 0]


class RowSum(_Accumulator[Tensor]):
    """The sum of gradient blocks."""

    def __init__(self, like: Tensor, shape: tuple[int, ...], depths: Depths, ops: FusedOps, most_terms: int) -> None:
        super().__init__(like, shape, depths, ops, most_terms)
        self._borrowing: set[int] = set()  # spans

    def into(self, result: Tensor) -> "RowSum":
        self._result = result
        return self

    def add(self, start: int, block: Tensor, borrowed: bool = False) -> None:
        """It takes over the block. A borrowed one is only read, and only until `release`."""
        if not borrowed:
            self._reuse_as_result(block)
        for span in self._spans(start, block.shape[1]):
            first, stop, _ = self.depths[span]
            if borrowed:
                self._borrowing.add(span)
            self._hold(span, rows_of(block, first - start, stop - start))

    def release(self) -> None:
        for span in sorted(self._borrowing):
            self._reduce(span)

    def finish(self) -> Tensor:
        for rows in self._unreached():
            self._destination(*rows, done=True).zero_()
        return self._whole_result()

    def _reduce(self, span: int) -> None:
        self._borrowing.discard(span)
        super()._reduce(span)

    def _combine(self, terms: list[Tensor], start: int, stop: int, done: bool) -> Tensor:
        total = self._destination(start, stop, done)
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
        lse = lse.mT
        for span in self._spans(start, out.shape[1]):
            first, stop, depth = self.depths[span]
            self._hold(span, (rows_of(out, first - start, stop - start), rows_of(lse, first - start, stop - start)))
            if in_pairs and self._awaited[span] == depth - 1 > 2:
                self._reduce(span)

    def finish(self) -> tuple[Tensor, Tensor]:
        """out, and lse as (batch, heads, rows)."""
        for rows in self._unreached():
            self._destination(*rows, done=True).zero_()
            rows_of(self._whole_lse(), *rows).fill_(-torch.inf)
        return self._whole_result(), self._whole_lse().mT

    def _combine(self, terms: list[Partial], start: int, stop: int, done: bool) -> Partial:
        outs, lses = zip(*terms, strict=True)
        # lse is never updated in place: all of the threads that share a row read it.
        lse = rows_of(self._whole_lse(), start, stop) if done else self._empty_lse(stop - start)
        out = self._destination(start, stop, done)
        self.ops.merge(outs, lses, out, lse)
        return out, lse

    def _whole_lse(self) -> Tensor:
        if self._lse is None:
            self._lse = self._empty_lse(self.shape[1])
        return self._lse

    def _empty_lse(self, rows: int) -> Tensor:
        """It lies as block kernels have it, with the rows last."""
        batch, _, heads, _ = self.shape
        return self.like.new_empty_strided((batch, rows, heads), (heads * rows, 1, rows), dtype=torch.float32)


def rows_of(tensor: Tensor, start: int, stop: int, dim: int = 1) -> Tensor:
    """A view costs microseconds, and most blocks are whole."""
    return tensor if stop - start == tensor.shape[dim] else tensor.narrow(dim, start, stop - start)
