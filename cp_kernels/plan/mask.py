"""Masks as statements about global positions, and the blocks that they leave visible."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from cp_kernels.plan.block import Block, tight
from cp_kernels.plan.runs import Runs

UNBOUNDED = 1 << 60

# For each document that a rank has tokens of: (first position, last position + 1, row of the first).
Segments = dict[int, list[tuple[int, int, int]]]


@dataclass(frozen=True)
class Mask:
    """A query sees a key of its own document when `query - left <= key <= query + right`. Causal is `right=0`."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    documents: tuple[int, ...] = (0, UNBOUNDED)  # boundaries, ascending from 0

    def pairs(self, queries: int, keys: int) -> int:
        """How many pairs are visible in a whole sequence. With documents, there are as many keys as queries."""
        if len(self.documents) == 2:
            block = tight(0, queries, 0, keys, -self.left, self.right)
            return block.pairs if block else 0
        total = queries
        for start, stop in pairwise(self.documents):
            for side in (self.left, self.right):
                reach = min(side, stop - start)
                total += reach * (stop - start) - reach * (reach + 1) // 2
        return total

    def segments(self, runs: Runs) -> Segments:
        """The runs, cut at the document boundaries."""
        segments: Segments = {}
        row = 0
        for start, stop in runs:
            while start < stop:
                document = bisect_right(self.documents, start)
                end = min(stop, self.documents[document])
                segments.setdefault(document, []).append((start, end, row))
                row += end - start
                start = end
        return segments

    def blocks(self, queries: Segments, keys: Segments) -> list[Block]:
        """Every visible pair, once, in the rows of the two ranks."""
        blocks = []
        for document, query_segments in queries.items():
            for q_start, q_stop, q_row in query_segments if document in keys else ():
                for k_start, k_stop, k_row in keys[document]:
                    same_position = (k_row - k_start) - (q_row - q_start)  # the diagonal on which key == query
                    block = tight(
                        q_row,
                        q_row + q_stop - q_start,
                        k_row,
                        k_row + k_stop - k_start,
                        same_position - self.left,
                        same_position + self.right,
                    )
                    if block is not None:
                        blocks.append(block)
        return blocks
