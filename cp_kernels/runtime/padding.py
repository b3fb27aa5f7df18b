"""Learning where a call's key mask can hide keys, without waiting for a GPU.

The answer is a CPU tensor of `plan/padding.py`'s states, uint8 (1 or batch, CHUNKS). Compiled code treats its values as
data. An integration passes one along with each layer's mask; a mask that is on the CPU is read in the call.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_kernels.blocks.contract import HIDDEN_BELOW
from cp_kernels.ops.indices import indices
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import has_peers
from cp_kernels.peers.state import peers_of
from cp_kernels.plan.padding import CHUNKS, FEWEST_KEYS, HIDDEN, MIXED, VISIBLE, Padding, chunk_size, plan_padding
from cp_kernels.plan.runs import Runs
from cp_kernels.runtime import compat, layouts
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.spec import Spec

# A cut block is up to four launches and their merges, which a GPU must not wait for. By counting, with 32 heads of 128:
_FEWEST_KEYS_FOR_AUTO = 2048  # 0.1 ms for each batch row
_FEWEST_PAIRS_A_ROW = 2**25  # on a rank: 0.4 ms under a causal mask
_MOST_LENGTHS = 8
_lengths: set[int] = set()


class PaddedMask(NamedTuple):
    """What an integration passes as `key_mask`. The states cover all ranks' keys, and are not checked."""

    mask: Tensor
    states: Tensor


def asks_for_padding(spec: Spec) -> bool:
    """Whether the ranks may tell each other where a key mask's padding is. A model's layers know it beforehand."""
    return spec.inputs.key_mask is not None and spec.inputs.key_mask.is_cpu and spec.placement.grid.checked


def reads_padding(spec: Spec) -> bool:
    """Whether `padding_of` may depend on the key mask's values."""
    mask, grid = spec.inputs.key_mask, spec.placement.grid
    return mask is not None and mask.is_cpu and spec.key_states is None and (grid.world == 1 or grid.checked)


def padding_of(spec: Spec) -> Padding | None:
    """For a call with a key mask. All ranks ask together, once they have compared their arguments."""
    (_, key, _, _, mask, bias), placement = spec.inputs, spec.placement
    assert mask is not None
    if bias is not None or spec.options.dropout or spec.options.block == "triton":
        return None
    grid, encoded = placement.grid, placement.key_layout
    layout = (((0, key.shape[1]),),) if encoded is None else layouts.layout_of(encoded, grid.world)
    keys = key.shape[1] if encoded is None else int(np.diff(encoded.numpy()[:, 1:]).sum())
    is_auto_on_gpu = spec.options.block == "auto" and not key.is_cpu
    if keys < (_FEWEST_KEYS_FOR_AUTO if is_auto_on_gpu else FEWEST_KEYS):
        return None
    rows_may_part = not is_auto_on_gpu or keys**2 >= _FEWEST_PAIRS_A_ROW * grid.world
    if spec.key_states is not None:
        return plan_padding(layouts.as_bytes(spec.key_states), keys, rows_may_part)
    if not mask.is_cpu or (grid.world > 1 and not (has_peers(grid) and asks_for_padding(spec))):
        return None
    return plan_padding(_of_all_ranks(_states(mask, layout[grid.rank], keys), grid).tobytes(), keys, rows_may_part)


def has_steady_length(queries: int) -> bool:
    """Whether cutting is worth cuDNN's plans. It is for the first few lengths, and not if each batch has its own."""
    if len(_lengths) < _MOST_LENGTHS:
        _lengths.add(queries)
    return queries in _lengths


def unknown_states(rows: int) -> Tensor:
    """Those that any mask fits. Nothing is cut by them."""
    return torch.full((rows, CHUNKS), MIXED, dtype=torch.uint8, device="cpu")


def _states(mask: Tensor, positions: Runs, keys: int) -> np.ndarray:
    """From (batch, 1 or heads, some keys). A chunk with none of them has the state 0."""
    if mask.dtype == torch.bool:
        seen, changed = mask, ~mask
    else:
        seen, changed = ~(mask.float() <= HIDDEN_BELOW), mask != 0
    chunks = indices(positions).host.numpy() // chunk_size(keys)
    states = np.zeros((mask.shape[0], CHUNKS), dtype=np.uint8)
    for state, flags in ((VISIBLE, seen), (HIDDEN, changed)):
        for row, flag in zip(states, np.asarray(flags.numpy().any(1)), strict=True):
            row[np.bincount(chunks[flag], minlength=CHUNKS) > 0] |= state
    return states


def _of_all_ranks(own: np.ndarray, grid: Grid) -> np.ndarray:
    if grid.world == 1:
        return own
    gathered = b"".join(peers_of(grid).all_gather(own.tobytes(), "say where their padding is"))
    return np.bitwise_or.reduce(np.frombuffer(gathered, dtype=np.uint8).reshape(grid.world, *own.shape))


def _read(mask: Tensor) -> Tensor:
    """From a whole (batch, keys) mask. It waits for the device, so it is for a model's root, once in a call."""
    keys = mask.shape[1]
    if keys < FEWEST_KEYS or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return unknown_states(mask.shape[0])
    return torch.from_numpy(_states(mask.cpu()[:, None], ((0, keys),), keys))


def _leading(maskable: int, keys: int) -> Tensor:
    """For a mask that can hide only the first keys, such as a prompt's."""
    mixed = -(-maskable // chunk_size(keys)) if maskable else 0
    with torch.inference_mode(False):
        return torch.from_numpy(np.array([[MIXED] * mixed + [VISIBLE] * (CHUNKS - mixed)], dtype=np.uint8))


def _fake(rows: int) -> Tensor:
    return torch.empty(rows, CHUNKS, dtype=torch.uint8, device="cpu")


read_states = define_op("read_key_states(Tensor mask) -> Tensor", _read, lambda mask: _fake(mask.shape[0]))
_LEADING = define_op("leading_key_states(SymInt maskable, SymInt keys) -> Tensor", _leading, lambda *_: _fake(1))
_cached_leading = lru_cache(maxsize=16)(_leading)


def leading_states(maskable: int, keys: int) -> Tensor:
    return (_LEADING if compat.needs_dispatcher() else _cached_leading)(maskable, keys)
