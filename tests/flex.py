"""FlexAttention by its definition, as a reference. torch's has no backward on a CPU."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex


def visible_pairs(mask, batch, heads):
    """All of a full block, and what `mask_mod` says of a partial one."""
    (queries, keys), (q_size, k_size) = mask.seq_lengths, mask.BLOCK_SIZE

    def spread(counts, indices):
        blocks = flex.BlockMask.from_kv_blocks(counts, indices).to_dense().bool()
        return blocks.repeat_interleave(q_size, -2).repeat_interleave(k_size, -1)[..., :queries, :keys]

    pairs = spread(mask.kv_num_blocks, mask.kv_indices)
    pairs = pairs & flex.create_mask(mask.mask_mod, batch, heads, queries, keys, "cpu")
    return pairs if mask.full_kv_indices is None else pairs | spread(mask.full_kv_num_blocks, mask.full_kv_indices)


def dense_flex_attention(query, key, value, score_mod=None, block_mask=None, scale=None, enable_gqa=False, **_):
    assert score_mod is None
    pairs = None if block_mask is None else visible_pairs(block_mask, *query.shape[:2])
    return F.scaled_dot_product_attention(query, key, value, pairs, scale=scale, enable_gqa=enable_gqa)


@contextmanager
def flex_as_sdpa():
    """Masks are built without the compiler too, which would take a minute."""
    with mock.patch.object(flex, "flex_attention", dense_flex_attention), torch.compiler.set_stance("force_eager"):
        yield
