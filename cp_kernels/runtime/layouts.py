"""Layouts as CPU int64 tensors, the form in which they reach an op.

The compiler treats a tensor's values as data, so a new length does not recompile. The rows of an encoded layout are
(rank, start, stop); a rank holds its rows in their order, and empty ones mean nothing.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cp_kernels.plan import balance
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.expression import WORD_BITS, Documents
from cp_kernels.plan.runs import Layout, Run, coalesce, shares
from cp_kernels.runtime import compat
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.options import as_python
from cp_kernels.runtime.spec import MaskSpec, decode_mask, schema_of

# A layout that a few numbers fix: for each of its sequences, the kind, the length and a window's two sides.
Parts = tuple[int, ...]
CONTIGUOUS, BALANCED, ZIGZAG = range(3)


def encode(layout: Layout, rows: int = 0) -> Tensor:
    """Return the layout as a tensor, with at least `rows` rows."""
    runs = [(rank, start, stop) for rank, held in enumerate(layout) for start, stop in held]
    return _tensor(np.array(runs + [(0, 0, 0)] * (rows - len(runs)), dtype=np.int64).reshape(-1, 3))


def _tensor(encoded: np.ndarray) -> Tensor:
    with torch.inference_mode(False):  # a sharding made for validation may be used for training later
        return torch.from_numpy(encoded)


def as_data(encoded: np.ndarray) -> Tensor:
    """Return them as a tensor on whose length compiled code is not specialised."""
    tensor = _tensor(encoded)
    compat.mark_length_dynamic(tensor)
    return tensor


def pack_words(matrix: Tensor) -> Tensor:
    """Return a CPU matrix of zeros and ones as the bits of a mask's program."""
    bits = pad(matrix, (0, -matrix.shape[1] % WORD_BITS)).reshape(-1, WORD_BITS).long()
    return (bits << torch.arange(WORD_BITS, device="cpu")).sum(dim=1)


def read_length(name: str, length: int) -> int:
    length = as_python(length)
    if not isinstance(length, (int, torch.SymInt)) or length < 0:
        raise ValueError(f"{name} is {length!r}; it must be the whole sequence's number of tokens, an int")
    if length >= 2**31:
        raise ValueError(f"{name} is {length}; a sequence must have fewer than 2^31 tokens")
    return length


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


@lru_cache(maxsize=64)
def from_parts(parts: Parts, ring: int, ulysses: int) -> Tensor:
    """Return the encoded layout that `parts` describes."""
    encoded, offsets, world = [], [0], ring * ulysses
    for kind, length, left, right in zip(*[iter(parts)] * 4, strict=True):
        if kind == BALANCED:
            encoded.append(_balanced(length, ring, ulysses, left, right))
        else:
            encoded.append(_zigzag(length, world, None) if kind == ZIGZAG else _contiguous(length, world))
        offsets.append(offsets[-1] + length)
    return _concatenated(encoded, offsets[:-1])


def _contiguous(length: int, world: int) -> Tensor:
    return encode(balance.in_rank_order(shares(length, world)), rows=world)


def _balanced(length: int, ring: int, ulysses: int, *mask: Any) -> Tensor:
    layout = balance.balanced(length, ring, ulysses, decode_mask(*MaskSpec(*mask).key()))
    return encode(layout, balance.most_balanced_runs(ring, ulysses))  # the compiler needs the shape beforehand


def _zigzag(length: int, world: int, documents: Tensor | None) -> Tensor:
    boundaries = (0, length) if documents is None else tuple(documents.tolist())
    Documents(boundaries).check_fit(length, length)
    encoded = encode(balance.zigzag(boundaries, world), _zigzag_runs(world, documents))
    return encoded if documents is None else as_data(encoded.numpy())


def _zigzag_runs(world: int, documents: Tensor | None) -> int:
    return 2 * world * (1 if documents is None else documents.shape[0] - 1)


def _from_positions(parts: list[Tensor], compact: bool) -> Tensor:
    """Return the encoded layout. Unless `compact` it has a row for each token, a shape that the compiler knows."""
    positions = torch.cat(parts).numpy()
    _require_each_once(positions)
    ranks = np.repeat(np.arange(len(parts)), [part.shape[0] for part in parts])
    is_first = (np.diff(positions, prepend=-2) != 1) | (np.diff(ranks, prepend=-1) != 0) | (not compact)
    firsts = np.flatnonzero(is_first)
    runs = np.stack([ranks[firsts], positions[firsts], positions[firsts] + np.diff(firsts, append=len(ranks))], axis=1)
    return as_data(runs) if compact else _tensor(runs)


def _require_each_once(positions: np.ndarray) -> None:
    length = len(positions)
    is_inside = (positions >= 0) & (positions < length)
    times = np.bincount(positions[is_inside], minlength=length)
    if times.all():
        return
    fault = f"{positions[~is_inside][0]} is out of range" if times.max() < 2 else f"{times.argmax()} is repeated"
    raise ValueError(
        f"the ranks' positions must hold each of 0 to {length - 1} once, but {fault} and {times.argmin()} is missing. "
        "Give each token's index in the whole sequence, padding included, not its position in its document"
    )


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
    lambda length, ring, ulysses, *mask: _fake(balance.most_balanced_runs(ring, ulysses)),
)
zigzag_layout = define_op(
    "zigzag_layout(SymInt length, int world, Tensor? documents) -> Tensor",
    _zigzag,
    lambda length, world, documents: _fake(_zigzag_runs(world, documents)),
)
layout_from_positions = define_op(
    "layout_from_positions(Tensor[] parts, bool compact) -> Tensor",
    _from_positions,
    lambda parts, compact: _fake(sum(part.shape[0] for part in parts)),
)
concatenated_layout = define_op(
    "concatenated_layout(Tensor[] parts, SymInt[] offsets) -> Tensor",
    _concatenated,
    lambda parts, offsets: _fake(sum(encoded.shape[0] for encoded in parts)),
)
