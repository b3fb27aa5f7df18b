"""Reading a FlexAttention `BlockMask`: which blocks are empty, full or partial, and the pairs of the partial ones.

Only partial blocks evaluate `mask_mod`, a few at a time, and those that hide the same pairs share one pattern of bits.
So a causal mask of any length keeps a single pattern.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from cp_kernels.blocks.contract import EMPTY, FULL, PATTERN_BITS
from cp_kernels.compat import tree_leaves, uncompiled, version
from cp_kernels.ops.graphs import WARM_UP, refuse_capture
from cp_kernels.plan.expression import UNKNOWN
from cp_kernels.runtime.layouts import pack_words

_PAIRS_AT_A_TIME = 1 << 21


class Blocks(NamedTuple):
    """`states` and `patterns` are as in `blocks.contract.Sparsity`."""

    states: Tensor
    patterns: Tensor | None = None
    needed: Tensor | None = None  # if the host has read them: the blocks that any row or head sees, as bits
    checksum: int = UNKNOWN  # for the ranks to compare


class _Reading(NamedTuple):
    fingerprint: list[object]
    tensors: list[Tensor]  # kept alive, since the fingerprint has their ids
    blocks: Blocks


_READINGS: WeakKeyDictionary[BlockMask, _Reading] = WeakKeyDictionary()


def block_sizes(mask: BlockMask) -> tuple[int, int]:
    """The tokens of a block of queries, and of keys."""
    (q_size, k_size), (queries, keys) = mask.BLOCK_SIZE, mask.seq_lengths
    return min(q_size, max(queries, 1)), min(k_size, max(keys, 1))


def read_blocks(mask: BlockMask, batch: int, heads: int, on_host: bool) -> Blocks:
    """Return the blocks for a call with this batch and these heads.

    The host reads a mask once, if it has a `mask_mod` or if `on_host`. Otherwise nothing waits for the device.
    """
    if mask.mask_mod is noop_mask and not on_host:
        partial, full = _partial_and_full(mask)
        return Blocks((partial | full).to(torch.uint8))
    return uncompiled(_cached)(mask, batch, heads)


def _cached(mask: BlockMask, batch: int, heads: int) -> Blocks:
    """FlexAttention calls `mask_mod` anew each time, so a reading holds only while that would do the same."""
    trace = _Trace()
    # vmap expands a result along the dims that it does not depend on.
    probe = create_mask(
        lambda b, h, q, k: trace.run(mask.mask_mod, b, h, q, k), batch, heads, 1, 1, mask.kv_indices.device
    )
    varying = [size if stride else 1 for size, stride in zip(probe.shape[:2], probe.stride()[:2], strict=True)]
    trace.note(mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    trace.note(mask.BLOCK_SIZE, mask.seq_lengths, varying)
    if (known := _READINGS.get(mask)) is None or known.fingerprint != trace.fingerprint:
        with torch.inference_mode(False), torch.no_grad():  # a mask read in validation may be used for training later
            known = _READINGS[mask] = _Reading(trace.fingerprint, trace.captured, _read(mask, *varying))
    return known.blocks


class _Trace(TorchFunctionMode):
    """Lists the ops that a `mask_mod` runs, with their constants and the versions of the tensors that it captured."""

    def __init__(self) -> None:
        super().__init__()
        self.fingerprint: list[object] = []
        self.captured: list[Tensor] = []
        self._results: list[Any] = []

    def run(self, mask_mod: Callable[..., Tensor], *indices: Tensor) -> Tensor:
        self._results += indices
        with self:
            result = mask_mod(*indices)
        self.note(result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.note(func, args, kwargs)
        result = func(*args, **(kwargs or {}))
        self._results += tree_leaves(result)
        return result

    def note(self, *values: Any) -> None:
        self.fingerprint += map(self._name_of, tree_leaves(values))

    def _name_of(self, value: Any) -> object:
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if not isinstance(value, Tensor):
            return value
        if places := [place for place, result in enumerate(self._results) if result is value]:
            return "result", places[0]
        self.captured.append(value)
        # An inference tensor counts no writes, so it never compares equal.
        return object() if value.is_inference() else (id(value), version(value))


def _read(mask: BlockMask, batch: int, heads: int) -> Blocks:
    """`batch` and `heads` are 1 where `mask_mod` does not depend on them."""
    refuse_capture("the first reading of a BlockMask", WARM_UP)
    partial, full = _partial_and_full(mask)
    shape = torch.broadcast_shapes(partial.shape, (batch, heads, 1, 1))
    states, places = full.expand(shape).int().contiguous(), partial.expand(shape).nonzero()
    q_size, k_size = block_sizes(mask)
    everything = _packed(torch.ones(1, q_size, k_size, dtype=torch.bool, device="cpu"))[0].tobytes()
    numbers = {everything: EMPTY, bytes(len(everything)): FULL}  # each pattern's state
    found = [
        numbers.setdefault(pattern.tobytes(), len(numbers))
        for some in (places.split(max(_PAIRS_AT_A_TIME // (q_size * k_size), 1)) if len(places) else ())
        for pattern in _packed(~_evaluate(mask, some))
    ]
    states[places.unbind(1)] = torch.tensor(found, dtype=torch.int32, device=states.device)
    on_host, bits = states.cpu(), bytearray(b"".join(numbers))
    patterns = torch.frombuffer(bits, dtype=torch.int32).view(len(numbers), q_size, -1).to(states.device)
    checksum = zlib.crc32(bits, zlib.crc32(on_host.numpy().tobytes()))
    needed = pack_words((on_host != EMPTY).flatten(0, 1).any(0))
    if len(numbers) == 2:
        return Blocks(states.byte(), None, needed, checksum)
    return Blocks(states, patterns, needed, checksum)


def _partial_and_full(mask: BlockMask) -> tuple[Tensor, Tensor]:
    """Each as bool (1 or batch, 1 or heads, query blocks, key blocks)."""
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        matrix = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
        matrix.scatter_(-1, indices.where(is_listed, columns).clamp(max=columns).long(), True)
        return matrix[(None,) * (4 - matrix.ndim)][..., :columns]

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return partial, torch.zeros_like(partial)
    return partial, listed(mask.full_kv_num_blocks, mask.full_kv_indices)


def _evaluate(mask: BlockMask, places: Tensor) -> Tensor:
    """Return bool (blocks, q_size, k_size), for (blocks, 4) indices. A ragged block repeats its last token."""
    (q_size, k_size), (queries, keys) = block_sizes(mask), mask.seq_lengths
    batches, heads, rows, columns = places.unbind(1)

    def in_block(block: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Tensor:
        query, key = rows[block] * q_size + row, columns[block] * k_size + column
        return mask.mask_mod(batches[block], heads[block], query.clamp(max=queries - 1), key.clamp(max=keys - 1))

    return create_mask(in_block, len(places), 1, q_size, k_size, places.device)[:, 0].bool()


def _packed(bits: Tensor) -> np.ndarray:
    """Pack the last dim into whole words, lowest bit first, and bring the bytes to the host."""
    octets = pad(bits, (0, -bits.shape[-1] % PATTERN_BITS)).unflatten(-1, (-1, 8)).to(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (octets << shifts).sum(-1, dtype=torch.uint8).cpu().numpy()
