"""The work of a set of queries."""

from bisect import bisect_right
from itertools import accumulate, pairwise

from cp_kernels.plan.mask import Mask
from cp_kernels.plan.runs import Runs


class CausalWork:
    """The number of keys that queries see, under a mask whose `right` is 0."""

    def __init__(self, mask: Mask) -> None:
        self._reach, self._starts = mask.left + 1, mask.documents[:-1] or (0,)
        lengths = (stop - start for start, stop in pairwise(self._starts))
        self._before_document = list(accumulate(map(self._of_first, lengths), initial=0))

    def of(self, queries: Runs) -> int:
        return sum(self._before(stop) - self._before(start) for start, stop in queries)

    def _before(self, position: int) -> int:
        document = bisect_right(self._starts, position) - 1
        return self._before_document[document] + self._of_first(position - self._starts[document])

    def _of_first(self, queries: int) -> int:
        """Of a document's first queries: a triangle, and past the window's width a rectangle."""
        growing = min(queries, self._reach)
        return growing * (growing + 1) // 2 + (queries - growing) * self._reach
