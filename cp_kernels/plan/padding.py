"""What the host knows of a key mask: for each of a few equal chunks of the keys, whether it hides all, some or none.

A mask slows a vendor's kernel on every pair, so only the mixed chunks get one, and the hidden ones are skipped. Blocks
are cut at the chunks' ends and never at the padding's, since cuDNN builds a plan for each new shape.
"""

from collections.abc import Iterator
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from cp_kernels.plan.expression import UNBOUNDED
from cp_kernels.plan.pieces import aligned
from cp_kernels.plan.runs import Run, Runs, with_rows

# A chunk's state. Those of several ranks' keys, or of several batch rows, combine by "or".
VISIBLE, HIDDEN = 1, 2
MIXED = VISIBLE | HIDDEN

CHUNKS = 32  # a chunk is then at most 3/64 of the keys, and 3/32 of a causal call's pairs
FEWEST_KEYS = 256  # to cut a call at all
_TILE = 128


def chunk_size(keys: int) -> int:
    """A multiple of the kernels' tile, or of as much of one as adds less than half."""
    size = -(-keys // CHUNKS)
    return aligned(size, min(_TILE, 1 << max(size.bit_length() - 2, 0)))


class Chunks(NamedTuple):
    """The states of one batch row's keys, or of all rows'."""

    size: int
    states: bytes

    def of_rows(self, positions: Runs) -> list[tuple[Run, int]]:
        """For a tensor that holds these positions, its longest runs of rows in one state."""
        found: list[tuple[Run, int]] = []
        for (start, stop), state in self._pieces(positions):
            if found and found[-1][1] == state:
                start = found.pop()[0][0]
            found.append(((start, stop), state))
        return found

    def _pieces(self, positions: Runs) -> Iterator[tuple[Run, int]]:
        for (start, stop), row in with_rows(positions):
            for index in range(start // self.size, -(-stop // self.size)):
                first, last = max(start, index * self.size), min(stop, (index + 1) * self.size)
                yield (row + first - start, row + last - start), self.states[index]


Padding = tuple[Chunks, ...]  # one for the whole batch, or one for each row
UNMASKED, ALL_MASKED = (Chunks(UNBOUNDED, bytes([state])) for state in (VISIBLE, MIXED))


@lru_cache(maxsize=64)
def plan_padding(states: bytes, keys: int, rows_may_part: bool = True) -> Padding | None:
    """From `CHUNKS` states for each batch row, or for all. None where cutting would gain too little.

    Rows stay together unless that would mask more chunks than any of them needs. So the batch of a kernel call is the
    whole one, or 1.
    """
    size = chunk_size(keys)
    used = -(-keys // size)
    rows = [states[start : start + used] for start in range(0, len(states), CHUNKS)]
    together = bytes(reduce(or_, column) for column in zip(*rows, strict=True))
    masks_no_more = together.count(MIXED) <= max(1, *(row.count(MIXED) for row in rows))
    if masks_no_more or not rows_may_part or len(rows) > size:  # the last is a batch of many short rows
        rows = [together]
    padding = tuple(Chunks(size, row) for row in rows)
    return padding if masked_share(padding) <= 1 / 2 else None


def masked_share(padding: Padding) -> float:
    """Of the chunks."""
    return sum(row.states.count(MIXED) for row in padding) / sum(len(row.states) for row in padding)
