"""Unions and intersections of masks, by a sweep over the queries.

The keys that a query sees are intervals between *edges*. An edge is a fixed key, or one of the windows' diagonals. A
mask is the sorted list of its *corners*: the (query, edge) at which an edge begins or ends. So the sweep's work follows
the corners that it reads and writes, however many rectangles lie side by side.
"""

import heapq
from bisect import bisect_left, bisect_right
from itertools import groupby, pairwise
from operator import itemgetter

from cp_kernels.plan.block import Block, tight
from cp_kernels.plan.expression import (
    AND,
    OR,
    UNBOUNDED,
    Combination,
    Expression,
    Rectangles,
    Strip,
    Window,
    leaves,
)
from cp_kernels.plan.regions import Regions, tallest
from cp_kernels.plan.runs import Run

Corners = list[tuple[int, int]]


def regions_of(expression: Expression, queries: int, keys: int) -> Regions:
    if not isinstance(expression, (Window, Combination)):
        strips = expression.strips(queries, keys)
        if all(above.q_stop <= below.q_start for above, below in pairwise(strips)):
            return Regions(tallest(strips), [])
    sweep = _Sweep(expression, queries, keys)
    return sweep.regions(sweep.corners(expression, (0, queries)))


class _Sweep:
    """Edges are numbered in their order along a row.

    Key k is edge `k * stride`. While the j-th diagonal lies past the column c, up to and on the next, it is edge
    `c * stride + 1 + j`. Columns are the keys at which some rectangle begins or ends.
    """

    def __init__(self, expression: Expression, queries: int, keys: int) -> None:
        self._queries, self._keys = queries, keys
        diagonals, columns = set(), {0, keys}
        for leaf in leaves(expression):
            if isinstance(leaf, Window):
                diagonals |= {-leaf.left, leaf.right + 1}
            else:
                columns.update(end for strip in leaf.strips(queries, keys) for run in strip.keys for end in run)
        self._diagonals, self._columns, self._stride = sorted(diagonals), sorted(columns), len(diagonals) + 1

    def corners(self, expression: Expression, rows: Run) -> Corners:
        """Outside `rows` they may describe anything, since an enclosing intersection is empty there."""
        if isinstance(expression, Window):
            return self._of_window(expression, rows)
        if not isinstance(expression, Combination):
            return self._of_strips(expression.strips(self._queries, self._keys))
        if expression.operator == OR:
            return _combine_all([self.corners(term, rows) for term in _with_one_list(expression.terms)], OR)
        parts = []
        for term in sorted(expression.terms, key=_has_window):  # a window is then followed over the others' rows only
            parts.append(part := self.corners(term, rows))
            if not part:
                return []
            rows = max(rows[0], part[0][0]), min(rows[1], part[-1][0])
        return _combine_all(parts, AND)

    def regions(self, corners: Corners) -> Regions:
        """Each interval of keys, for as many queries as it keeps its two edges."""
        edges: list[int] = []
        first_rows: dict[Run, int] = {}
        by_rows: dict[Run, list[Run]] = {}
        bands: list[Block | None] = []
        for row, group in groupby(corners, itemgetter(0)):
            changing = [edge for _, edge in group]
            before = self._intervals_at(edges, changing)
            for edge in changing:
                _toggle(edges, edge)
            after = self._intervals_at(edges, changing)
            for start, stop in before - after:
                first = first_rows.pop((start, stop))
                if start >= 0 and stop >= 0:
                    by_rows.setdefault((first, row), []).append((start, stop))
                else:
                    lower = self._diagonals[~start] if start < 0 else -UNBOUNDED
                    upper = self._diagonals[~stop] - 1 if stop < 0 else UNBOUNDED
                    bands.append(tight(first, row, max(start, 0), self._keys if stop < 0 else stop, lower, upper))
            first_rows |= dict.fromkeys(after - before, row)
        strips = [Strip(*rows, tuple(sorted(runs))) for rows, runs in sorted(by_rows.items())]
        return Regions(strips, sorted(band for band in bands if band is not None))

    def _intervals_at(self, edges: list[int], changing: list[int]) -> set[Run]:
        """Those that touch what a pair of the changing edges flips. An end is a key, or ~j for the j-th diagonal."""
        stride, found = self._stride, set()
        for low, high in zip(changing[::2], changing[1::2], strict=True):
            for index in range(bisect_left(edges, low) & ~1, bisect_right(edges, high), 2):
                start, stop = edges[index : index + 2]
                found.add((-(start % stride) or start // stride, -(stop % stride) or stop // stride))
        return found

    def _of_strips(self, strips: list[Strip]) -> Corners:
        """Strips that share no query need no sweep, so they are first dealt into as few such layers as will do."""
        layers: list[set[tuple[int, int]]] = []
        busy_until: list[tuple[int, int]] = []
        for q_start, q_stop, keys in strips:
            if busy_until and busy_until[0][0] <= q_start:
                _, layer = heapq.heappop(busy_until)
            else:
                layer = len(layers)
                layers.append(set())
            heapq.heappush(busy_until, (q_stop, layer))
            layers[layer] ^= {(row, end * self._stride) for row in (q_start, q_stop) for run in keys for end in run}
        return _combine_all([sorted(layer) for layer in layers], OR)

    def _of_window(self, window: Window, rows: Run) -> Corners:
        (first, last), columns = rows, self._columns
        corners: set[tuple[int, int]] = set()
        for diagonal in (-window.left, window.right + 1) if first < last else ():
            passed = columns[bisect_left(columns, first + diagonal) : bisect_left(columns, last - 1 + diagonal)]
            for start, stop in pairwise([first, *(column + 1 - diagonal for column in passed), last]):
                edge = self._edge(start + diagonal, diagonal)
                corners ^= {(start, edge), (stop, edge)}
        return sorted(corners)

    def _edge(self, key: int, diagonal: int) -> int:
        if not 0 < key <= self._keys:
            return 0 if key <= 0 else self._keys * self._stride
        column = self._columns[bisect_left(self._columns, key) - 1]
        return column * self._stride + 1 + bisect_left(self._diagonals, diagonal)


def _has_window(expression: Expression) -> bool:
    return any(isinstance(leaf, Window) for leaf in leaves(expression))


def _with_one_list(terms: tuple[Expression, ...]) -> list[Expression]:
    """The terms of a union, with all of their rectangles in one."""
    rectangles = tuple(corner for term in terms if isinstance(term, Rectangles) for corner in term.corners)
    return [Rectangles(rectangles), *(term for term in terms if not isinstance(term, Rectangles))]


def _combine_all(parts: list[Corners], operator: int) -> Corners:
    if len(parts) < 2:
        return parts[0] if parts else []
    half = len(parts) // 2
    first, second = _combine_all(parts[:half], operator), _combine_all(parts[half:], operator)
    return first or second if operator == OR and not (first and second) else _combine(first, second, operator)


def _combine(first: Corners, second: Corners, operator: int) -> Corners:
    """Corners pair up, each pair flipping an interval of one operand. The result flips where the other lets it."""
    flips = sorted(
        (row, start, stop, side)
        for side, corners in enumerate((first, second))
        for (row, start), (_, stop) in zip(corners[::2], corners[1::2], strict=True)
    )
    lets_through = operator == AND  # the other's state, which is the parity of its edges so far
    edges: tuple[list[int], list[int]] = [], []
    result: set[tuple[int, int]] = set()
    for row, start, stop, side in flips:
        other = edges[1 - side]
        low, high = bisect_right(other, start), bisect_left(other, stop)
        changing = other[low:high]
        if low % 2 == lets_through:
            changing.append(start)
        if high % 2 == lets_through:
            changing.append(stop)
        result ^= {(row, edge) for edge in changing}
        _toggle(edges[side], start)
        _toggle(edges[side], stop)
    return sorted(result)


def _toggle(edges: list[int], edge: int) -> None:
    index = bisect_left(edges, edge)
    if index < len(edges) and edges[index] == edge:
        del edges[index]
    else:
        edges.insert(index, edge)
