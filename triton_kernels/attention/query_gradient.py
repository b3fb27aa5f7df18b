"""One ring step's dQ. Both this kernel and `key_gradients` recompute `p`, so that neither needs atomics."""

import triton.language as tl

from cp_kernels.triton_kernels.attention import chosen, memory
from cp_kernels.triton_kernels.attention.dropout import is_kept
from cp_kernels.triton_kernels.attention.scores import add_term, compute_scores, dot, exp_scores, softmax_shift
from cp_kernels.triton_kernels.attention.table import apply_mask, read_span, read_tile


@memory.jit_for_all_lengths
def attention_query_gradient(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple,
    key_mask: tl.tensor, key_mask_stride: tl.tensor, bias: tl.tensor, bias_layout: tl.tuple,
    table: tl.tensor, first_tile: tl.int32, num_tiles: tl.int32,
    section_heads: tl.int32, heads: tl.int32, group_size: tl.int32, seqlen_q: tl.int32,
    scale: tl.tensor, softcap: tl.tensor,
    query_hashes: tl.tensor, query_hashes_stride: tl.tensor, key_hashes: tl.tensor, key_hashes_stride: tl.tensor,
    threshold: tl.int32, kept_scale: tl.tensor, choice: tl.tuple, PATTERN_WORDS: tl.constexpr,
    dout: tl.tensor, dout_strides: tl.tuple, stats: tl.tensor, stats_stride: tl.tensor,
    out: tl.tensor, lse: tl.tensor, dquery_accum: tl.tensor, dquery: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    VECTOR: tl.constexpr, FUSE_SCALE: tl.constexpr, HIDDEN_BELOW: tl.constexpr, LOADS_STATE: tl.constexpr,
) -> None:  # fmt: skip
    """For `key_gradients`, which runs next, it also writes two rows of `stats` for each head: `shift` and `delta`.

    `delta` is out . dout. A tile's first step computes it, and its later ones read it back along with `dq`.
    """
    batch, head, start_m, load_state, store_state, span_start, span_stop, stop_m = read_tile(
        table, first_tile, num_tiles, heads, section_heads, seqlen_q, choice is None
    )
    coords, batch_head = (batch, head, start_m, stop_m, heads, seqlen_q), batch * heads + head
    offs_m = start_m + tl.arange(0, BLOCK_M)
    in_bounds = offs_m < stop_m

    q = memory.load_rows(query, query_strides, batch, head, start_m, seqlen_q, BLOCK_M, DIM, VECTOR)
    do = memory.load_rows(dout, dout_strides, batch, head, start_m, seqlen_q, BLOCK_M, VALUE_DIM, VECTOR)
    shift = softmax_shift(tl.load(lse + batch_head.to(tl.int64) * seqlen_q + offs_m, in_bounds, 0.0), FUSE_SCALE)
    stats += 2 * batch_head.to(tl.int64) * stats_stride
    tl.store(stats + offs_m, shift, in_bounds)
    if LOADS_STATE and load_state:
        delta = tl.load(stats + stats_stride + offs_m, in_bounds, 0.0)
        dq = memory.load_dense(dquery_accum, coords, BLOCK_M, DIM)
        tl.debug_barrier()  # several warps may read a row's state, and one of them overwrites it below
    else:
        delta = tl.sum(memory.load_dense(out, coords, BLOCK_M, VALUE_DIM).to(tl.float32) * do.to(tl.float32), 1)
        tl.store(stats + stats_stride + offs_m, delta, in_bounds)
        dq = tl.full((BLOCK_M, memory.padded(DIM)), 0, tl.float32)

    if kept_scale is not None:
        query_hash = memory.load_slice(query_hashes, query_hashes_stride, batch_head, start_m, BLOCK_M)
    LOADS_TERMS: tl.constexpr = key_mask is not None or bias is not None or kept_scale is not None

    kv_head = head // group_size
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
            v = memory.load_rows(value, value_strides, batch, kv_head, start_n, stop, BLOCK_N, VALUE_DIM, VECTOR)
            scores, dtanh = compute_scores(dot(q, k.T), scale, softcap, FUSE_SCALE)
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

            p = exp_scores(scores, shift[:, None], scale, FUSE_SCALE)
            dp = dot(do, v.T)
            if kept_scale is not None:
                key_hash = memory.load_slice(key_hashes, key_hashes_stride, 0, start_n, BLOCK_N)
                dp = tl.where(is_kept(query_hash, key_hash, threshold), dp * kept_scale, 0.0)
            ds = p * dtanh * (dp - delta[:, None])
            dq = dot(ds, k, dq)

    if store_state:
        memory.store_dense(dquery_accum, coords, dq, DIM)
    else:
        memory.store_dense(dquery, coords, dq * scale, DIM)
