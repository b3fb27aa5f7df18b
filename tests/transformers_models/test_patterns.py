"""transformers' mask functions, as `Mask`s, against the tensors that transformers makes of them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cp_kernels.integrations.transformers.patterns import patterns_of
from tests.transformers_models.zoo import transformers

masks = transformers.masking_utils
ROWS, LENGTH = 2, 11


def _by_token(low, high):
    return st.lists(st.integers(low, high), min_size=ROWS * LENGTH, max_size=ROWS * LENGTH).map(
        lambda values: torch.tensor(values).view(ROWS, LENGTH)
    )


def _packed(function, steps):
    positions = torch.where(steps == 0, -3, 1).cumsum(1) % LENGTH
    documents = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
    if hasattr(masks, "remap_positions_for_packed_sequence"):
        function = masks.remap_positions_for_packed_sequence(function, positions)
    return masks.and_masks(function, masks.packed_sequence_mask_function(documents))


_SIZES = st.integers(1, LENGTH + 1)
_FUNCTIONS = st.recursive(
    st.sampled_from([masks.causal_mask_function, masks.bidirectional_mask_function])
    | _SIZES.map(masks.sliding_window_overlay)
    | _SIZES.map(masks.sliding_window_bidirectional_overlay)
    | st.builds(masks.chunked_overlay, _SIZES, _by_token(0, 4).map(lambda x: x[:, 0]))
    | _by_token(-1, 2).map(masks.blockwise_overlay),
    lambda parts: st.builds(masks.and_masks, parts, parts) | st.builds(masks.or_masks, parts, parts),
    max_leaves=4,
)


@settings(max_examples=200, deadline=None)
@given(_FUNCTIONS | st.builds(_packed, _FUNCTIONS, _by_token(0, 4)))
def test_the_same_pairs_are_visible(function):
    right = masks.sdpa_mask(ROWS, LENGTH, LENGTH, mask_function=function, allow_is_causal_skip=False)[:, 0]
    found = torch.stack([mask.dense(LENGTH, LENGTH) for mask in patterns_of(function, ROWS, LENGTH)])
    assert torch.equal(found.expand_as(right), right)


def test_an_unknown_function_is_refused_by_name():
    def every_other(batch, head, query, key):
        return key % 2 == 0

    with pytest.raises(NotImplementedError, match="every_other over its attention mask"):
        patterns_of(masks.and_masks(masks.causal_mask_function, every_other), ROWS, LENGTH)
