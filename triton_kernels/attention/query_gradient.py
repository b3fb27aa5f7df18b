"""One ring step's dQ. It recomputes the weights that `key_gradients` needs too, which is the price of no atomics."""

import triton.language as tl

from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.attention.scores import add, dot, score, shift_for, weigh
from cp_kernels.triton_kernels.attention.table import hide, read_span, read_tile


@memory.kernel
def attention_query_gradient(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple, mask: tl.tensor, mask_pitch: tl.tensor,
    bias: tl.tensor, bias_layout: tl.tuple,
    table: tl.tensor, table_start: tl.int32, tiles: tl.int32, section: tl.int32,
    heads: tl.int32, group: tl.int32, query_count: tl.int32, scale: tl.tensor, softcap: tl.tensor,
    dout: tl.tensor, dout_strides: tl.tuple, statistics: tl.tensor, pitch: tl.tensor,
    out: tl.tensor, lse: tl.tensor, accumulator: tl.tensor, dquery: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, VECTOR: tl.constexpr,
    FUSED: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
) -> None:  # fmt: skip
    """For `key_gradients`, which runs next, it also writes two lines of `statistics` a head: shift and out . dout."""
    batch, head, row, resumes, continues, span_start, span_stop = read_tile(table, table_start, tiles, heads, section)
    place, lane = (batch, head, row, heads, query_count), batch * heads + head
    queries = row + tl.arange(0, ROWS)
    real = queries < query_count

    q = memory.load_rows(query, query_strides, batch, head, row, query_count, ROWS, DIM, VECTOR)
    do = memory.load_rows(dout, dout_strides, batch, head, row, query_count, ROWS, VALUE_DIM, VECTOR)
    shift = shift_for(tl.load(lse + lane.to(tl.int64) * query_count + queries, real, 0.0), FUSED)
    delta = tl.sum(memory.load_dense(out, place, ROWS, VALUE_DIM).to(tl.float32) * do.to(tl.float32), 1)
    statistics += 2 * lane.to(tl.int64) * pitch
    tl.store(statistics + queries, shift, real)
    tl.store(statistics + pitch + queries, delta, real)
    total = tl.full((ROWS, memory.padded(DIM)), 0, tl.float32)
    if resumes:
        total = memory.load_dense(accumulator, place, ROWS, DIM)
        tl.debug_barrier()  # several warps may read a row's state, and one of them overwrites it below

    kv_head = head // group
    for span in range(span_start, span_stop):
        start, stop, visible = read_span(table, span, queries, mask is not None or bias is not None)
        for column in range(start, stop, COLUMNS):
            k = memory.load_rows(key, key_strides, batch, kv_head, column, stop, COLUMNS, DIM, VECTOR)
            v = memory.load_rows(value, value_strides, batch, kv_head, column, stop, COLUMNS, VALUE_DIM, VECTOR)
            scores, slope = score(dot(q, k.T), scale, softcap, FUSED)
            if mask is not None:
                scores = add(scores, memory.load_line(mask, mask_pitch, lane, column, COLUMNS)[None, :])
            if bias is not None:
                scores += memory.load_bias(bias, bias_layout, batch, head, row, column, ROWS, COLUMNS, HIDDEN_BELOW)
            weights = weigh(hide(scores, column, visible), shift[:, None], scale, FUSED)
            total = dot(weights * slope * (dot(do, v.T) - delta[:, None]), k, total)

    if continues:
        memory.store_dense(accumulator, place, total, DIM)
    else:
        memory.store_dense(dquery, place, total * scale, DIM)
