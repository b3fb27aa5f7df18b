"""Making sure that each attention of a sharded call gets the sharding, which travels in its mask.

A recomputed layer is not watched, since it repeats a forward that was.
"""

from typing import Any

from torch import nn

from cp_kernels.integrations.transformers.state import current_call, split_batch
from cp_kernels.model.lost_sharding import take_keys, watch_keys
from cp_kernels.patches import Patches


def place(decoder: nn.Module, placed: Patches) -> None:
    for path, module in decoder.named_modules():
        if hasattr(module, "is_causal"):
            placed.add_hooks(*watch_keys(module, path), module.register_forward_hook(_leave, prepend=True))


def attending(module: nn.Module, has_sharding: bool) -> None:
    """Note that the module has called "cp_triton"."""
    take_keys()
    if not has_sharding and (batch := split_batch()) is not None and batch.like is None:
        raise RuntimeError(
            f"{type(module).__name__} would see only this rank's keys: a hook or a patch replaced its "
            "attention_mask, which carries the sharding. accelerate's cp_size does that; leave it at 1. Otherwise "
            "pass the mask on unchanged, or call the model inside cp_kernels.unsharded(model)"
        )


def _leave(module: nn.Module, *_: Any) -> None:
    if (
        take_keys()
        and (call := current_call()) is not None
        and ((call.is_split and not call.tracked) or call.decoding is not None)
    ):
        raise RuntimeError(
            f'{type(module).__name__} saw only this rank\'s keys: it made them, but never called "cp_triton". '
            "Remove the patch on its forward, or call the model inside cp_kernels.unsharded(model)"
        )
