"""One ring step forward: an online softmax that starts where the previous step stopped."""

import triton.language as tl

from cp_kernels.triton_kernels.attention import chosen, memory
from cp_kernels.triton_kernels.attention.dropout import is_kept
from cp_kernels.triton_kernels.attention.scores import LOG2E, add_term, compute_scores, dot, exp_scores, softmax_shift
from cp_kernels.triton_kernels.attention.table import apply_mask, read_span, read_tile


@memory.jit_for_all_lengths
def attention_forward(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple,
    key_mask: tl.tensor, key_mask_stride: tl.tensor, bias: tl.tensor, bias_layout: tl.tuple,
    table: tl.tensor, first_tile: tl.int32, num_tiles: tl.int32,
    section_heads: tl.int32, heads: tl.int32, group_size: tl.int32, seqlen_q: tl.int32,
    scale: tl.tensor, softcap: tl.tensor,
    query_hashes: tl.tensor, query_hashes_stride: tl.tensor, key_hashes: tl.tensor, key_hashes_stride: tl.tensor,
    threshold: tl.int32, kept_scale: tl.tensor, choice: tl.tuple, PATTERN_WORDS: tl.constexpr,
    sinks: tl.tensor, out_accum: tl.tensor, row_sums: tl.tensor, out: tl.tensor, lse: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    VECTOR: tl.constexpr, FUSE_SCALE: tl.constexpr, HIDDEN_BELOW: tl.constexpr,
    LOADS_STATE: tl.constexpr, LOOK_AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """Between steps, a row's `acc` is kept in `out_accum`, its `row_sum` in `row_sums` and its `row_max` in `lse`.

    Combining the last two into one lse would shrink later weights by the number of keys seen, into fp16's subnormals.

    LOADS_STATE says whether any tile of the launch does. If so, even an `acc` of zeros passes through shared memory.
    Loading it inside the loop instead makes ptxas wait after every Hopper matrix instruction.

    With LOOK_AHEAD, q.k and the softmax run one block ahead of p.v. Hopper's products are asynchronous, so the tensor
    cores then work on one block's p.v during the next block's softmax.
    """
    batch, head, start_m, load_state, store_state, span_start, span_stop, stop_m = read_tile(
        table, first_tile, num_tiles, heads, section_heads, seqlen_q, choice is None
    )
    coords, batch_head = (batch, head, start_m, stop_m, heads, seqlen_q), batch * heads + head
    offs_m = start_m + tl.arange(0, BLOCK_M)
    offs_lse, in_bounds = batch_head.to(tl.int64) * seqlen_q + offs_m, offs_m < stop_m

    q = memory.load_rows(query, query_strides, batch, head, start_m, seqlen_q, BLOCK_M, DIM, VECTOR)
    acc = tl.full((BLOCK_M, memory.padded(VALUE_DIM)), 0, tl.float32)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.full((BLOCK_M,), 1, tl.float32)  # a sink's weight; without one, the first `row_scale` makes it 0
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + head))
    if LOADS_STATE and load_state:
        acc = memory.load_dense(out_accum, coords, BLOCK_M, VALUE_DIM)
        row_max, row_sum = tl.load(lse + offs_lse, in_bounds, 0.0), tl.load(row_sums + offs_lse, in_bounds, 1.0)
        tl.debug_barrier()  # several warps may read a row's state, and one of them overwrites it below

    if kept_scale is not None:
        query_hash = memory.load_slice(query_hashes, query_hashes_stride, batch_head, start_m, BLOCK_M)
    LOADS_TERMS: tl.constexpr = key_mask is not None or bias is not None or kept_scale is not None

    kv_head = head // group_size
    if LOOK_AHEAD:  # the block whose p.v is still to come. At first it has no weight, and lies before the keys
        p, row_scale = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32), tl.full((BLOCK_M,), 1, tl.float32)
        last_n, last_stop = -BLOCK_N, -BLOCK_N
    for span in range(span_start, span_stop):
        start, stop, visible = read_span(table, span, offs_m, LOADS_TERMS and choice is None)
        first, last = start, stop
        if choice is not None:
            entries, first, last, entry = chosen.open_list(choice, batch, head, start_m, start, stop)
        for index in range(first, last, BLOCK_N if choice is None else 1):
            start_n = index
            if choice is not None:
                start_n, needs_mask, entry = chosen.advance(entries, index, entry)
            k = memory.load_rows(key, key_strides, batch, kv_head, start_n, stop, BLOCK_N, DIM, VECTOR)
            qk = dot(q, k.T)
            if LOOK_AHEAD:
                v_start = tl.where(start_n == start, last_n, start_n - BLOCK_N)
                v_stop = tl.where(start_n == start, last_stop, stop)
                v = memory.load_rows(value, value_strides, batch, kv_head, v_start, v_stop, BLOCK_N, VALUE_DIM, VECTOR)
                acc = dot(p, v, acc * row_scale[:, None])

            scores = compute_scores(qk, scale, softcap, FUSE_SCALE)[0]
            if key_mask is not None:
                mask_term = memory.load_slice(key_mask, key_mask_stride, batch_head, start_n, BLOCK_N)
                scores = add_term(scores, mask_term[None, :])
            if bias is not None:
                scores += memory.load_bias(
                    bias, bias_layout, batch, head, start_m, start_n, BLOCK_M, BLOCK_N, HIDDEN_BELOW
                )
            scores = apply_mask(scores, start_n, visible)
            if choice is not None and needs_mask:
                scores = chosen.apply_pattern(scores, choice, batch, head, start_m, start_n, PATTERN_WORDS, False)

            row_max_prev = row_max
            row_max = tl.maximum(row_max, tl.max(scores, 1) * (scale if FUSE_SCALE else 1.0))
            p = exp_scores(scores, softmax_shift(row_max, FUSE_SCALE)[:, None], scale, FUSE_SCALE)
            row_scale = tl.exp2((row_max_prev - softmax_shift(row_max, False)) * LOG2E)
            row_sum = row_sum * row_scale + tl.sum(p, 1)
            if kept_scale is not None:
                key_hash = memory.load_slice(key_hashes, key_hashes_stride, 0, start_n, BLOCK_N)
                p = tl.where(is_kept(query_hash, key_hash, threshold), p, 0.0)
            if not LOOK_AHEAD:
                v = memory.load_rows(value, value_strides, batch, kv_head, start_n, stop, BLOCK_N, VALUE_DIM, VECTOR)
                acc = dot(p, v, acc * row_scale[:, None])
        if LOOK_AHEAD:
            last_n, last_stop = start + (stop - 1 - start) // BLOCK_N * BLOCK_N, stop
    if LOOK_AHEAD:
        v = memory.load_rows(value, value_strides, batch, kv_head, last_n, last_stop, BLOCK_N, VALUE_DIM, VECTOR)
        acc = dot(p, v, acc * row_scale[:, None])

    if store_state:
        memory.store_dense(out_accum, coords, acc, VALUE_DIM)
        tl.store(row_sums + offs_lse, row_sum, in_bounds)
    else:
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        out_scale = (1 if kept_scale is None else kept_scale) / row_sum
        memory.store_dense(out, coords, acc * out_scale[:, None], VALUE_DIM)
        row_max += tl.log(row_sum)  # now the lse
    tl.store(lse + offs_lse, row_max, in_bounds)
