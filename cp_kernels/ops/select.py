"""Choosing who runs the fused operations."""

import logging
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module

import torch

from cp_kernels.ops import compat
from cp_kernels.ops.contract import FusedOps, Unavailable
from cp_kernels.ops.native_ops import load_cpp, load_cuda
from cp_kernels.ops.torch_ops import TorchOps

_logger = logging.getLogger("cp_kernels")


def _load_triton(device: torch.device) -> FusedOps:
    try:
        import_module("triton")
        if reason := compat.TRITON.why_not():
            raise Unavailable(reason)
        from cp_kernels.ops import triton_ops
    except ImportError as error:
        raise Unavailable(f"Triton does not import ({error}); run `pip install triton`") from error
    return triton_ops.load(device)


_LOADERS: dict[str, Callable[[torch.device], FusedOps]] = {
    "triton": _load_triton,
    "cuda": load_cuda,
    "cpp": load_cpp,
    "torch": lambda device: TorchOps(),
}
_FASTEST_FIRST = {"cuda": ("triton", "cuda"), "cpu": ("cpp",)}
NAMES = tuple(_LOADERS)


def why_not(name: str, device: torch.device) -> str | None:
    """The reason that these kernels cannot run on the device, with the remedy; None if they can."""
    try:
        _load(name, device)
    except Unavailable as error:
        return str(error)
    return None


@lru_cache(maxsize=64)
def select_ops(name: str, device: torch.device) -> FusedOps:
    """The named kernels, or for "auto" the fastest that run on the device."""
    try:
        return _load(name, device)
    except Unavailable as error:
        raise Unavailable(f"ops={name!r} cannot run on {device}: {error}") from None


def _load(name: str, device: torch.device) -> FusedOps:
    if name in _LOADERS:
        return _LOADERS[name](device)
    if name != "auto":
        raise ValueError(f"ops must be one of {', '.join(map(repr, ('auto', *NAMES)))}, but got {name!r}")
    for candidate in _FASTEST_FIRST.get(device.type, ()):
        try:
            return _LOADERS[candidate](device)
        except Unavailable as error:
            _logger.warning("cp-kernels passes over ops=%r on %s: %s", candidate, device, error)
    return TorchOps()
