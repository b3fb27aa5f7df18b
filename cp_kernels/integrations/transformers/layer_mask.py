"""What a layer gets in place of a (queries x keys) tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.mask import Mask
from cp_kernels.api.sharding import Sharding
from cp_kernels.runtime.padding import PaddedMask

_ALL = (slice(None), slice(0, None))


@dataclass(frozen=True, eq=False)
class LayerMask:
    """Who sees whom.

    Every layer hands its mask to its attention, so this is also how the sharding gets there. As an argument of the
    layer, it is still the right one when checkpointing recomputes the layer after another forward.
    """

    shape: tuple[int, int, int, int]  # of the tensor that it stands for
    device: torch.device
    key_mask: Tensor | PaddedMask | None = None
    causal: bool | None = None  # None until `build_mask` has learnt the layer's kind
    window: tuple[int, int] | None = None
    cu_seqlens: Tensor | None = None
    patterns: tuple[Mask, ...] = ()  # any other pattern: one for all rows, or one for each
    sharding: Sharding | None = None
    options: dict[str, Any] | None = None  # as given to `parallelize`
    rows: int = 1  # of positions that lie end to end in `cu_seqlens`
    whole_padding: Tensor | None = None  # of a mask that is split
    like: Any = None  # `Batch.like`, in a decoder on sharded tensors
    takes_shards: bool = False  # the attention's queries have the whole shape, and so must its result

    ndim = 4  # so transformers takes it for a prepared mask, and hands it to `build_mask` as it is

    @property
    def padding(self) -> Tensor | None:
        """(rows, keys)."""
        return self.key_mask.mask if isinstance(self.key_mask, PaddedMask) else self.key_mask

    def __getitem__(self, index: Any) -> "LayerMask | Tensor":
        """Some models cut their mask to the queries that they keep."""
        parts = index if isinstance(index, tuple) else (index,)
        if all(isinstance(part, slice) and part in _ALL for part in parts):
            return self
        if self.sharding is not None:
            raise NotImplementedError(
                "this model indexes its attention mask, which would cover only this rank's tokens; run it without "
                "parallelize"
            )
        if len(parts) == 4 and all(isinstance(part, slice) for part in parts):
            return self.dense(parts[2])[parts[0], parts[1], :, parts[3]]
        return self.dense()[index]

    def dense(self, queries: slice = _ALL[0]) -> Tensor:
        """The bool (rows, 1, queries, keys) of a mask that is not sharded."""
        rows, _, _, length = self.shape
        keys = torch.arange(length, device=self.device)
        left, right = self.window or (length, length)
        distance = keys - keys[queries, None]
        visible = ((distance >= -left) & (distance <= (0 if self.causal else right))).expand(rows, -1, -1)
        if self.patterns:
            visible = visible & torch.stack([each.dense(length, length)[queries] for each in self.patterns]).to(visible)
        return (visible if self.padding is None else visible & self.padding[:, None])[:, None]
