"""One ring step's dK and dV. A program owns a tile of keys and sums over every query head that shares them."""

import triton.language as tl

from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.attention.scores import add, dot, score, weigh
from cp_kernels.triton_kernels.attention.table import hide, read_span, read_tile


@memory.kernel
def attention_key_gradients(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple, mask: tl.tensor, mask_pitch: tl.tensor,
    bias: tl.tensor, bias_layout: tl.tuple,
    table: tl.tensor, table_start: tl.int32, tiles: tl.int32, section: tl.int32,
    heads: tl.int32, group: tl.int32, query_count: tl.int32, scale: tl.tensor, softcap: tl.tensor,
    dout: tl.tensor, dout_strides: tl.tuple, statistics: tl.tensor, pitch: tl.tensor,
    kv_heads: tl.int32, key_count: tl.int32, dkey: tl.tensor, dvalue: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, VECTOR: tl.constexpr,
    FUSED: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are (keys, queries) here, so that no tile in registers has to be transposed."""
    batch, kv_head, row, _, _, span_start, span_stop = read_tile(table, table_start, tiles, kv_heads, section)
    k = memory.load_rows(key, key_strides, batch, kv_head, row, key_count, ROWS, DIM, VECTOR)
    v = memory.load_rows(value, value_strides, batch, kv_head, row, key_count, ROWS, VALUE_DIM, VECTOR)
    dk = tl.full((ROWS, memory.padded(DIM)), 0, tl.float32)
    dv = tl.full((ROWS, memory.padded(VALUE_DIM)), 0, tl.float32)

    for turn in range(span_start * group, span_stop * group):  # over spans and heads: a loop for each would spill
        start, stop, visible = read_span(table, turn // group, row + tl.arange(0, ROWS), True)
        head = kv_head * group + turn % group
        lane = batch * heads + head
        if mask is not None:
            mask_term = memory.load_line(mask, mask_pitch, lane, row, ROWS)[:, None]
        for column in range(start, stop, COLUMNS):
            q = memory.load_rows(query, query_strides, batch, head, column, stop, COLUMNS, DIM, VECTOR)
            do = memory.load_rows(dout, dout_strides, batch, head, column, stop, COLUMNS, VALUE_DIM, VECTOR)
            scores, slope = score(dot(k, q.T), scale, softcap, FUSED)
            if mask is not None:
                scores = add(scores, mask_term)
            if bias is not None:
                scores += memory.load_bias(bias, bias_layout, batch, head, column, row, COLUMNS, ROWS, HIDDEN_BELOW).T
            scores = hide(scores, column, visible)
            dweights = dot(v, do.T)
            # Each statistic fills many registers, so it is read only where it is used.
            shift = memory.load_line(statistics, pitch, 2 * lane, column, COLUMNS)
            weights = weigh(scores, shift[None, :], scale, FUSED)
            delta = memory.load_line(statistics, pitch, 2 * lane + 1, column, COLUMNS)
            dscores = weights * slope * (dweights - delta[None, :])
            dv = dot(weights, do, dv)
            dk = dot(dscores, q, dk)

    place = (batch, kv_head, row, kv_heads, key_count)
    memory.store_dense(dkey, place, dk * scale, DIM)
    memory.store_dense(dvalue, place, dv, VALUE_DIM)
