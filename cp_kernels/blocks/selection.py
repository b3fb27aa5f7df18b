"""Taking a launch's rows out of a tensor, and handing its results back to the accumulators."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from cp_kernels.blocks.accumulation import rows_of
from cp_kernels.ops.indices import indices
from cp_kernels.plan.runs import Run, Runs, coalesce, with_rows

_MOST_VIEWS = 3  # each costs the accumulator a launch, and spreading them all over one tensor costs about three


class Term(NamedTuple):
    """Some rows of a launch's result, as one block for an accumulator."""

    span: Run  # of the accumulator's rows
    sources: Runs | None  # in the result; None for all of it
    targets: Runs | None = None  # in the span, if they leave gaps in it

    def of(self, result: Tensor, gaps: float | None, dim: int = 1) -> Tensor:
        """`gaps` is their value; with None they are left unwritten."""
        rows = result if self.sources is None else take(result, self.sources, dim)
        if self.targets is None:
            return rows
        shape = (*rows.shape[:dim], self.span[1] - self.span[0], *rows.shape[dim + 1 :])
        spread = rows.new_empty(shape) if gaps is None else rows.new_full(shape, gaps)
        return spread.index_copy_(dim, indices(self.targets).on(rows.device), rows)


def take(x: Tensor, rows: Runs, dim: int = 1) -> Tensor:
    """A view, if they are one run."""
    return rows_of(x, *rows[0], dim) if len(rows) == 1 else x.index_select(dim, indices(rows).on(x.device))


def terms_of(rows: Runs) -> list[Term]:
    """For a result that holds these rows. One that it holds twice goes into two terms, so that no sum needs atomics."""
    if len(rows) == 1:
        return [Term(rows[0], None)]
    terms = []
    for layer in _disjoint_layers(rows):
        sources = [(row, row + stop - start) for (start, stop), row in layer]
        if len(layer) <= _MOST_VIEWS:
            terms += [Term(run, (source,)) for (run, _), source in zip(layer, sources, strict=True)]
        else:
            first, last = layer[0][0][0], layer[-1][0][1]
            targets = coalesce((start - first, stop - first) for (start, stop), _ in layer)
            terms.append(Term((first, last), coalesce(sources), targets if len(targets) > 1 else None))
    return terms


def _disjoint_layers(rows: Runs) -> Iterator[list[tuple[Run, int]]]:
    """As few as the most repeated row needs. Each has its runs in ascending order, with their places in the result."""
    left = sorted(with_rows(rows))
    while left:
        layer, rest, end = [], [], 0
        for run, row in left:
            if run[0] >= end:
                layer.append((run, row))
                end = run[1]
            else:
                rest.append((run, row))
        yield layer
        left = rest
