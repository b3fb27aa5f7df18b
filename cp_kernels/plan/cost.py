"""What a choice costs: the work of a set of queries, and the mesh for a model."""

from bisect import bisect_right
from itertools import accumulate, pairwise

from cp_kernels.plan.mask import Mask
from cp_kernels.plan.runs import Runs

_TOLERATED_IDLE = 1.15  # the busiest Ulysses rank's heads over the mean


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


def choose_degrees(world: int, heads: int, kv_heads: int, ranks_per_node: int) -> tuple[int, int]:
    """(ring, ulysses). Ulysses sends less than a ring and needs no merge, so it gets as many ranks as it can use.

    It stays within a node, whose links carry an all-to-all well, and stops where ranks would idle for want of heads
    or would each need a copy of the same K/V head.
    """

    def suits(ulysses: int) -> bool:
        busiest = -(-heads // ulysses)
        fits = world % ulysses == 0 and ranks_per_node % ulysses == 0
        return fits and ulysses <= kv_heads and busiest * ulysses <= _TOLERATED_IDLE * heads

    ulysses = max(filter(suits, range(1, world + 1)))
    return world // ulysses, ulysses
