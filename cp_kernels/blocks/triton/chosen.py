"""The arguments with which the Triton kernels walk chosen blocks, as `triton_kernels/attention/chosen.py` says.

Tiles are cut at the blocks' edges, so with blocks of 64 or 128 the products are exactly the chosen share of the dense
ones. A tile is partly idle where a rank holds fewer than 64 tokens of a block, as in a stripe.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_kernels.blocks.triton.configs import MAX_BLOCK_MN
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.ops.indices import indices
from cp_kernels.plan.runs import Runs
from cp_kernels.plan.tiles import tile_edges
from cp_kernels.triton_kernels.attention import chosen
from cp_kernels.triton_kernels.opaque import opaque
from cp_kernels.triton_kernels.runtime import launching_on

_CHUNK = 256  # segments that `list_chosen` takes at a time


class Segments(NamedTuple):
    """A step's keys or a rank's queries, cut so that no tile crosses a block."""

    places: DeviceConstant
    size: int  # their number
    tile: int

    @staticmethod
    def of(positions: Runs, tile: int, block_size: int) -> "Segments":
        edges, tokens = np.array(tile_edges(positions, tile, block_size)), indices(positions).host.numpy()
        segment = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        places = np.zeros((chosen.PLACE.value, len(tokens) + MAX_BLOCK_MN), dtype=np.int32)  # a tile may read past them
        places[: chosen.START.value, : len(tokens)] = segment, edges[segment + 1], *np.divmod(tokens, block_size)
        places[chosen.START.value, : len(edges)] = edges
        with torch.inference_mode(False):
            return Segments(DeviceConstant(torch.from_numpy(places.T.copy())), len(edges) - 1, tile)


def list_chosen(
    states: Tensor, patterns: Tensor | None, rows: Segments, columns: Segments, q_size: int
) -> tuple[object, ...]:
    """Launch the kernel that lists what each tile sees, and return the attention kernels' `choice`.

    `states` is (1 or batch, 1 or heads, blocks of rows, blocks of columns).
    """
    (batch, heads, _, _), device, length = states.shape, states.device, columns.size + 1
    lists = states.new_empty(batch * heads * rows.size * 2 * length, dtype=torch.int32)
    list_strides = (batch > 1) * heads * rows.size, (heads > 1) * rows.size
    state_strides = [stride * (size > 1) for size, stride in zip(states.shape, states.stride(), strict=True)]
    layout = opaque((*list_strides, length, *state_strides, q_size))
    places = rows.places.on(device), columns.places.on(device)
    with launching_on(device):
        chosen.list_chosen[(batch * heads * rows.size,)](
            (lists, states, lists, *places, layout), rows.size, heads, columns.tile, CHUNK=_CHUNK
        )
    # Without patterns the states are not read again, and a placeholder spares a compilation for their alignment.
    return lists, *((lists, lists) if patterns is None else (states, patterns)), *places, layout
