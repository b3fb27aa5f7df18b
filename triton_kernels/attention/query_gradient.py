"""One ring step's dQ. It recomputes the weights that `key_gradients` needs too, which is the price of no atomics."""

import triton.language as tl

from cp_kernels.triton_kernels.attention.memory import kernel, load_dense, load_rows, padded, store_dense
from cp_kernels.triton_kernels.attention.scores import dot, load_bias, load_mask, score, shift_for, weigh
from cp_kernels.triton_kernels.attention.table import hide, read_span, read_tile


@kernel
def attention_query_gradient(
    query, query_strides, key, key_strides, value, value_strides, mask, mask_strides, bias, bias_strides,
    table, table_start: tl.int32, tiles: tl.int32, section: tl.int32,
    heads: tl.int32, group: tl.int32, query_count: tl.int32, scale, softcap,
    dout, dout_strides, statistics, pitch, out, lse, accumulator, dquery,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, VECTOR: tl.constexpr,
    FUSED: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
):  # fmt: skip
    """It also leaves each row's shift and delta (out . dout) for `key_gradients`, which must run after it."""
    batch, head, row, resumes, continues, span_start, span_stop = read_tile(table, table_start, tiles, heads, section)
    place = (batch, head, row, heads, query_count)
    queries = row + tl.arange(0, ROWS)
    real = queries < query_count
    lane = (batch * heads + head).to(tl.int64)

    q = load_rows(query, query_strides, batch, head, row, query_count, ROWS, DIM, VECTOR)
    do = load_rows(dout, dout_strides, batch, head, row, query_count, ROWS, VALUE_DIM, VECTOR)
    delta = tl.sum(load_dense(out, place, ROWS, VALUE_DIM).to(tl.float32) * do.to(tl.float32), 1)
    shift = shift_for(tl.load(lse + lane * query_count + queries, real, 0.0), FUSED)
    tl.store(statistics + (2 * lane + 1) * pitch + queries, delta, real)
    tl.store(statistics + 2 * lane * pitch + queries, shift, real)
    total = tl.full((ROWS, padded(DIM)), 0, tl.float32)
    if resumes:
        total = load_dense(accumulator, place, ROWS, DIM)
        tl.debug_barrier()  # several warps may read a row's state, and one of them overwrites it below

    kv_head = head // group
    for span in range(span_start, span_stop):
        start, stop, visible = read_span(table, span, queries)
        for column in range(start, stop, COLUMNS):
            keys = (column + tl.arange(0, COLUMNS))[None, :]
            if mask is not None:  # asked for early, to arrive during the product
                mask_term = load_mask(mask, mask_strides, batch, head, keys, stop)
            k = load_rows(key, key_strides, batch, kv_head, column, stop, COLUMNS, DIM, VECTOR)
            v = load_rows(value, value_strides, batch, kv_head, column, stop, COLUMNS, VALUE_DIM, VECTOR)
            scores, slope = score(dot(q, k.T), scale, softcap, FUSED)
            if mask is not None:
                scores += mask_term
            if bias is not None:
                scores += load_bias(bias, bias_strides, batch, head, queries[:, None], query_count, keys, stop, HIDDEN_BELOW)
            weights = weigh(hide(scores, column, visible), shift[:, None], scale, FUSED)
            total = dot(weights * slope * (dot(do, v.T) - delta[:, None]), k, total)

    if continues:
        store_dense(accumulator, place, total, DIM)
    else:
        store_dense(dquery, place, total * scale, DIM)
