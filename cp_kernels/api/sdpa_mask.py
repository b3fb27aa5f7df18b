"""From the `attn_mask` of `scaled_dot_product_attention` to the `key_mask` or `bias` of `attention`."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Tokens(Protocol):
    """The queries or the keys that a mask is for, as a `Sharding` describes them."""

    @property
    def length(self) -> int: ...

    @property
    def local_length(self) -> int: ...

    def split(self, x: Tensor, dim: int) -> Tensor: ...


class Whole(NamedTuple):
    """A sequence that is not split."""

    length: int

    @property
    def local_length(self) -> int:
        return self.length

    def split(self, x: Tensor, dim: int) -> Tensor:
        return x


def translate(mask: Tensor, queries: Tokens, keys: Tokens, is_one_row: bool | None = None) -> dict[str, Tensor]:
    """Return the argument of `attention` for this rank.

    Args:
        mask: Bool or additive. It broadcasts to (batch, heads, queries, keys), where the queries may be this rank's or
            all. So may the keys of a mask that has one row.
        queries, keys: Which tokens this rank holds.
        is_one_row: Whether the first row stands for every query. By default it does if it is the only one. Pass this
            where a rank may have a single query, since all ranks must choose alike.
    """
    mask = mask[(None,) * (4 - mask.ndim)]
    rows, columns = mask.shape[2:4]
    is_one_row = rows == 1 if is_one_row is None else is_one_row
    is_local = is_one_row and columns == keys.local_length
    fits_rows = rows == 1 or rows == queries.length or rows == queries.local_length
    if mask.ndim > 4 or not fits_rows or not (is_local or columns == 1 or columns == keys.length):
        raise ValueError(
            f"the attention mask is {tuple(mask.shape)}; it must broadcast to (batch, heads, {queries.length} queries, "
            f"{keys.length} keys)"
        )
    if is_one_row and columns == keys.length:
        return {"key_mask": keys.split(mask[:, :, :1], 3)}
    if is_one_row:
        return {"key_mask": mask[:, :, :1].expand(-1, -1, -1, keys.local_length)}
    mask = mask.expand(-1, -1, -1, keys.length)
    return {"bias": queries.split(mask, 2) if rows == queries.length else mask}
