"""The dense mask under which a bundle of small blocks is computed. It is kept as bits, as long as its plan."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.plan.fragments import Bundle
from cp_kernels.plan.runs import count

_PLACES = DeviceConstant(torch.tensor([128 >> bit for bit in range(8)], dtype=torch.uint8, device="cpu"))
_BITS: WeakKeyDictionary[Bundle, DeviceConstant] = WeakKeyDictionary()


def hidden_in(bundle: Bundle, device: torch.device) -> Tensor:
    """Return bool (1, 1, the bundle's queries, its keys): True for a pair that is in none of its blocks."""
    if (bits := _BITS.get(bundle)) is None:
        with torch.inference_mode(False):
            bits = _BITS[bundle] = DeviceConstant(torch.from_numpy(np.packbits(_draw(bundle), axis=1)))
    return (bits.on(device)[..., None] & _PLACES.on(device)).flatten(1)[None, None, :, : count(bundle.keys)].bool()


def _draw(bundle: Bundle) -> np.ndarray:
    rows, columns = (np.concatenate([np.arange(*run) for run in runs]) for runs in (bundle.queries, bundle.keys))
    hidden = np.ones((len(rows), len(columns)), dtype=bool)
    tops = np.searchsorted(rows, [block.q_start for block in bundle.blocks]).tolist()
    lefts = np.searchsorted(columns, [block.k_start for block in bundle.blocks]).tolist()
    for block, top, left in zip(bundle.blocks, tops, lefts, strict=True):
        inside = hidden[top : top + block.queries, left : left + block.keys]
        if block.is_full:
            inside[:] = False
        else:
            query, key = np.ogrid[block.q_start : block.q_stop, block.k_start : block.k_stop]
            inside &= (key < query + block.lower) | (key > query + block.upper)
    return hidden
