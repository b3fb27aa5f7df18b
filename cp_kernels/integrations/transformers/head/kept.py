"""`logits_to_keep`: only the tokens that it keeps are sent to the other ranks."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.runtime.adjoints import sum_ranks


def keep_all(kept: int | Tensor) -> int | Tensor:
    """The `logits_to_keep` with which the model takes all that `gather_kept` gives it."""
    return kept.new_ones((1, int(kept.sum()))) if _is_mask(kept) and isinstance(kept, Tensor) else 0


def gather_kept(hidden: Tensor, kept: int | Tensor, batch: Batch | None) -> Tensor:
    """(rows, kept tokens, features) from this rank's tokens. A 2-D mask's tokens come in one row."""
    if batch is None:
        return _select(hidden, kept)
    total = batch.rows * batch.length
    tokens = torch.arange(total, device=hidden.device).view(batch.rows, batch.length, 1)
    wanted = _select(tokens, kept).squeeze(-1)
    # A sum over the ranks sends each token twice, in fp32. So for many tokens, a gather of all sends less.
    if isinstance(hidden, DTensor) or 4 * wanted.numel() > total:
        return _select(batch.gather(hidden), kept)
    own = batch.split(tokens).flatten()
    slots = own.new_full((total,), -1).scatter(0, own, torch.arange(own.numel(), device=own.device))[wanted]
    return sum_ranks(torch.where(slots[..., None] >= 0, hidden.flatten(0, 1)[slots], 0), batch.sharding.grid)


def _select(x: Tensor, kept: int | Tensor) -> Tensor:
    if not isinstance(kept, Tensor):
        return x[:, -kept:]
    kept = kept.to(x.device)
    if _is_mask(kept):
        return x[kept].unsqueeze(0)
    return torch.take_along_dim(x, kept[..., None], dim=1) if kept.ndim == 2 else x[:, kept]


def _is_mask(kept: int | Tensor) -> bool:
    return isinstance(kept, Tensor) and kept.ndim == 2 and kept.dtype == torch.bool
