"""A schedule's blocks cut into tiles: the table from which one launch computes a whole step.

Each program owns a tile of consecutive *rows* and loops over *columns*. Rows are queries and columns are keys,
or the reverse for dK and dV. All steps cut the rows alike, so whatever the blocks share, no two programs write one row.
The table grows with the tiles and the blocks, not with the pairs. Its records are six int32s each:

    tile: first row, whether to load an earlier step's state, whether to store it for a later one, its spans' range,
        the end of its rows
    span: its columns' range, the range of the columns that every row sees, its bands' range
    band: its rows' range, its columns' range, lower, upper (a `Block`, clipped to the tile)

A span's bands share no row, and each block of its columns is needed by one of them. So a tile of many short documents
has one span, whose columns are loaded once.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple

from cp_kernels.plan.block import Block
from cp_kernels.plan.runs import Run, Runs, count, with_rows
from cp_kernels.plan.schedule import Schedule

Record = tuple[int, int, int, int, int, int]


class Tiling(NamedTuple):
    rows: int  # of a tile
    columns: int = 1  # that a program takes at a time
    exact_order: bool = False  # longest tile first, and not just by powers of two
    block_size: int | None = None  # of chosen blocks, in global positions. No tile crosses one


class TileRange(NamedTuple):
    """The tiles of one launch."""

    first_tile: int  # the index of its record; the others follow
    num_tiles: int
    loads_state: bool  # whether any of them does
    columns: "array[int]"  # how many each loops over, in whole blocks


class TileTable(NamedTuple):
    records: "array[int]"
    launches: dict[int, TileRange]  # by the index of the step; none for a step without blocks
    stores_state: bool  # whether any tile is in more than one step


def tile_edges(positions: Runs, rows: int, block_size: int | None) -> list[int]:
    """Where each tile of these tokens starts, and their number. A tile has at most `rows`, and lies in one block."""
    cuts, last_block = [0], None
    for (start, stop), row in with_rows(positions) if block_size else ():
        assert block_size is not None
        for block in range(start // block_size, -(-stop // block_size)):
            if block != last_block:
                cuts.append(row + max(block * block_size - start, 0))
            last_block = block
    tokens = count(positions)
    return [*chain.from_iterable(range(start, stop, rows) for start, stop in pairwise([*cuts, tokens])), tokens]


def query_tiles(schedule: Schedule, tiling: Tiling) -> TileTable:
    """The query tiles that each step touches. The last step also gets those that none touches, to write them."""
    positions = schedule.query_positions if tiling.block_size else ((0, schedule.queries),)
    edges = tile_edges(positions, tiling.rows, tiling.block_size)
    steps = {index: _clip(step.blocks, edges) for index, step in enumerate(schedule.steps) if step.blocks}
    last = {rows: index for index, tiles in steps.items() for rows in tiles}
    first = {rows: index for index, tiles in reversed(steps.items()) for rows in tiles}
    records: list[Record] = []
    launches = {}
    for index, tiles in steps.items():
        states = {rows: (first[rows] < index, index < last[rows]) for rows in tiles}
        if index == max(steps):
            tiles.update((rows, []) for rows in pairwise(edges) if rows not in last)
        launches[index] = _append_launch(records, tiles, states, tiling)
    return TileTable(_flat(records), launches, first != last)


def key_tiles(schedule: Schedule, tiling: Tiling) -> TileTable:
    """All of each step's key tiles, seen or not, since each gets a gradient."""
    records: list[Record] = []
    launches = {}
    for index, step in enumerate(schedule.steps):
        if step.blocks:
            edges = tile_edges(step.positions, tiling.rows, tiling.block_size)
            tiles: dict[Run, list[Record]] = {rows: [] for rows in pairwise(edges)}
            tiles |= _clip(map(Block.transposed, step.blocks), edges)
            launches[index] = _append_launch(records, tiles, {}, tiling)
    return TileTable(_flat(records), launches, False)


def _flat(records: list[Record]) -> "array[int]":
    return array("i", list(chain.from_iterable(records)))


def _clip(blocks: Iterable[Record], edges: list[int]) -> dict[Run, list[Record]]:
    """The parts of tight blocks in each tile that they touch, by the tile's rows."""
    tiles: dict[Run, list[Record]] = {}
    for block in blocks:
        row_start, row_stop, start, stop, lower, upper = block
        first = bisect_right(edges, row_start)
        if row_stop <= edges[first]:
            tiles.setdefault((edges[first - 1], edges[first]), []).append(block)
            continue
        for rows in pairwise(edges[first - 1 : bisect_right(edges, row_stop - 1) + 1]):
            top, bottom = max(rows[0], row_start), min(rows[1], row_stop)
            band = top, bottom, max(start, top + lower), min(stop, bottom + upper), lower, upper
            tiles.setdefault(rows, []).append(band)
    return tiles


def _append_launch(
    records: list[Record], tiles: dict[Run, list[Record]], states: dict[Run, tuple[bool, bool]], tiling: Tiling
) -> TileRange:
    order = []
    for (row, row_stop), bands in tiles.items():
        spans, columns = [], 0
        for span in _spans(bands, row, tiling.columns):
            unmasked = _unmasked_columns(span.bands[0], row, row_stop)
            spans.append((span.start, span.stop, *unmasked, len(records), len(records) + len(span.bands)))
            records += span.bands
            columns += span.reach - span.start
        # Most columns first, so that short tiles fill the launch's tail. Sorting only by powers of two fills it less
        # well, but keeps neighbours together, which find each other's columns in the L2 cache.
        tile = row, *states.get((row, row_stop), (False, False)), len(records), len(records) + len(spans), row_stop
        order.append((-columns if tiling.exact_order else -columns.bit_length(), tile, columns))
        records += spans
    order.sort()
    records += [tile for _, tile, _ in order]
    loads_state = any(load for load, _ in states.values())
    return TileRange(len(records) - len(order), len(order), loads_state, array("i", [entry[2] for entry in order]))


@dataclass(slots=True)
class _Span:
    start: int
    stop: int
    reach: int = 0  # the end of its last block of columns
    rows: int = 0  # a bit for each row of the tile that a band has
    bands: list[Record] = field(default_factory=list)


def _spans(bands: list[Record], row: int, block_columns: int) -> list[_Span]:
    """A tile's bands, each in the first span that has its rows free and whose last block of columns reaches it."""
    spans: list[_Span] = []
    reaching: list[_Span] = []  # no more than the tile's size allows, so the work is linear in the bands
    for band in sorted(bands, key=itemgetter(2, 0)):
        top, bottom, start, stop, _, _ = band
        rows = (1 << bottom - row) - (1 << top - row)
        reaching = [span for span in reaching if span.reach >= start]
        for span in reaching:
            if not span.rows & rows:
                break
        else:
            span = _Span(start, stop)
            spans.append(span)
            reaching.append(span)
        span.stop = max(span.stop, stop)
        span.reach = span.stop + (span.start - span.stop) % block_columns
        span.rows |= rows
        span.bands.append(band)
    return spans


def _unmasked_columns(band: Record, row_start: int, row_stop: int) -> tuple[int, int]:
    """The band's columns that need no mask in a tile of these rows. There are none if stop <= start."""
    top, bottom, start, stop, lower, upper = band
    if (top, bottom) != (row_start, row_stop):
        return 0, 0
    return max(start, bottom - 1 + lower), min(stop, top + upper + 1)
