"""One ring step's dK and dV. A program owns a tile of keys and sums over every query head that shares them."""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.attention.memory import kernel, load_rows, padded, store_dense
from cp_kernels.triton_kernels.attention.scores import dot, load_bias, load_mask, score, weigh
from cp_kernels.triton_kernels.attention.table import hide, read_span, read_tile


@kernel
def attention_key_gradients(
    query, query_strides, key, key_strides, value, value_strides, mask, mask_strides, bias, bias_strides,
    table, table_start: tl.int32, tiles: tl.int32, section: tl.int32,
    heads: tl.int32, group: tl.int32, query_count: tl.int32, scale, softcap,
    dout, dout_strides, statistics, pitch, kv_heads: tl.int32, key_count: tl.int32, dkey, dvalue,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, VECTOR: tl.constexpr,
    FUSED: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
):  # fmt: skip
    """Scores are (keys, queries) here, so that no tile in registers has to be transposed."""
    batch, kv_head, row, _, _, span_start, span_stop = read_tile(table, table_start, tiles, kv_heads, section)
    keys = row + tl.arange(0, ROWS)

    k = load_rows(key, key_strides, batch, kv_head, row, key_count, ROWS, DIM, VECTOR)
    v = load_rows(value, value_strides, batch, kv_head, row, key_count, ROWS, VALUE_DIM, VECTOR)
    dk = tl.full((ROWS, padded(DIM)), 0, tl.float32)
    dv = tl.full((ROWS, padded(VALUE_DIM)), 0, tl.float32)

    for turn in range(span_start * group, span_stop * group):  # one loop over spans and heads: a second would spill
        start, stop, visible = read_span(table, turn // group, keys)
        head = kv_head * group + turn % group
        lane = batch * heads + head
        if mask is not None:
            mask_term = load_mask(mask, mask_strides, batch, head, keys[:, None], key_count)
        for column in range(start & -4, stop, COLUMNS):
            q = load_rows(query, query_strides, batch, head, column, stop, COLUMNS, DIM, VECTOR)
            do = load_rows(dout, dout_strides, batch, head, column, stop, COLUMNS, VALUE_DIM, VECTOR)
            scores, slope = score(dot(k, q.T), scale, softcap, FUSED)
            if mask is not None:
                scores += mask_term
            if bias is not None:
                queries = (column + tl.arange(0, COLUMNS))[None, :]
                scores += load_bias(bias, bias_strides, batch, head, queries, stop, keys[:, None], key_count, HIDDEN_BELOW)
            scores = hide(scores, column, visible)
            dweights = dot(v, do.T)
            weights = weigh(scores, _load_statistic(statistics, pitch, 2 * lane, column, COLUMNS), scale, FUSED)
            dscores = weights * slope * (dweights - _load_statistic(statistics, pitch, 2 * lane + 1, column, COLUMNS))
            dv = dot(weights, do, dv)
            dk = dot(dscores, q, dk)

    place = (batch, kv_head, row, kv_heads, key_count)
    store_dense(dkey, place, dk * scale, DIM)
    store_dense(dvalue, place, dv, VALUE_DIM)


@triton.jit
def _load_statistic(statistics, pitch, line, column, COLUMNS: tl.constexpr):
    """(1, COLUMNS) shifts or deltas. A descriptor needs their start to be 16-byte aligned, so `column` divides by 4."""
    if isinstance(statistics, tl.tensor_descriptor):
        values = statistics.load([line, column])
    else:
        values = tl.load(statistics + line.to(tl.int64) * pitch + tl.multiple_of(column, 4) + tl.arange(0, COLUMNS))[None, :]
    return values
