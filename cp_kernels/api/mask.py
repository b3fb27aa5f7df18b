"""`causal`, `window` and `cu_seqlens`, which build the one mask that goes on to the planner."""

import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cp_kernels.api.validation import describe
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.runtime.options import as_python
from cp_kernels.runtime.spec import MaskSpec

Window = tuple[int | None, int | None]


def read_mask(causal: bool, window: Window | None, cu_seqlens: Sequence[int] | Tensor | None) -> MaskSpec:
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _read_window(window)
    return MaskSpec(left, 0 if causal else right, None if cu_seqlens is None else _read_documents(cu_seqlens))


def _read_window(window: Window) -> tuple[int, int]:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(side is None or (isinstance(side, (int, np.integer)) and side >= -1) for side in window):
        raise ValueError(
            f"window is {window!r}; it must be (left, right), each an int from 0 up, or None or -1 for no bound"
        )
    left, right = (UNBOUNDED if side is None or side == -1 else min(as_python(side), UNBOUNDED) for side in window)
    return left, right


def _read_documents(cu_seqlens: Sequence[int] | Tensor) -> Tensor:
    """The boundaries as a CPU tensor of our own, so that the caller may reuse theirs before backward."""
    needed = "it must be a list or a 1-D tensor of integers"
    if isinstance(cu_seqlens, Tensor):
        if cu_seqlens.ndim != 1 or cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"cu_seqlens is {describe(cu_seqlens)}; {needed}")
        return cu_seqlens.to("cpu", torch.int64, copy=True)
    try:
        return torch.tensor([operator.index(boundary) for boundary in cu_seqlens], dtype=torch.int64, device="cpu")
    except TypeError:
        raise ValueError(f"cu_seqlens is {cu_seqlens!r}; {needed}") from None
