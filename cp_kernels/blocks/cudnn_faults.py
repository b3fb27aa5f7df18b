"""The shapes on which cuDNN's backward is wrong, and the calls that avoid them. Its forward is sound.

- Up to 9.15.0, on any GPU, it reads out of bounds or gives NaN when a length is no multiple of 128. NVIDIA names the
  keys, and torch the queries (cudnn-frontend's issue 160 and notes for 1.16.0; PyTorch's PRs 167101 and 171627).
- Before 9.26, on sm_90, a last tile of exactly 64 keys is filled with zeros that are not masked. exp(0 - lse) then
  overflows for an lse below -88.7, and dQ is NaN (PyTorch's issue 196678, cudnn-frontend's PR 628).
- One query with such an lse gives NaN in dK and dV (cudnn-frontend's issue 1072). `VendorKernel.is_too_thin` keeps
  such a block from every release.
- Under `TORCH_CUDNN_SDPA_AVOID_RECOMPILE=1` torch turns some dense calls into variable-length ones, and finds a batch
  row of lse by its token stride. That is right only for the layout that its own forward then gives (`MHA.cpp`).

Only the device knows lse, so the guards go by shape. They refuse nothing, so ranks need not agree on them.
"""

import os
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.plan.pieces import aligned

TILE = 128
# A bias slows all of a block by about 60%. One more call has a fixed cost, which by counting is less from here on.
_KEYS_WORTH_A_CUT = 2048


class Fault(Enum):
    PARTIAL_TILE = auto()
    HALF_KEY_TILE = auto()


class Part(NamedTuple):
    """One call: all of a block's queries and a range of its keys, and the lengths to pad them to."""

    k_start: int
    k_stop: int
    padded_queries: int
    padded_keys: int


def version() -> int:
    """cuDNN's, as 92600 for 9.26.0; 0 if there is none to use."""
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # the library is older than torch's build expects, which attention itself does not check
        return 0


def reads_lse_by_token(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether a backward with no bias needs lse laid out as (batch, queries, heads)."""
    avoids_recompiling = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"
    return avoids_recompiling and query.is_contiguous() and key.is_contiguous() and value.is_contiguous()


@cache
def fault_on(device: torch.device) -> Fault | None:
    """The first fault's shapes include the second's."""
    # Part of the fix is in the frontend, which is compiled into torch: a newer library alone is not enough.
    if version() <= 91500 or torch.__version__ < "2.10.0.dev0":
        return Fault.PARTIAL_TILE
    if version() < 92600 and torch.cuda.get_device_capability(device) == (9, 0):
        return Fault.HALF_KEY_TILE
    return None


def safe_parts(fault: Fault | None, queries: int, keys: int, causal: bool, biased: bool) -> tuple[Part, ...]:
    """The one or two calls to make in place of a block's own. There are none if its own is safe."""
    if fault is Fault.HALF_KEY_TILE and keys % TILE == TILE // 2:
        if biased:  # which hides padding at no further cost
            padded = aligned(keys, TILE)
            return (Part(0, keys, padded if causal else queries, padded),)
        if not causal:  # the causal flag alone hides the zeros
            half = keys // 2  # an odd multiple of 32. Both halves fill the GPU alike, and share one plan.
            return Part(0, half, queries, half), Part(half, keys, queries, half)
    if fault is Fault.PARTIAL_TILE and (queries % TILE or keys % TILE):
        padded, whole_tiles = aligned(queries, TILE), keys - keys % TILE
        if causal or biased or not _KEYS_WORTH_A_CUT <= whole_tiles < keys:
            return (Part(0, keys, padded, aligned(keys, TILE)),)
        return Part(0, whole_tiles, padded, whole_tiles), Part(whole_tiles, keys, padded, TILE)
    return ()
