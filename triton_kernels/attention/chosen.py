"""Walking the blocks that a tensor on the device chooses. As in `table`, rows are queries, or keys for dK and dV.

Rows and columns are both cut into *segments*: at most a tile of tokens, all of one block. A program's rows are one
segment. `list_chosen` writes the column segments that it sees, in order, and the program's loop runs over that list, so
an empty block costs it nothing. A list has two halves of `length` int32s:

    for each column segment, and one more: how many entries come before it
    for each entry: its first column, or ~column if it needs a mask, being partial or short of a tile

`choice` is (lists, states, patterns, the rows' places, the columns' places, opaque `layout`), where `layout` is the
lists' batch and head strides in lists, `length`, the four strides of `states`, and the queries in a block.
"""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.opaque import reveal

# A place is five int32s. The first four describe a token, and START is the first token of the segment of that index.
SEGMENT, STOP, BLOCK, OFFSET, START, PLACE = map(tl.constexpr, range(6))
EMPTY, FULL = tl.constexpr(0), tl.constexpr(1)


@memory.jit_for_all_lengths
def list_chosen(
    choice: tl.tuple, row_segments: tl.int32, heads: tl.int32, tile_columns: tl.int32, CHUNK: tl.constexpr
) -> None:
    """Fills the lists. Each program writes that of one segment of rows, for one batch entry and head."""
    lists, _, _, row_places, column_places, layout = choice
    length = reveal(layout)[2].to(tl.int32)
    batch_head, row = tl.program_id(0) // row_segments, _field(row_places, tl.program_id(0) % row_segments, START)
    before = lists + tl.program_id(0).to(tl.int64) * 2 * length
    count = 0
    for first in range(0, length, CHUNK):
        segments = first + tl.arange(0, CHUNK)
        exists = segments < length - 1
        start = _field(column_places, tl.where(exists, segments, 0), START)
        state = _state(choice, batch_head // heads, batch_head % heads, row, start)
        is_seen = (exists & (state != EMPTY)).to(tl.int32)
        slots = count + tl.cumsum(is_seen, 0) - is_seen
        tl.store(before + segments, slots, segments < length)
        needs_mask = (state != FULL) | (_field(column_places, start, STOP) - start < tile_columns)
        tl.store(before + length + slots, tl.where(needs_mask, start ^ -1, start), is_seen != 0)
        count += tl.sum(is_seen, 0)


@triton.jit
def open_list(
    choice: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tl.tuple:
    """The entries of the tile at `row`, the range of those that touch the columns `start:stop`, and the first one."""
    lists, _, _, row_places, column_places, layout = choice
    batch_stride, head_stride, length = reveal(layout)[:3]
    before = lists + (batch * batch_stride + head * head_stride + _field(row_places, row, SEGMENT)) * 2 * length
    first = tl.load(before + _field(column_places, start, SEGMENT))
    last = tl.load(before + _field(column_places, stop - 1, SEGMENT) + 1)
    return before + length, first, last, tl.load(before + length + first)


@triton.jit
def advance(entries: tl.tensor, index: tl.tensor, entry: tl.tensor) -> tl.tuple:
    """This entry's first column, whether it needs a mask, and the next entry.

    Triton prefetches K and V fully only if their address does not wait for a load of the same iteration.
    """
    return entry ^ (entry >> 31), entry < 0, tl.load(entries + index + 1)


@triton.jit
def apply_pattern(
    scores: tl.tensor, choice: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor,
    WORDS: tl.constexpr, ROWS_ARE_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scores with -inf past the segment's end, and where its block's pattern says. Without patterns WORDS is 0."""
    _, _, patterns, row_places, column_places, layout = choice
    columns = column + tl.arange(0, scores.shape[1])[None, :]
    scores = tl.where(columns < _field(column_places, column, STOP), scores, -float("inf"))
    if WORDS:
        in_rows = _field(row_places, row + tl.arange(0, scores.shape[0])[:, None], OFFSET)
        in_columns = _field(column_places, columns, OFFSET)
        queries, keys = (in_columns, in_rows) if ROWS_ARE_KEYS else (in_rows, in_columns)
        pattern = patterns + _state(choice, batch, head, row, column) * reveal(layout)[7] * WORDS
        for word in tl.static_range(WORDS):  # so that a pair costs one AND, and no load
            bits = tl.where(keys >> 5 == word, 1 << (keys & 31), 0)
            scores = tl.where(tl.load(pattern + queries * WORDS + word) & bits != 0, -float("inf"), scores)
    return scores


@triton.jit
def _state(choice: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    _, states, _, row_places, column_places, layout = choice
    batch_stride, head_stride, row_stride, column_stride = reveal(layout)[3:7]
    of_row = states + batch * batch_stride + head * head_stride + _field(row_places, row, BLOCK) * row_stride
    return tl.load(of_row + _field(column_places, column, BLOCK) * column_stride)


@triton.jit
def _field(places: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(places + tl.cast(index, tl.int64) * PLACE + FIELD)
