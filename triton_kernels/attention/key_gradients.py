"""One ring step's dK and dV. A program owns a tile of keys and sums over every query head that shares them."""

import triton.language as tl

from cp_kernels.triton_kernels.attention import chosen, memory
from cp_kernels.triton_kernels.attention.dropout import is_kept
from cp_kernels.triton_kernels.attention.scores import add_term, compute_scores, dot, exp_scores
from cp_kernels.triton_kernels.attention.table import apply_mask, read_span, read_tile


@memory.jit_for_all_lengths
def attention_key_gradients(
    query: tl.tensor, query_strides: tl.tuple, key: tl.tensor, key_strides: tl.tuple,
    value: tl.tensor, value_strides: tl.tuple,
    key_mask: tl.tensor, key_mask_stride: tl.tensor, bias: tl.tensor, bias_layout: tl.tuple,
    table: tl.tensor, first_tile: tl.int32, num_tiles: tl.int32,
    section_heads: tl.int32, heads: tl.int32, group_size: tl.int32, seqlen_q: tl.int32,
    scale: tl.tensor, softcap: tl.tensor,
    query_hashes: tl.tensor, query_hashes_stride: tl.tensor, key_hashes: tl.tensor, key_hashes_stride: tl.tensor,
    threshold: tl.int32, kept_scale: tl.tensor, choice: tl.tuple, PATTERN_WORDS: tl.constexpr,
    dout: tl.tensor, dout_strides: tl.tuple, stats: tl.tensor, stats_stride: tl.tensor,
    kv_heads: tl.int32, head_parts: tl.int32, query_parts: tl.int32, seqlen_k: tl.int32,
    dkey: tl.tensor, dvalue: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    VECTOR: tl.constexpr, FUSE_SCALE: tl.constexpr, HIDDEN_BELOW: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """`scores`, `p`, `dp` and `ds` are (BLOCK_N, BLOCK_M) here, so that none has to be transposed in registers.

    With SPLIT, a tile has `head_parts * query_parts` programs. Each takes a share of the query heads and of every span,
    and writes a partial sum as a head of its own: `dkey` and `dvalue` are (batch, keys, kv_heads * parts, dim).
    """
    parts = head_parts * query_parts if SPLIT else 1
    batch, out_head, start_n, _, _, span_start, span_stop, stop_n = read_tile(
        table, first_tile, num_tiles, kv_heads * parts, section_heads, seqlen_k, choice is None
    )
    kv_head, part_heads = out_head // parts, group_size // head_parts if SPLIT else group_size
    first_head = (out_head // query_parts if SPLIT else out_head) * part_heads
    k = memory.load_rows(key, key_strides, batch, kv_head, start_n, seqlen_k, BLOCK_N, DIM, VECTOR)
    v = memory.load_rows(value, value_strides, batch, kv_head, start_n, seqlen_k, BLOCK_N, VALUE_DIM, VECTOR)
    dk = tl.full((BLOCK_N, memory.padded(DIM)), 0, tl.float32)
    dv = tl.full((BLOCK_N, memory.padded(VALUE_DIM)), 0, tl.float32)
    if kept_scale is not None:
        key_hash = memory.load_slice(key_hashes, key_hashes_stride, 0, start_n, BLOCK_N)

    for span_head in range(span_start * part_heads, span_stop * part_heads):  # two nested loops would spill
        span = span_head // part_heads
        start, stop, visible = read_span(table, span, start_n + tl.arange(0, BLOCK_N), choice is None)
        if SPLIT:
            share = (stop - start + BLOCK_M * query_parts - 1) // (BLOCK_M * query_parts) * BLOCK_M
            start += out_head % query_parts * share
            stop = tl.minimum(stop, start + share)
        head = first_head + span_head % part_heads
        batch_head = batch * heads + head
        if key_mask is not None:
            mask_term = memory.load_slice(key_mask, key_mask_stride, batch_head, start_n, BLOCK_N)[:, None]
        first, last = start, stop
        if choice is not None:
            entries, first, last, entry = chosen.open_list(choice, batch, head, start_n, start, stop)
        for index in range(first, last, BLOCK_M if choice is None else 1):
            start_m = index
            if choice is not None:
                start_m, needs_mask, entry = chosen.advance(entries, index, entry)
            q = memory.load_rows(query, query_strides, batch, head, start_m, stop, BLOCK_M, DIM, VECTOR)
            do = memory.load_rows(dout, dout_strides, batch, head, start_m, stop, BLOCK_M, VALUE_DIM, VECTOR)
            scores, dtanh = compute_scores(dot(k, q.T), scale, softcap, FUSE_SCALE)
            if key_mask is not None:
                scores = add_term(scores, mask_term)
            if bias is not None:
                scores += memory.load_bias(
                    bias, bias_layout, batch, head, start_m, start_n, BLOCK_M, BLOCK_N, HIDDEN_BELOW
                ).T
            scores = apply_mask(scores, start_m, visible)
            if choice is not None and needs_mask:
                scores = chosen.apply_pattern(scores, choice, batch, head, start_n, start_m, PATTERN_WORDS, True)

            dp = dot(v, do.T)
            if kept_scale is not None:
                query_hash = memory.load_slice(query_hashes, query_hashes_stride, batch_head, start_m, BLOCK_M)
                kept = is_kept(key_hash, query_hash, threshold)
                dp = tl.where(kept, dp * kept_scale, 0.0)
            # `shift` and `delta` each fill many registers, so they are loaded only where they are used.
            shift = memory.load_slice(stats, stats_stride, 2 * batch_head, start_m, BLOCK_M)
            p = exp_scores(scores, shift[None, :], scale, FUSE_SCALE)
            delta = memory.load_slice(stats, stats_stride, 2 * batch_head + 1, start_m, BLOCK_M)
            ds = p * dtanh * (dp - delta[None, :])
            if kept_scale is not None:
                p = tl.where(kept, p, 0.0)
            dv = dot(p, do, dv)
            dk = dot(ds, q, dk)

    coords = (batch, out_head, start_n, stop_n, kv_heads * parts, seqlen_k)
    memory.store_dense(dkey, coords, dk * scale, DIM)
    memory.store_dense(dvalue, coords, dv if kept_scale is None else dv * kept_scale, VALUE_DIM)
