"""Accumulating blocks of rows into one result, with no pass just to initialise it or to cast it.

The plan says how many blocks each row will get. A row's first block is held as it is, later ones update an fp32
total in place, and the last writes the result in its final dtype.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps
from cp_kernels.plan.runs import Depths

Partial = tuple[Tensor, Tensor]  # out and lse, over some of the keys
Held = TypeVar("Held")


class _Accumulator(Generic[Held]):
    def __init__(self, like: Tensor, shape: tuple[int, ...], depths: Depths, ops: FusedOps) -> None:
        """The result has `shape`, with its rows on dim 1, and `like`'s dtype and device."""
        self.like, self.shape, self.depths, self.ops = like, shape, depths, ops
        self._is_one_block = depths == ((0, shape[1], 1),)  # then there is nothing to keep track of
        self._awaited = [] if self._is_one_block else [depth for _, _, depth in depths]
        self._held: dict[int, Held] = {}  # by span
        self._result: Tensor | None = None
        self._total: Tensor | None = None

    def _spans(self, start: int, rows: int) -> Iterator[tuple[int, slice, slice, bool]]:
        """For each span that a block covers: its index, its rows in the result and in the block, and if it is done."""
        for span in range(bisect_left(self.depths, (start,)), bisect_left(self.depths, (start + rows,))):
            first, stop, _ = self.depths[span]
            self._awaited[span] -= 1
            yield span, slice(first, stop), slice(first - start, stop - start), self._awaited[span] == 0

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
        assert not any(self._awaited), "the plan promised more blocks"
        return [slice(start, stop) for start, stop, depth in self.depths if depth == 0]


class RowSum(_Accumulator[Tensor]):
    """The sum of gradient blocks. It takes over the blocks that it is given."""

    def add(self, start: int, block: Tensor) -> None:
        if self._is_one_block:
            self._result = as_result(block, self.like.dtype)
            return
        for span, rows, block_rows, done in self._spans(start, block.shape[1]):
            total = part = rows_of(block, block_rows)
            if span in self._held:
                total = self._destination(rows, done)
                self.ops.accumulate((self._held.pop(span), part), total)
            elif done:
                self._destination(rows, done).copy_(part)
            if not done:
                self._held[span] = total

    def finish(self) -> Tensor:
        for rows in self._unreached():
            self._destination(rows, done=True).zero_()
        return self._whole_result()


class RowMerge(_Accumulator[Partial]):
    """The online softmax over blocks of attention output. It takes over the blocks that it is given."""

    _lse: Tensor | None = None

    def add(self, start: int, out: Tensor, lse: Tensor, has_empty_rows: bool = False) -> None:
        """`lse` is (batch, heads, rows). Where it is -inf, which `has_empty_rows` allows, `out` may hold anything."""
        if self._is_one_block and has_empty_rows:
            self._merge(_nothing(out, lse), (out, lse), slice(0, self.shape[1]), done=True)
        elif self._is_one_block:
            self._result, self._lse = as_result(out, self.like.dtype), lse.contiguous()
        else:
            for span, rows, block_rows, done in self._spans(start, out.shape[1]):
                block = rows_of(out, block_rows), rows_of(lse, block_rows, dim=2)
                if span in self._held:
                    block = self._merge(self._held.pop(span), block, rows, done)
                elif done:
                    self._merge(_nothing(*block), block, rows, done)
                if not done:
                    self._held[span] = block

    def finish(self) -> Partial:
        for rows in self._unreached():
            self._destination(rows, done=True).zero_()
            self._lse_rows(rows).fill_(-torch.inf)
        return self._whole_result(), self._lse_rows(slice(0, self.shape[1]))

    def _merge(self, earlier: Partial, block: Partial, rows: slice, done: bool) -> Partial:
        # lse is never updated in place: all of the threads that share a row read it.
        out, lse = self._destination(rows, done), self._lse_rows(rows) if done else block[1].new_empty(block[1].shape)
        self.ops.merge((earlier[0], block[0]), (earlier[1].mT, block[1].mT), out, lse.mT)
        return out, lse

    def _lse_rows(self, rows: slice) -> Tensor:
        if self._lse is None:
            batch, queries, heads, _ = self.shape
            self._lse = self.like.new_empty((batch, heads, queries), dtype=torch.float32)
        return rows_of(self._lse, rows, dim=2)


def _nothing(out: Tensor, lse: Tensor) -> Partial:
    """Attention to no key. Merging a block with it copies the block, and zeroes its empty rows."""
    return out, lse.new_full((), -torch.inf).expand_as(lse)


def as_result(block: Tensor, dtype: torch.dtype) -> Tensor:
    """A block that is the whole result becomes it, with no copy where it can."""
    return block.contiguous() if block.dtype == dtype else block.to(dtype, memory_format=torch.contiguous_format)


def rows_of(tensor: Tensor, rows: slice, dim: int = 1) -> Tensor:
    """A view costs microseconds, and most blocks are whole."""
    length = rows.stop - rows.start
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, rows.start, length)
