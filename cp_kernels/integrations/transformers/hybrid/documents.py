"""Running a convolution or a recurrence on packed documents, so that no state passes from one to the next.

The fused kernels of causal-conv1d, mamba-ssm and flash-linear-attention take all documents in one call. transformers'
plain-torch versions cannot keep them apart, and get one at a time.
"""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.ops.constants import DeviceConstant


class _Markers(NamedTuple):
    cu_seqlens: DeviceConstant  # int64 (documents + 1,)
    seq_idx: DeviceConstant  # int32 (1, tokens): each token's document


def run_on_documents(
    run: Callable[..., Tensor], tensors: Sequence[Tensor], documents: Tensor, parameters: Collection[str]
) -> Tensor:
    """`run(*tensors)`, as if on each document alone. Tensors and the result are (rows, length, ...).

    `documents` are the boundaries of one row for all, or of the rows end to end. `parameters` are those of the fused
    kernel that `run` hands its keywords to, if there is one.
    """
    (rows, length), sizes = tensors[0].shape[:2], [size for size in documents.diff().tolist() if size]
    is_fused = "cu_seqlens" in parameters or "seq_idx" in parameters
    if is_fused or sum(sizes) != length:
        sizes *= rows * length // sum(sizes)
        tensors = [x.flatten(0, 1).unsqueeze(0) for x in tensors]
    if is_fused:
        out = run(*tensors, **_keywords(tuple(sizes), tensors[0].device, parameters))
    else:
        out = torch.cat([run(*each) for each in zip(*(x.split(sizes, dim=1) for x in tensors), strict=True)], dim=1)
    return out.reshape(rows, length, *out.shape[2:])


def _keywords(sizes: tuple[int, ...], device: torch.device, parameters: Collection[str]) -> dict[str, Tensor]:
    """Every layer gets the same tensors, by which flash-linear-attention finds the tables that it made of them."""
    with torch.inference_mode(False):  # a later call may save them for its backward
        cu_seqlens, seq_idx = _markers(sizes)
        if "seq_idx" in parameters:  # Mamba's scan also has a `cu_seqlens`, which only selects the states to return
            return {"seq_idx": seq_idx.on(device)}
        on_host = {"cu_seqlens_cpu": cu_seqlens.host} if "cu_seqlens_cpu" in parameters else {}  # which saves a sync
        return {"cu_seqlens": cu_seqlens.on(device), **on_host}


@lru_cache(maxsize=4)
def _markers(sizes: tuple[int, ...]) -> _Markers:
    lengths = torch.tensor((0, *sizes), device="cpu")
    seq_idx = torch.repeat_interleave(lengths[1:]).to(torch.int32)
    return _Markers(DeviceConstant(lengths.cumsum(0)), DeviceConstant(seq_idx[None]))
