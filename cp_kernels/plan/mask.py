"""What the planner knows of a call's mask: who sees whom, in global positions."""

from dataclasses import dataclass, replace
from functools import cached_property

from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.expression import (
    AND,
    UNBOUNDED,
    BlockMatrix,
    Chosen,
    Combination,
    Documents,
    Expression,
    Rectangles,
    Window,
    leaves,
    operands,
)
from cp_kernels.plan.regions import Regions
from cp_kernels.plan.runs import Layout
from cp_kernels.plan.sweep import regions_of

__all__ = ["UNBOUNDED", "Visibility"]

_FEW_RECTANGLES = 4


@dataclass(frozen=True)
class Visibility:
    """A query sees a key of its own document when `query - left <= key <= query + right`, and the pattern has the pair.

    Causal is `right=0`.
    """

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    documents: tuple[int, ...] | None = None  # boundaries
    pattern: Expression | None = None

    def intersected(self, expression: Expression) -> "Visibility":
        """Windows and documents leave the pattern where they can, so that `Mask.causal()` is `causal=True`."""
        left, right, documents = self.left, self.right, self.documents
        rest = [] if self.pattern is None else list(operands(self.pattern, AND))
        for term in operands(expression, AND):
            if isinstance(term, Window):
                left, right = min(left, term.left), min(right, term.right)
            elif isinstance(term, Documents) and documents in (None, term.boundaries):
                documents = term.boundaries
            else:
                rest.append(term)
        return Visibility(left, right, documents, _all_of(rest) if rest else None)

    @property
    def is_full(self) -> bool:
        return min(self.left, self.right) >= UNBOUNDED and self.pattern is None and not self.has_many_blocks

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The narrowest left and right of any window in it."""
        windows = [Window(self.left, self.right), *(leaf for leaf in self._leaves if isinstance(leaf, Window))]
        return min(window.left for window in windows), min(window.right for window in windows)

    @cached_property
    def has_many_blocks(self) -> bool:
        """Whether a kernel that takes one block at a time may need many small launches."""
        documents = [Documents(self.documents or ()), *(leaf for leaf in self._leaves if isinstance(leaf, Documents))]
        return self.is_sparse or not all(each.hides_nothing for each in documents)

    @cached_property
    def is_sparse(self) -> bool:
        """Whether it has many blocks other than documents. Those share rows, which a variable-length call must copy."""
        if any(isinstance(leaf, (BlockMatrix, Chosen)) for leaf in self._leaves):
            return True
        return sum(len(leaf.corners) for leaf in self._leaves if isinstance(leaf, Rectangles)) > _FEW_RECTANGLES

    @cached_property
    def chosen(self) -> Chosen | None:
        """The term that the kernels apply. There is at most one, and a pair must pass it."""
        return next((leaf for leaf in self._leaves if isinstance(leaf, Chosen)), None)

    def for_layout(self, queries: Layout) -> "Visibility":
        """With no more detail of the chosen blocks than says which keys each rank needs."""
        if self.pattern is None or self.chosen is None:
            return self
        coarse = replace(self.chosen, runs=tuple(sorted(run for runs in queries for run in runs if run[0] < run[1])))
        terms = [coarse if term is self.chosen else term for term in operands(self.pattern, AND)]
        return replace(self, pattern=_all_of(terms))

    def regions(self, queries: int, keys: int) -> Regions:
        """Raises if it does not fit a sequence of these lengths. The result is shared: do not change it."""
        return _regions(self, queries, keys)

    @property
    def _leaves(self) -> list[Expression]:
        return [] if self.pattern is None else list(leaves(self.pattern))


def _all_of(terms: list[Expression]) -> Expression:
    return terms[0] if len(terms) == 1 else Combination(AND, tuple(terms))


@sized_cache(16, 8 << 20, lambda regions, *_: 200 * regions.entries)
def _regions(mask: Visibility, queries: int, keys: int) -> Regions:
    terms: list[Expression] = [] if mask.documents is None else [Documents(mask.documents)]
    terms += [] if mask.pattern is None else operands(mask.pattern, AND)
    expression = _all_of(terms or [Rectangles(((0, queries, 0, keys),))])
    for leaf in leaves(expression):
        if not isinstance(leaf, Window):
            leaf.check_fit(queries, keys)
    return regions_of(expression, queries, keys).within_window(mask.left, mask.right)
