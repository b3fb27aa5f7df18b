"""Reading a program's work from the table that `cp_kernels.plan.tiles` lays out.

As there, rows are queries and columns are keys, or the reverse for dK and dV.
"""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.attention.memory import ALIGN


@triton.jit
def read_tile(
    table: tl.tensor, first_tile: tl.tensor, num_tiles: tl.tensor, heads: tl.tensor, section_heads: tl.tensor,
    rows: tl.tensor, ON_GRID: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's batch entry and head, then the fields of its tile. ON_GRID, all tiles but the last are whole.

    Programs take the tiles in the table's order, for one section of heads at a time: as many as fit the L2 cache.
    The heads that are left over go first, since a narrow section has too few short tiles to fill a launch's tail.
    """
    missing = section_heads - 1 - (tl.num_programs(0) // num_tiles - 1) % section_heads  # from the first section
    section_stop = ((tl.program_id(0) // num_tiles + missing) // section_heads + 1) * section_heads - missing
    section_start = tl.maximum(section_stop - section_heads, 0)
    section_size = section_stop - section_start
    index = tl.program_id(0) - section_start * num_tiles  # within the section
    batch_head = section_start + index % section_size
    row, load_state, store_state, span_start, span_stop, stop = _read_record(table, first_tile + index // section_size)
    if ON_GRID:
        row, stop = tl.multiple_of(row, 16), rows
    batch, head = batch_head // heads, batch_head % heads
    return batch, head, row, load_state != 0, store_state != 0, span_start, span_stop, stop


@triton.jit
def read_span(table: tl.tensor, span: tl.tensor, rows: tl.tensor, ALIGN_START: tl.constexpr) -> tl.tuple:
    """The range of the span's columns, and for `apply_mask`, which of them each of `rows` sees."""
    start, stop, unmasked_start, unmasked_stop, band_start, band_stop = _read_record(table, span)
    if ALIGN_START:
        start = start // ALIGN * ALIGN
    low, high = rows * 0, rows * 0
    for band in range(band_start, band_stop):
        top, bottom, left, right, lower, upper = _read_record(table, band)
        in_band = (rows >= top) & (rows < bottom)
        low = tl.where(in_band, tl.maximum(left, rows + lower), low)
        high = tl.where(in_band, tl.minimum(right, rows + upper + 1), high)
    return start, stop, (unmasked_start, unmasked_stop, low, high)


@triton.jit
def apply_mask(scores: tl.tensor, column: tl.tensor, visible: tl.tuple) -> tl.tensor:
    """The scores of the columns from `column` on, with -inf outside the bands. Skipped where every row sees them."""
    unmasked_start, unmasked_stop, low, high = visible
    if (column < unmasked_start) | (column + scores.shape[1] > unmasked_stop):
        offsets = (column - low)[:, None] + tl.arange(0, scores.shape[1])[None, :]
        # Unsigned, so that one comparison tests both ends.
        in_band = offsets.to(tl.uint32) < (high - low).to(tl.uint32)[:, None]
        scores = tl.where(in_band, scores, -float("inf"))
    return scores


@triton.jit
def _read_record(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    ptr = table + index * 6
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4), tl.load(ptr + 5)
