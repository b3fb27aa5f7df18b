"""Layouts as CPU int64 tensors, the form in which they reach an op.

The compiler treats a tensor's values as data, so a new length does not recompile. The rows of an encoded layout are
(rank, start, stop); a rank holds its rows in their order, and empty ones mean nothing.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cp_kernels.plan import balance
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.runs import Layout, Run, coalesce, shares
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.spec import MaskSpec, decode_mask, schema_of


def encode(layout: Layout, rows: int = 0) -> Tensor:
    """The layout as a tensor, with at least `rows` rows."""
    runs = [(rank, start, stop) for rank, held in enumerate(layout) for start, stop in held]
    return _tensor(np.array(runs + [(0, 0, 0)] * (rows - len(runs)), dtype=np.int64).reshape(-1, 3))


def _tensor(encoded: np.ndarray) -> Tensor:
    with torch.inference_mode(False):  # a sharding made for validation may be used for training later
        return torch.from_numpy(encoded)


def layout_of(encoded: Tensor, world: int) -> Layout:
    return decode(as_bytes(encoded), world)


def as_bytes(encoded: Tensor) -> bytes:
    return encoded.numpy().tobytes()


@sized_cache(64, 8 << 20, lambda _, encoded, world: 6 * len(encoded))
def decode(encoded: bytes, world: int) -> Layout:
    held: list[list[Run]] = [[] for _ in range(world)]
    for rank, start, stop in np.frombuffer(encoded, dtype=np.int64).reshape(-1, 3).tolist():
        held[rank].append((start, stop))
    return tuple(coalesce(runs) for runs in held)


def _contiguous(length: int, world: int) -> Tensor:
    return encode(balance.in_rank_order(shares(length, world)), rows=world)


def _balanced(length: int, ring: int, ulysses: int, *mask: Any) -> Tensor:
    layout = balance.balanced(length, ring, ulysses, decode_mask(*MaskSpec(*mask).values(), length=length))
    return encode(layout, _most_balanced_runs(ring, ulysses))


def _most_balanced_runs(ring: int, ulysses: int) -> int:
    """The compiler needs the tensor's shape before it is made."""
    return ring * (balance.CHUNKS_PER_RANK[-1] + ulysses)


def _concatenated(parts: list[Tensor], offsets: list[int]) -> Tensor:
    moved = [encoded.numpy() + np.array([0, offset, offset]) for encoded, offset in zip(parts, offsets, strict=True)]
    return _tensor(np.concatenate(moved))


def _fake(rows: int) -> Tensor:
    return torch.empty(rows, 3, dtype=torch.int64, device="cpu")


contiguous_layout = define_op(
    "contiguous_layout(SymInt length, int world) -> Tensor", _contiguous, lambda length, world: _fake(world)
)
balanced_layout = define_op(
    f"balanced_layout(SymInt length, int ring, int ulysses, {schema_of(MaskSpec)}) -> Tensor",
    _balanced,
    lambda length, ring, ulysses, *mask: _fake(_most_balanced_runs(ring, ulysses)),
)
concatenated_layout = define_op(
    "concatenated_layout(Tensor[] parts, SymInt[] offsets) -> Tensor",
    _concatenated,
    lambda parts, offsets: _fake(sum(encoded.shape[0] for encoded in parts)),
)
