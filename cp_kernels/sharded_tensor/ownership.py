"""Which rank holds each position of a dim. All ranks derive it alike, so it can decide whether they communicate."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from math import prod

import numpy as np
import torch
from torch import Tensor

from cp_kernels.api.sharding import Sharding
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.runs import Layout, Run, count, shares

Spans = tuple[tuple[int, int], ...]  # (rank, how many consecutive positions it holds), from position 0

_MOST_SPANS = 1 << 16  # of a reshaped tensor; beyond that, keeping track costs more than a gather
_CACHED = 512


class Ownership:
    """A rank holds its positions in ascending order. Equal ones are usually one object, which makes comparing quick."""

    def __init__(self, grid: Grid, spans: Spans) -> None:
        self.grid, self.spans = grid, spans
        runs: list[list[Run]] = [[] for _ in range(grid.world)]
        self.length = 0
        for rank, size in spans:
            runs[rank].append((self.length, self.length + size))
            self.length += size
        self.layout = tuple(map(tuple, runs))
        self.runs = self.layout[grid.rank]
        self.local_length = count(self.runs)
        self.shortest = min(map(count, self.layout))
        self._one_run_each = all(len(held) <= 1 for held in runs)
        # Each rank's run, if every rank has exactly one.
        self.bands = tuple(held[0] for held in runs) if self._one_run_each and self.shortest else None
        self._positions: dict[torch.device, Tensor] = {}

    def matches(self, other: "Ownership") -> bool:
        return self is other or (self.spans == other.spans and self.grid == other.grid)

    @cached_property
    def sharding(self) -> Sharding:
        return Sharding._from_layout(self.layout, self.grid)

    def sizes(self) -> set[int]:
        """Return the numbers that rules derive from this: lengths, and the runs' ends among all rows and its own."""
        ends = {end for run in self.runs for end in run}
        group = sum(count(self.layout[rank]) for rank in self.grid.ulysses_peers)
        return {self.length, self.local_length, group, *ends, *map(self.rows_before, ends)}

    def owners(self) -> np.ndarray:
        """The rank of each position."""
        return np.repeat(*np.array(self.spans, dtype=np.int64).reshape(-1, 2).T)

    def rows_before(self, position: int) -> int:
        return sum([min(stop, position) - start for start, stop in self.runs if start < position])

    def cut(self, x: Tensor, dim: int) -> Tensor:
        """This rank's rows of a whole tensor, perhaps as a view.

        All ranks take the same op: a checkpoint stops recomputing at its last saved tensor, and they must stop alike.
        """
        if self._one_run_each:
            return x.narrow(dim, self.runs[0][0] if self.runs else 0, self.local_length)
        if x.device not in self._positions:
            with torch.inference_mode(False):  # it may be saved for a later call's backward
                held = np.flatnonzero(self.owners() == self.grid.rank)
                self._positions[x.device] = torch.from_numpy(held).to(x.device)
        return x.index_select(dim, self._positions[x.device])


def from_spans(grid: Grid, spans: Iterable[tuple[int, int]]) -> Ownership:
    return _interned(grid, _coalesced(spans))


def from_owners(grid: Grid, owners: np.ndarray) -> Ownership:
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    return from_spans(grid, zip(owners[starts].tolist(), np.diff(starts, append=len(owners)).tolist(), strict=True))


@lru_cache(_CACHED)
def even(grid: Grid, length: int) -> Ownership:
    return from_spans(grid, enumerate(shares(length, grid.world)))


@lru_cache(_CACHED)
def zigzag(grid: Grid, length: int) -> Ownership:
    """Each rank gets a run from either half, so that causal attention gives all the same work."""
    first, second = (list(enumerate(shares(half, grid.world))) for half in (length // 2, length - length // 2))
    return from_spans(grid, first + second[::-1]) if length >= 2 * grid.world else even(grid, length)


def from_layout(grid: Grid, layout: Layout) -> Ownership:
    """Each rank's runs must be in ascending order."""
    runs = sorted((start, stop, rank) for rank, held in enumerate(layout) for start, stop in held)
    return from_spans(grid, [(rank, stop - start) for start, stop, rank in runs])


@lru_cache(_CACHED)
def joined(*parts: Ownership) -> Ownership:
    return from_spans(parts[0].grid, (span for part in parts for span in part.spans))


@lru_cache(_CACHED)
def sliced(source: Ownership, start: int, stop: int) -> tuple[Ownership, slice]:
    """The ownership of positions `start` to `stop`, and this rank's rows of them."""
    rows = slice(source.rows_before(start), source.rows_before(stop))
    return from_spans(source.grid, _between(source.spans, start, stop)), rows


def reshaped(source: Ownership, inner: int, shape: Sequence[int]) -> tuple[int, Ownership] | None:
    """The dim of `shape` that alone tells who holds an element, if one does. A position was `inner` elements."""
    period = source.length * inner
    flat = tuple((rank, size * inner) for rank, size in source.spans)
    for dim in sorted(range(len(shape)), key=lambda dim: -shape[dim]):
        step = prod(shape[dim + 1 :])
        extent = shape[dim] * step
        if any(size % step for _, size in flat):
            continue
        if extent % period == 0 and extent // period * len(flat) <= _MOST_SPANS:
            spans = flat * (extent // period)
        elif period % extent == 0 and period // extent <= _MOST_SPANS:
            spans = _between(flat, 0, extent)
            if _coalesced(spans * (period // extent)) != flat:
                continue
        else:
            continue
        return dim, from_spans(source.grid, ((rank, size // step) for rank, size in spans))
    return None


def aligned(source: Ownership, inner: int, shape: Sequence[int]) -> Ownership | None:
    """For a `shape` that cuts the positions into groups, return even shares of whole groups. Arguments as above."""
    for dim, groups in enumerate(shape):
        if prod(shape[dim:]) == source.length * inner and groups >= source.grid.world and source.length % groups == 0:
            size = source.length // groups
            return from_spans(source.grid, ((rank, held * size) for rank, held in even(source.grid, groups).spans))
    return None


@lru_cache(_CACHED)
def _interned(grid: Grid, spans: Spans) -> Ownership:
    return Ownership(replace(grid, checked=False), spans)  # the model's call has compared the ranks


def _coalesced(spans: Iterable[tuple[int, int]]) -> Spans:
    by_rank = groupby((span for span in spans if span[1]), key=lambda span: span[0])
    return tuple((rank, sum(size for _, size in group)) for rank, group in by_rank)


def _between(spans: Spans, start: int, stop: int) -> Spans:
    found, first = [], 0
    for rank, size in spans:
        found.append((rank, max(0, min(stop, first + size) - max(start, first))))
        first += size
    return _coalesced(found)
