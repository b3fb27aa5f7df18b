"""Reading a program's work from the records that `cp_kernels.plan.tiles` lays out."""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.attention.memory import GRAIN


@triton.jit
def read_tile(table: tl.tensor, start: tl.tensor, tiles: tl.tensor, heads: tl.tensor, section: tl.tensor) -> tl.tuple:
    """This program's batch entry and head, then the fields of its tile.

    Programs take the tiles in the table's order, for `section` heads at a time: as many as the L2 cache can serve.
    """
    lanes = tl.num_programs(0) // tiles  # batch * heads
    first = tl.program_id(0) // (tiles * section) * section
    width = tl.minimum(section, lanes - first)
    place = tl.program_id(0) - first * tiles
    lane = first + place % width
    row, resumes, continues, span_start, span_stop, _ = _read(table, start + place // width)
    return lane // heads, lane % heads, tl.multiple_of(row, 16), resumes != 0, continues != 0, span_start, span_stop


@triton.jit
def read_span(table: tl.tensor, span: tl.tensor, rows: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    """The range of the span's columns, and for `hide`, which of them each of `rows` sees."""
    start, stop, clear_start, clear_stop, band_start, band_stop = _read(table, span)
    if ALIGNED:
        start = start // GRAIN * GRAIN
    low, high = rows * 0, rows * 0
    for band in range(band_start, band_stop):
        top, bottom, left, right, lower, upper = _read(table, band)
        inside = (rows >= top) & (rows < bottom)
        low = tl.where(inside, tl.maximum(left, rows + lower), low)
        high = tl.where(inside, tl.minimum(right, rows + upper + 1), high)
    return start, stop, (clear_start, clear_stop, low, high)


@triton.jit
def hide(scores: tl.tensor, column: tl.tensor, visible: tl.tuple) -> tl.tensor:
    """The scores of the columns from `column` on, with -inf outside the bands. Only a tile on an edge pays for it."""
    clear_start, clear_stop, low, high = visible
    if (column < clear_start) | (column + scores.shape[1] > clear_stop):
        offsets = (column - low)[:, None] + tl.arange(0, scores.shape[1])[None, :]
        seen = (
            offsets.to(tl.uint32) < (high - low).to(tl.uint32)[:, None]
        )  # unsigned, so one comparison tests both ends
        scores = tl.where(seen, scores, -float("inf"))
    return scores


@triton.jit
def _read(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    at = table + index * 6
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
