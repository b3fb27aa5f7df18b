"""Masks as expressions, and the list of integers in which one reaches an op.

The list is in postfix order, so that `a | b` is a's list, b's, and `OR`. A term is its code and its numbers:

    WINDOW left right
    DOCUMENTS n, then n boundaries
    RECTANGLES n, then n times q_start q_stop k_start k_stop
    BLOCKS rows columns q_size k_size, then each row's bits in words of WORD_BITS, lowest first
    CHOSEN queries keys checksum rows columns q_size k_size, then bits as for BLOCKS unless the checksum is UNKNOWN
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import chain, islice, pairwise
from operator import or_
from typing import NamedTuple

from cp_kernels.plan.runs import Run, Runs, union

WINDOW, DOCUMENTS, RECTANGLES, BLOCKS, OR, AND, CHOSEN = range(7)
CHOSEN_HEADER = 8  # the numbers before its bits
UNKNOWN = -1
WORD_BITS = 63  # of an int64 that is not negative
UNBOUNDED = 1 << 60

_MOST_LEVELS = 128  # of | inside & inside |. The planner follows them by recursion
_SET_BITS = re.compile("1+")


class Strip(NamedTuple):
    """Some consecutive queries that see the same keys."""

    q_start: int
    q_stop: int
    keys: Runs  # ascending, with gaps between them


@dataclass(frozen=True)
class Window:
    """`query - left <= key <= query + right`."""

    left: int
    right: int

    def __repr__(self) -> str:
        left, right = (None if side >= UNBOUNDED else side for side in (self.left, self.right))
        return "Mask.causal()" if (left, right) == (None, 0) else f"Mask.window({left}, {right})"


@dataclass(frozen=True)
class Documents:
    boundaries: tuple[int, ...]

    def __post_init__(self) -> None:
        for before, after in pairwise(self.boundaries):
            if after < before:
                raise ValueError(f"cu_seqlens has {after} after {before}; it must ascend (boundaries, not lengths)")

    def __repr__(self) -> str:
        return f"Mask.documents({list(self.boundaries)})"

    @property
    def hides_nothing(self) -> bool:
        """Whether at most one of the documents has tokens."""
        return len(set(self.boundaries)) <= 2

    def check_fit(self, queries: int, keys: int) -> None:
        if queries != keys:
            raise ValueError(
                f"a mask's cu_seqlens needs as many keys as queries, but there are {keys} and {queries}; "
                "use Mask.rectangles"
            )
        if not self.boundaries or self.boundaries[0] != 0 or self.boundaries[-1] != queries:
            ends = f"runs from {self.boundaries[0]} to {self.boundaries[-1]}" if self.boundaries else "is empty"
            raise ValueError(
                f"cu_seqlens {ends}; it must run from 0 to the whole sequence's length, {queries}, or the mask does "
                f"not fit. If padding follows, append {queries}. If it runs over batch x tokens, reshape the tensors "
                "to a batch of 1"
            )

    def strips(self, queries: int, keys: int) -> list[Strip]:
        return [Strip(*run, (run,)) for run in pairwise(self.boundaries) if run[0] < run[1]]


@dataclass(frozen=True)
class Rectangles:
    corners: tuple[tuple[int, int, int, int], ...]

    def __post_init__(self) -> None:
        for q_start, q_stop, k_start, k_stop in self.corners:
            if not (0 <= q_start <= q_stop and 0 <= k_start <= k_stop):
                raise ValueError(
                    f"Mask.rectangles has {(q_start, q_stop, k_start, k_stop)}; each must be "
                    "(q_start, q_stop, k_start, k_stop), with 0 <= start <= stop"
                )

    def __repr__(self) -> str:
        return f"Mask.rectangles({list(self.corners)})"

    def check_fit(self, queries: int, keys: int) -> None:
        for rectangle in self.corners:
            if rectangle[1] > queries or rectangle[3] > keys:
                raise ValueError(
                    f"the mask does not fit: Mask.rectangles has {rectangle}, but the whole sequence has {queries} "
                    f"queries and {keys} keys; build it for these lengths"
                )

    def strips(self, queries: int, keys: int) -> list[Strip]:
        by_rows: dict[Run, list[Run]] = {}
        for q_start, q_stop, k_start, k_stop in self.corners:
            if q_start < q_stop and k_start < k_stop:
                by_rows.setdefault((q_start, q_stop), []).append((k_start, k_stop))
        return [Strip(*rows, union(runs)) for rows, runs in sorted(by_rows.items())]


@dataclass(frozen=True)
class BlockMatrix:
    rows: tuple[int, ...]  # bit j of a row: it sees the j-th block of keys
    columns: int
    q_size: int
    k_size: int

    def __repr__(self) -> str:
        visible = sum(row.bit_count() for row in self.rows)
        return f"Mask.blocks(<{visible} of {len(self.rows)} x {self.columns}>, {(self.q_size, self.k_size)})"

    def check_fit(self, queries: int, keys: int) -> None:
        given, needed = (len(self.rows), self.columns), (-(-queries // self.q_size), -(-keys // self.k_size))
        if given != needed:
            raise ValueError(
                f"the mask does not fit: Mask.blocks has a matrix of shape {given}, but the whole sequence's {queries} "
                f"queries and {keys} keys, in blocks of {(self.q_size, self.k_size)}, need {needed}"
            )

    def strips(self, queries: int, keys: int) -> list[Strip]:
        return self.strips_over(tuple(pairwise([*range(0, queries, self.q_size), queries])), keys)

    def strips_over(self, runs: Runs, keys: int) -> list[Strip]:
        """Return each of these ascending runs of queries, with the keys that any query of it sees."""
        ends = [*range(0, keys, self.k_size), keys]

        @cache
        def keys_of(row: int) -> Runs:
            return tuple([(ends[bits.start()], ends[bits.end()]) for bits in _SET_BITS.finditer(f"{row:b}"[::-1])])

        seen = (reduce(or_, self.rows[start // self.q_size : -(-stop // self.q_size)]) for start, stop in runs)
        return [Strip(*run, keys_of(row)) for run, row in zip(runs, seen, strict=True) if row]


@dataclass(frozen=True)
class Chosen:
    """Blocks that a tensor on the device chooses, for each batch row and head. The kernels apply them.

    The planner knows only a bound, by which it spares messages.
    """

    needed: BlockMatrix  # by some batch row or head; all blocks, if the host has not read them
    lengths: tuple[int, int]  # that a `BlockMask` was built for; otherwise UNKNOWN
    checksum: int  # of what the host has read
    runs: Runs | None = None  # of queries. Within one the bound is not refined, so that it makes few blocks

    def __repr__(self) -> str:
        rows, columns, size = len(self.needed.rows), self.needed.columns, (self.needed.q_size, self.needed.k_size)
        read = "" if self.checksum == UNKNOWN else f", checksum {self.checksum:#x}"
        return f"Mask.blocks(<{rows} x {columns} for each head{read}>, {size})"

    def check_fit(self, queries: int, keys: int) -> None:
        if self.lengths not in ((UNKNOWN, UNKNOWN), (queries, keys)):
            raise ValueError(
                f"the mask does not fit: the BlockMask is for {self.lengths[0]} queries and {self.lengths[1]} keys, "
                f"but the whole sequence has {queries} and {keys}; build it for all ranks' tokens, not for a shard"
            )
        self.needed.check_fit(queries, keys)

    def strips(self, queries: int, keys: int) -> list[Strip]:
        return self.needed.strips(queries, keys) if self.runs is None else self.needed.strips_over(self.runs, keys)


@dataclass(frozen=True)
class Combination:
    operator: int  # OR or AND
    terms: tuple["Expression", ...]
    levels: int = field(default=1, compare=False)  # of nesting, as `parse` counts them

    def __repr__(self) -> str:
        terms = (f"({term})" if isinstance(term, Combination) else repr(term) for term in self.terms)
        return (" | " if self.operator == OR else " & ").join(terms)


Rectilinear = Documents | Rectangles | BlockMatrix | Chosen
Expression = Window | Rectilinear | Combination


def leaves(expression: Expression) -> Iterator[Window | Rectilinear]:
    if isinstance(expression, Combination):
        yield from chain.from_iterable(map(leaves, expression.terms))
    else:
        yield expression


def operands(expression: Expression, operator: int) -> tuple[Expression, ...]:
    is_same = isinstance(expression, Combination) and expression.operator == operator
    return expression.terms if isinstance(expression, Combination) and is_same else (expression,)


def outline(expression: Expression) -> list[object]:
    """Return it as short entries, so that a message can point to the first in which two masks differ."""
    if isinstance(expression, Combination):
        name = "any" if expression.operator == OR else "all"
        return [f"{name} of {len(expression.terms)}", *chain.from_iterable(map(outline, expression.terms))]
    if isinstance(expression, Documents):
        return ["documents", *expression.boundaries]
    if isinstance(expression, Rectangles):
        return ["rectangles", *expression.corners]
    if isinstance(expression, BlockMatrix):
        return [expression, *(f"row {index}: {row:#x}" for index, row in enumerate(expression.rows))]
    return [expression]


def parse(program: Sequence[int]) -> Expression:
    """Return the expression that a list of integers encodes. Raise ValueError if it is nested too deeply."""
    numbers = iter(program)
    stack: list[Expression] = []
    for code in numbers:
        if code in (OR, AND):
            second, first = stack.pop(), stack.pop()
            levels = max(_levels_within(first, code), _levels_within(second, code))
            if levels > _MOST_LEVELS:
                raise ValueError(
                    f"mask alternates between | and & more than {_MOST_LEVELS} levels deep. Write it as one union of "
                    "intersections, or as Mask.rectangles or Mask.blocks"
                )
            stack.append(Combination(code, operands(first, code) + operands(second, code), levels))
        else:
            stack.append(_read_term(code, numbers))
    (expression,) = stack
    return expression


def _levels_within(operand: Expression, operator: int) -> int:
    """Return the depth that this operand gives to a combination by `operator`."""
    return operand.levels + (operand.operator != operator) if isinstance(operand, Combination) else 1


def _read_term(code: int, numbers: Iterator[int]) -> Expression:
    if code == WINDOW:
        return Window(*islice(numbers, 2))
    if code == DOCUMENTS:
        return Documents(tuple(islice(numbers, next(numbers))))
    if code == RECTANGLES:
        flat = islice(numbers, 4 * next(numbers))
        return Rectangles(tuple(zip(flat, flat, flat, flat, strict=True)))
    if code == BLOCKS:
        return _read_matrix(numbers, has_bits=True)
    queries, keys, checksum = islice(numbers, 3)
    return Chosen(_read_matrix(numbers, has_bits=checksum != UNKNOWN), (queries, keys), checksum)


def _read_matrix(numbers: Iterator[int], has_bits: bool) -> BlockMatrix:
    rows, columns, q_size, k_size = islice(numbers, 4)
    if not has_bits:
        return BlockMatrix(((1 << columns) - 1,) * rows, columns, q_size, k_size)
    shifts = range(0, columns, WORD_BITS)
    bits = [sum([next(numbers) << shift for shift in shifts]) for _ in range(rows)]
    return BlockMatrix(tuple(bits), columns, q_size, k_size)
