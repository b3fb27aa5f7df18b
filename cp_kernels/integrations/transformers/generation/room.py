"""Appending to a cache's keys or values without copying those that it has."""

import torch
from torch import Tensor

from cp_kernels.patches import Ref

# When the room is full, a new one has a part in this many to spare. A token then costs the copying of that many others.
_SPARE = 32
_LEAST_SPARE = 2  # tokens


class Room:
    """The free rows that follow a layer's (batch, heads, tokens, dim) tensor in its memory.

    They belong to the tensor that was last handed out. Beam search, say, puts another in its place, which has none.
    """

    def __init__(self) -> None:
        self._owner: Ref[Tensor] = Ref(None)
        self._free = 0

    def append(self, held: Tensor, new: Tensor) -> Tensor:
        """Return `held` followed by `new`."""
        if held.dtype != new.dtype or held.requires_grad or new.requires_grad:
            return torch.cat([held, new], dim=2)
        (batch, heads, before, dim), added = held.shape, new.shape[2]
        is_writable = torch.is_inference_mode_enabled() or not held.is_inference()
        if held is self._owner() and added <= self._free and is_writable:
            grown, self._free = held.as_strided((batch, heads, before + added, dim), held.stride()), self._free - added
        else:
            spare = max((before + added) // _SPARE, _LEAST_SPARE)
            grown = held.new_empty((batch, heads, before + added + spare, dim))[:, :, :-spare]
            grown[:, :, :before], self._free = held, spare
        grown[:, :, before:], self._owner = new, Ref(grown)
        return grown

    def narrow(self, held: Tensor, rows: slice) -> Tensor:
        """Return those rows of `held`. Any after them are never reused, since a copy of the cache may hold them."""
        kept = held[:, :, rows]
        if held is self._owner() and rows.indices(held.shape[2])[1] == held.shape[2]:
            self._owner = Ref(kept)
        return kept
