"""transformers' mask functions as `Mask`s, so that no (queries x keys) tensor is made."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.api.mask import Mask
from cp_kernels.integrations.transformers import compat

MaskFunction = Callable[..., Any]


class _Row(NamedTuple):
    """A row of the batch. The tensors are (tokens,), on the CPU."""

    number: int
    positions: Tensor  # what a function is told each token's index is
    documents: Tensor  # each token's. Within one, the positions go up by one.


@torch.compiler.disable
def patterns_of(function: MaskFunction, rows: int, length: int) -> tuple[Mask, ...]:
    """One for each row, or one for all. Padding is not part of it."""
    positions = torch.arange(length, device="cpu")
    masks = tuple(_translate(function, _Row(row, positions, torch.zeros_like(positions))) for row in range(rows))
    return masks[:1] if len(set(masks)) == 1 else masks


def _translate(function: MaskFunction, row: _Row) -> Mask:
    match compat.mask_function_parts(function):
        case "and_masks", {"mask_functions": parts}:
            return reduce(operator.and_, [_translate(part, row) for part in parts])
        case "or_masks", {"mask_functions": parts}:
            return reduce(operator.or_, [_translate(part, row) for part in parts])
        case "causal_mask_function", _:
            return Mask.causal()
        case "bidirectional_mask_function", _:
            return Mask.window(None, None)
        case "sliding_window_overlay", {"sliding_window": int(size)}:
            return Mask.window(size - 1, None)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)}:
            return Mask.window(size, size)
        case "chunked_overlay", {"chunk_size": size, "left_padding": padding}:
            chunks = (row.positions - int(padding[row.number])) // size
            return _same_group(chunks - chunks.min(), row)
        case "blockwise_overlay", {"block_sequence_ids": groups}:
            return _same_group(groups[row.number].cpu()[row.positions], row)
        case "packed_sequence_mask_function", {"packed_sequence_mask": groups}:
            return _same_group(groups[row.number].cpu()[row.positions], row)
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": positions}:
            # transformers also keeps these documents apart, so only pairs within one matter.
            own = positions[row.number].cpu()
            return _translate(inner, _Row(row.number, own, (own.diff(prepend=own[:1]) != 1).cumsum(0)))
    raise NotImplementedError(
        f"this model lays {getattr(function, '__qualname__', function)} over its attention mask. That is none of "
        "transformers' shared mask functions, so it cannot be split over ranks; run the model without parallelize"
    )


def _same_group(groups: Tensor, row: _Row) -> Mask:
    """Tokens see those of their own group. A negative number is no group."""
    changes = ((groups.diff() != 0) | (row.documents.diff() != 0)).nonzero().flatten() + 1
    boundaries = [0, *changes.tolist(), len(groups)]
    firsts = boundaries[:-1]
    runs = defaultdict(list)
    for document, group, run in zip(
        row.documents[firsts].tolist(), groups[firsts].tolist(), pairwise(boundaries), strict=True
    ):
        if group >= 0:
            runs[document, group].append(run)
    if len(runs) == len(firsts):
        return Mask.documents(boundaries)
    return Mask.rectangles([(*queries, *keys) for own in runs.values() for queries in own for keys in own])
