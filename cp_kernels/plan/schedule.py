"""What the planner hands to the ring loop and to the block kernels."""

from dataclasses import dataclass

from cp_kernels.plan.block import Block
from cp_kernels.plan.runs import Runs, count


@dataclass(frozen=True)
class Step:
    """One set of keys that a rank attends to, and the keys that it sends in exchange."""

    blocks: tuple[Block, ...]  # tight; no pair is in two of them, but they may share rows or columns
    rows: Runs  # the rows of the source's K/V that make up this step's keys
    positions: Runs = ()  # the global positions of those keys
    distance: int = 0  # the source is this many ranks behind, and the target as many ahead; 0 is the rank itself
    sent: Runs = ()  # the rows of this rank's K/V that the target needs

    @property
    def keys(self) -> int:
        return count(self.rows)


@dataclass(frozen=True, eq=False)
class Schedule:
    """One rank's steps in one direction. It hashes by identity, so kernels can cache their tables by it."""

    queries: int
    steps: tuple[Step, ...]
