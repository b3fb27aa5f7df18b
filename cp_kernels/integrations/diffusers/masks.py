"""From the mask that a model hands to attention, to `key_mask` or `bias`."""

import torch
from torch import Tensor

from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.plan.runs import share
from cp_kernels.runtime.padding import PaddedMask, leading_states


def whole_mask(mask: Tensor, query: Tensor, key: Tensor) -> dict[str, Tensor]:
    mask = _four_dims(mask, query, key.shape[1], key.shape[1])
    if mask.shape[2] == 1:
        return _key_mask(mask.expand(-1, -1, -1, key.shape[1]), query)
    return _bias(mask.expand(-1, -1, -1, key.shape[1]), query)


def sharded_mask(mask: Tensor, query: Tensor, queries: LocalTokens | None, keys: LocalTokens) -> dict[str, Tensor]:
    """A mask's rows and its columns may each be this rank's, or the whole sequence's."""
    local, whole = keys.rows(keys.grid.rank), sum(keys.lengths)
    mask = _four_dims(mask, query, local, whole)
    rows, columns = mask.shape[2:]
    if columns == whole + local:  # what prepare_attention_mask makes of a mask that is longer than the keys
        mask, columns = mask[..., :whole], whole
    if columns != whole:
        if rows != 1 or (columns != local and columns != 1):
            raise ValueError(
                f"the attention mask is {tuple(mask.shape)}; it needs a column for each of the {whole} keys, "
                f"or a single row with this rank's {local}"
            )
        return _key_mask(keys.drop_dummy_rows(mask.expand(-1, -1, -1, local), 3), query)

    # One row is every query's, unless it is a rank's only query. All ranks must choose alike, and the last has fewest.
    if rows == 1 and (queries is None or queries.rows(keys.grid.world - 1) > 1):
        return _key_mask(keys.sharding().split(mask, 3), query)
    if queries is None:
        return _bias(mask, query)
    if rows == sum(queries.lengths):
        return _bias(queries.sharding().split(mask, 2), query)
    return _bias(queries.drop_dummy_rows(mask.expand(-1, -1, query.shape[1], -1), 2), query)


def hiding_only_text(mask: Tensor, key_mask: Tensor, keys: LocalTokens) -> PaddedMask:
    """`key_mask` is this rank's part of a mask that the model made from its text's. The kernels mask only that text."""
    text, whole, grid = keys.lengths[0], sum(keys.lengths), keys.grid
    # Reading all of a whole mask makes the ranks refuse it together.
    image = mask[..., text:whole] if mask.shape[-1] >= whole else key_mask[..., share(text, grid.world, grid.rank) :]
    compat.assert_async(  # so that the host need not wait
        image.all(),
        "a patch made this model's attention mask hide image tokens; use an attention processor of your own for that",
    )
    return PaddedMask(key_mask, leading_states(text, whole))


def _four_dims(mask: Tensor, query: Tensor, local: int, whole: int) -> Tensor:
    """As diffusers' native backend reads it: two dims are (batch, keys) where they can be, else (queries, keys)."""
    if mask.ndim == 2 and mask.shape[0] == query.shape[0] and (mask.shape[1] == local or mask.shape[1] == whole):
        return mask[:, None, None]
    return mask[(None,) * (4 - mask.ndim)]


def _key_mask(mask: Tensor, query: Tensor) -> dict[str, Tensor]:
    mask = mask[:, 0, 0] if mask.shape[1] == 1 else mask[:, :, 0]
    return {"key_mask": mask.expand(query.shape[0], *mask.shape[1:])}


def _bias(mask: Tensor, query: Tensor) -> dict[str, Tensor]:
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    return {"bias": mask}
