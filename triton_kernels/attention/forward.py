"""One ring step forward: an online softmax that starts where the previous step stopped."""

import triton.language as tl

from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.attention.scores import LOG2E, add, dot, score, shift_for, weigh
from cp_kernels.triton_kernels.attention.table import hide, read_span, read_tile


@memory.kernel
def attention_forward(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple, mask: tl.tensor, mask_pitch: tl.tensor,
    bias: tl.tensor, bias_layout: tl.tuple,
    table: tl.tensor, table_start: tl.int32, tiles: tl.int32, section: tl.int32,
    heads: tl.int32, group: tl.int32, query_count: tl.int32, scale: tl.tensor, softcap: tl.tensor,
    sinks: tl.tensor, accumulator: tl.tensor, denominators: tl.tensor, out: tl.tensor, lse: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, VECTOR: tl.constexpr,
    FUSED: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
) -> None:  # fmt: skip
    """Between steps a row's state is its `accumulator`, its denominator, and in `lse` its largest logit.

    Folding the last two into one lse would shrink later weights by the number of keys seen, into fp16's subnormals.
    """
    batch, head, row, resumes, continues, span_start, span_stop = read_tile(table, table_start, tiles, heads, section)
    place, lane = (batch, head, row, heads, query_count), batch * heads + head
    queries = row + tl.arange(0, ROWS)
    slots, real = lane.to(tl.int64) * query_count + queries, queries < query_count

    q = memory.load_rows(query, query_strides, batch, head, row, query_count, ROWS, DIM, VECTOR)
    total = tl.full((ROWS, memory.padded(VALUE_DIM)), 0, tl.float32)
    largest = tl.full((ROWS,), -float("inf"), tl.float32)
    denominator = tl.full((ROWS,), 1, tl.float32)  # a sink's weight; without one, the first decay makes it 0
    if sinks is not None:
        largest = tl.maximum(largest, tl.load(sinks + head))
    if resumes:
        total = memory.load_dense(accumulator, place, ROWS, VALUE_DIM)
        largest, denominator = tl.load(lse + slots, real, 0.0), tl.load(denominators + slots, real, 1.0)
        tl.debug_barrier()  # several warps may read a row's state, and one of them overwrites it below

    kv_head = head // group
    for span in range(span_start, span_stop):
        start, stop, visible = read_span(table, span, queries, mask is not None or bias is not None)
        for column in range(start, stop, COLUMNS):
            k = memory.load_rows(key, key_strides, batch, kv_head, column, stop, COLUMNS, DIM, VECTOR)
            scores = score(dot(q, k.T), scale, softcap, FUSED)[0]
            if mask is not None:
                scores = add(scores, memory.load_line(mask, mask_pitch, lane, column, COLUMNS)[None, :])
            if bias is not None:
                scores += memory.load_bias(bias, bias_layout, batch, head, row, column, ROWS, COLUMNS, HIDDEN_BELOW)
            scores = hide(scores, column, visible)

            previous = largest
            largest = tl.maximum(largest, tl.max(scores, 1) * (scale if FUSED else 1.0))
            weights = weigh(scores, shift_for(largest, FUSED)[:, None], scale, FUSED)
            decay = tl.exp2((previous - shift_for(largest, False)) * LOG2E)
            denominator = denominator * decay + tl.sum(weights, 1)
            v = memory.load_rows(value, value_strides, batch, kv_head, column, stop, COLUMNS, VALUE_DIM, VECTOR)
            total = dot(weights, v, total * decay[:, None])

    if continues:
        memory.store_dense(accumulator, place, total, VALUE_DIM)
        tl.store(denominators + slots, denominator, real)
    else:
        denominator = tl.where(denominator == 0, 1.0, denominator)
        memory.store_dense(out, place, total * (1 / denominator)[:, None], VALUE_DIM)
        largest += tl.log(denominator)
    tl.store(lse + slots, largest, real)
