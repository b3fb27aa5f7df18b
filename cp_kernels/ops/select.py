"""Choosing who runs the fused operations."""

from functools import lru_cache

import torch

from cp_kernels.ops.contract import FusedOps
from cp_kernels.ops.torch_ops import TorchOps

NAMES = ("triton", "cuda", "cpp", "torch")


def why_not(name: str, device: torch.device) -> str | None:
    """The reason that these kernels cannot run on the device, with the remedy; None if they can."""
    return None if name == "torch" else 'they are not built; use ops="torch"'


@lru_cache(maxsize=64)
def select_ops(name: str, device: torch.device) -> FusedOps:
    """The named kernels, or for "auto" the fastest that run on the device."""
    if name not in ("auto", *NAMES):
        raise ValueError(f"ops must be one of {', '.join(map(repr, ('auto', *NAMES)))}, but got {name!r}")
    if name != "auto" and (reason := why_not(name, device)):
        raise RuntimeError(f"ops={name!r} cannot run on {device}: {reason}")
    return TorchOps()
