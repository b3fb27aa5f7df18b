"""The tables of a variable-length call, uploaded once for each plan."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cp_kernels.blocks.contract import MOST_BATCH_OR_HEADS
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.plan.launches import Sequences

_PADDING_ROWS = 128  # of fp32, that a backward's dQ accumulator may add for each sequence
_PADDING_BYTES = 256 << 20  # which they may always take, and otherwise as much as the queries' own rows


class Lengths(NamedTuple):
    """The sequences of all batch rows, end to end, under flash-attn's names."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class _Tables:
    def __init__(self, sequences: Sequences) -> None:
        _, self.queries, _, self.keys, self.lower, self.upper = np.array(sequences.blocks, dtype=np.int64).T
        self.longest = int(self.queries.max()), int(self.keys.max())
        self._constants: dict[tuple[Callable[..., np.ndarray], int], DeviceConstant] = {}

    def on(self, device: torch.device, build: Callable[["_Tables", int], np.ndarray], batch: int = 1) -> Tensor:
        if (build, batch) not in self._constants:
            with torch.inference_mode(False):
                self._constants[build, batch] = DeviceConstant(torch.from_numpy(build(self, batch)))
        return self._constants[build, batch].on(device)


_TABLES: WeakKeyDictionary[Sequences, _Tables] = WeakKeyDictionary()


def most_sequences(query: Tensor, value_dim: int) -> int:
    """In one call, for each batch row."""
    batch, queries, heads, head_dim = query.shape
    spare_rows = max(batch * queries, _PADDING_BYTES // (4 * heads * max(head_dim, value_dim)))
    return max(min(MOST_BATCH_OR_HEADS, spare_rows // _PADDING_ROWS) // batch, 1)


def lengths(sequences: Sequences, batch: int, device: torch.device) -> Lengths:
    tables = _tables(sequences)
    return Lengths(tables.on(device, _query_bounds, batch), tables.on(device, _key_bounds, batch), *tables.longest)


def rounded_lengths(sequences: Sequences, batch: int, device: torch.device) -> Lengths:
    """As `lengths`, with the maxima rounded up to powers of two, and empty sequences added up to one."""
    tables = _tables(sequences)
    bounds = (tables.on(device, build, batch) for build in (_rounded_query_bounds, _rounded_key_bounds))
    return Lengths(next(bounds), next(bounds), *map(power_of_two, tables.longest))


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def seen_keys(sequences: Sequences, device: torch.device) -> Tensor:
    """(2, queries): for each query of one batch row, the start and the stop of the keys that it sees."""
    return _tables(sequences).on(device, _seen_keys)


def places(sequences: Sequences, batch: int, device: torch.device) -> Tensor:
    """(2, batch x queries): each query's sequence, and its row in that."""
    return _tables(sequences).on(device, _places, batch)


def _tables(sequences: Sequences) -> _Tables:
    return _TABLES.get(sequences) or _TABLES.setdefault(sequences, _Tables(sequences))


def _query_bounds(tables: _Tables, batch: int) -> np.ndarray:
    return np.pad(np.tile(tables.queries, batch).cumsum(), (1, 0)).astype(np.int32)


def _key_bounds(tables: _Tables, batch: int) -> np.ndarray:
    return np.pad(np.tile(tables.keys, batch).cumsum(), (1, 0)).astype(np.int32)


def _rounded_query_bounds(tables: _Tables, batch: int) -> np.ndarray:
    return _rounded(_query_bounds(tables, batch))


def _rounded_key_bounds(tables: _Tables, batch: int) -> np.ndarray:
    return _rounded(_key_bounds(tables, batch))


def _rounded(bounds: np.ndarray) -> np.ndarray:
    return np.pad(bounds, (0, power_of_two(len(bounds) - 1) + 1 - len(bounds)), mode="edge")


def _places(tables: _Tables, batch: int) -> np.ndarray:
    sizes = np.tile(tables.queries, batch)
    sequence = np.repeat(np.arange(len(sizes)), sizes)
    return np.stack([sequence, np.arange(len(sequence)) - (sizes.cumsum() - sizes)[sequence]])


def _seen_keys(tables: _Tables, batch: int) -> np.ndarray:
    sequence, row = _places(tables, 1)
    inside = np.stack([row + tables.lower[sequence], row + tables.upper[sequence] + 1]).clip(0, tables.keys[sequence])
    return inside + (tables.keys.cumsum() - tables.keys)[sequence]
