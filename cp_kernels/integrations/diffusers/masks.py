"""The masks that diffusers' models hand to attention."""

from torch import Tensor

from cp_kernels.api.sdpa_mask import Whole, translate
from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.plan.runs import share
from cp_kernels.runtime.padding import PaddedMask, leading_states


def as_sdpas(mask: Tensor, batch: int, *keys: int) -> Tensor:
    """As diffusers' native backend reads it: two dims are (batch, one of `keys`) where they can be."""
    is_padding = mask.ndim == 2 and mask.shape[0] == batch and any([mask.shape[1] == each for each in keys])  # noqa: C419
    return mask[:, None, None] if is_padding else mask


def whole_mask(mask: Tensor, query: Tensor, key: Tensor) -> dict[str, Tensor]:
    return translate(as_sdpas(mask, query.shape[0], key.shape[1]), Whole(query.shape[1]), Whole(key.shape[1]))


def sharded_mask(mask: Tensor, query: Tensor, queries: LocalTokens | None, keys: LocalTokens) -> dict[str, Tensor]:
    """A mask's rows and its columns may each be this rank's, with any dummy rows, or the whole sequence's."""
    local, whole = keys.rows(keys.grid.rank), sum(keys.lengths)
    mask = as_sdpas(mask, query.shape[0], local, whole)
    mask = mask[(None,) * (4 - mask.ndim)]
    rows, columns = mask.shape[2:]
    if columns == whole + local:  # what prepare_attention_mask makes of a mask that is longer than the keys
        mask, columns = mask[..., :whole], whole
    # One row is every query's, unless it is a rank's only query. All ranks must choose alike, and the last has fewest.
    is_one_row = rows == 1 and (columns != whole or queries is None or queries.rows(keys.grid.world - 1) > 1)
    if columns != whole and columns == local:
        mask = keys.drop_dummy_rows(mask, 3)
    if queries is None:
        return translate(mask, Whole(query.shape[1]), keys.sharding(), is_one_row)
    if not is_one_row and rows != sum(queries.lengths):
        mask = queries.drop_dummy_rows(mask.expand(-1, -1, query.shape[1], -1), 2)
    return translate(mask, queries.sharding(), keys.sharding(), is_one_row)


def hiding_only_text(mask: Tensor, key_mask: Tensor, keys: LocalTokens) -> PaddedMask:
    """`key_mask` is this rank's part of a mask that the model made from its text's. The kernels mask only that text."""
    text, whole, grid = keys.lengths[0], sum(keys.lengths), keys.grid
    # Reading all of a whole mask makes the ranks refuse it together.
    key_mask = key_mask[:, :, 0]
    image = mask[..., text:whole] if mask.shape[-1] >= whole else key_mask[..., share(text, grid.world, grid.rank) :]
    compat.assert_async(  # so that the host need not wait
        image.all(),
        "a patch made this model's attention mask hide image tokens; use an attention processor of your own for that",
    )
    return PaddedMask(key_mask, leading_states(text, whole))
