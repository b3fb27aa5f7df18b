"""Cutting blocks into the shapes that vendor kernels take."""

from collections.abc import Iterator

from cp_kernels.plan.block import Block


def cut(block: Block | None, band_rows: int) -> Iterator[Block]:
    """Full rectangles and causal squares, and bands where a window's left edge leaves no choice.

    A band has at most `band_rows` queries, at least as many keys as queries and at most `3 * band_rows`. So its mask
    is small however long the sequence is.
    """
    if block is None:
        return
    if not block.has_lower_edge:
        yield from _cut_at_diagonal(block)
        return
    first_on_edge = block.k_start - block.lower
    yield from cut(block.within(block.q_start, first_on_edge, block.k_start, block.k_stop), band_rows)
    for start in range(first_on_edge, block.q_stop, band_rows):
        strip = block.within(start, start + band_rows, block.k_start, block.k_stop)
        assert strip is not None
        if strip.keys <= 3 * band_rows:
            yield strip
        else:
            past_edge = strip.k_start + strip.queries
            yield from cut(strip.within(start, strip.q_stop, strip.k_start, past_edge), band_rows)
            yield from cut(strip.within(start, strip.q_stop, past_edge, strip.k_stop), band_rows)


def _cut_at_diagonal(block: Block) -> Iterator[Block]:
    if block.is_full:
        yield block
        return
    corner = block.q_start + block.upper  # the last key that the first query sees
    below_square = block.q_start + block.k_stop - corner
    parts = (
        block.within(block.q_start, block.q_stop, block.k_start, corner),
        block.within(block.q_start, below_square, corner, block.k_stop),
        block.within(below_square, block.q_stop, corner, block.k_stop),
    )
    yield from filter(None, parts)
