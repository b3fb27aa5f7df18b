"""The unit of work: a rectangle of queries and keys, crossed by a band of visible diagonals."""

from collections.abc import Iterable
from typing import NamedTuple


class Block(NamedTuple):
    """Query row q sees key row k when both are in range and `lower <= k - q <= upper`.

    Rows count from the start of the rank's queries and of the step's keys, not from the block's corner.
    Blocks made by `tight` have no row, column or bounding diagonal without a visible pair.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    lower: int
    upper: int

    @property
    def queries(self) -> int:
        return self.q_stop - self.q_start

    @property
    def keys(self) -> int:
        return self.k_stop - self.k_start

    @property
    def has_lower_edge(self) -> bool:
        """Whether the first keys are hidden from the last queries, as a window hides them."""
        return self.lower > self.k_start - (self.q_stop - 1)

    @property
    def has_upper_edge(self) -> bool:
        """Whether the last keys are hidden from the first queries, as causality hides them."""
        return self.upper < self.k_stop - 1 - self.q_start

    @property
    def is_full(self) -> bool:
        return self.lower <= self.k_start - (self.q_stop - 1) and self.upper >= self.k_stop - 1 - self.q_start

    @property
    def is_causal(self) -> bool:
        """A square's lower triangle: the one shape on which top-left and bottom-right causality agree."""
        q_start, q_stop, k_start, k_stop, lower, upper = self  # each launch asks, so it calls no other property
        return 1 < q_stop - q_start == k_stop - k_start and upper == k_start - q_start and lower <= k_start - q_stop + 1

    @property
    def has_one_key_a_row(self) -> bool:
        """A single column, or a single diagonal."""
        return self.k_stop - self.k_start == 1 or self.lower == self.upper

    @property
    def pairs(self) -> int:
        """The number of visible (query, key) pairs, for a tight block."""
        above = self.k_stop - 1 - self.q_start - self.upper
        below = self.lower - (self.k_start - (self.q_stop - 1))
        return self.queries * self.keys - above * (above + 1) // 2 - below * (below + 1) // 2

    def move_keys(self, rows: int) -> "Block":
        return Block(
            self.q_start, self.q_stop, self.k_start + rows, self.k_stop + rows, self.lower + rows, self.upper + rows
        )

    def at_origin(self) -> "Block":
        """Counted from its own corner."""
        corner = self.k_start - self.q_start
        return Block(0, self.queries, 0, self.keys, self.lower - corner, self.upper - corner)

    def transposed(self) -> "Block":
        """With the keys as its queries."""
        return Block(self.k_start, self.k_stop, self.q_start, self.q_stop, -self.upper, -self.lower)

    def within(self, q_start: int, q_stop: int, k_start: int, k_stop: int) -> "Block | None":
        """The part of this block that lies in a rectangle."""
        return tight(
            max(q_start, self.q_start),
            min(q_stop, self.q_stop),
            max(k_start, self.k_start),
            min(k_stop, self.k_stop),
            self.lower,
            self.upper,
        )


def tight(q_start: int, q_stop: int, k_start: int, k_stop: int, lower: int, upper: int) -> Block | None:
    """The smallest block with these visible pairs, or None if there are none."""
    q_start, q_stop = max(q_start, k_start - upper), min(q_stop, k_stop - lower)
    k_start, k_stop = max(k_start, q_start + lower), min(k_stop, q_stop + upper)
    if q_start >= q_stop or k_start >= k_stop:
        return None
    return Block(q_start, q_stop, k_start, k_stop, max(lower, k_start - q_stop + 1), min(upper, k_stop - 1 - q_start))


def join(blocks: Iterable[Block], into_bands: bool = False) -> tuple[Block, ...]:
    """Replace neighbours in the list by one block wherever that adds no pair.

    A band costs a vendor kernel a dense mask, so none is made where none was, unless `into_bands`.
    """
    joined: list[Block] = []
    for block in blocks:
        while joined and (hull := _union(joined[-1], block, into_bands)):
            joined.pop()
            block = hull
        joined.append(block)
    return tuple(joined)


def _union(a: Block, b: Block, into_bands: bool) -> Block | None:
    if a.k_stop < b.k_start or b.k_stop < a.k_start or a.q_stop < b.q_start:
        return None
    hull = Block(
        min(a.q_start, b.q_start),
        max(a.q_stop, b.q_stop),
        min(a.k_start, b.k_start),
        max(a.k_stop, b.k_stop),
        min(a.lower, b.lower),
        max(a.upper, b.upper),
    )
    allowed = into_bands or not hull.has_lower_edge or a.has_lower_edge or b.has_lower_edge
    return hull if allowed and hull.pairs == a.pairs + b.pairs else None
