"""What the planner hands to the ring loop and to the block kernels."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from cp_kernels.plan.block import Block
from cp_kernels.plan.pieces import MAX_TERMS
from cp_kernels.plan.runs import Depths, Run, Runs, count, depths


class Route(NamedTuple):
    """Some rows of one rank's K/V that another rank needs. Their dK/dV return the same way."""

    peer: int  # the rank at the other end
    rows: Runs  # in the owner's K/V; never empty


@dataclass(frozen=True)
class Step:
    """One set of keys that a rank attends to, and the keys that it sends in exchange."""

    blocks: tuple[Block, ...]  # tight; no pair is in two of them, but they may share rows or columns
    positions: Runs  # the global positions of the keys, in the order that the blocks count them
    own_rows: Run = (0, 0)  # of this rank's K/V, if the keys are its own
    width: int = 0  # otherwise how many peers the step covers, needed or not; the same on all ranks
    sources: tuple[Route, ...] = ()  # the keys are these routes' rows, end to end
    targets: tuple[Route, ...] = ()

    @cached_property
    def keys(self) -> int:
        return count(self.positions)

    @cached_property
    def sent_keys(self) -> int:
        return sum(count(route.rows) for route in self.targets)


@dataclass(frozen=True, eq=False)
class Schedule:
    """One rank's steps in one direction. It hashes by identity, so kernels can cache their tables by it."""

    queries: int
    steps: tuple[Step, ...]
    query_positions: Runs = ()  # global, in the order that the blocks count them

    @property
    def own_keys(self) -> int:
        return sum(step.keys for step in self.steps if not step.width)

    @cached_property
    def key_gradients(self) -> Depths:
        """How many terms of dK/dV each of this rank's keys gets."""
        computed = (step.own_rows for step in self.steps if step.blocks and not step.width)
        return depths(chain(computed, *(route.rows for step in self.steps for route in step.targets)), self.own_keys)

    @cached_property
    def most_terms(self) -> int:
        """How many partial results of a row may wait to be added at once. Wide steps spend memory to save passes."""
        if any(step.width > 1 for step in self.steps):
            return MAX_TERMS
        # In a forward pass, three 16-bit outputs take less room than two and an fp32 total.
        return 3 if len(self.steps) == 3 and self.steps[-1].width else 2
