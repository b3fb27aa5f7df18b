"""One forward's notes."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES, CacheOwnership, cache_in
from cp_kernels.integrations.transformers.head.fused_heads import FusedHead

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Caching(Enum):
    NONE = 0
    KEPT = 1
    WITHHELD = 2  # asked for, but it cannot be kept


class ModelCall:
    """It is the model's keyword `cp_call`, which the model hands to its decoder and its loss.

    Not a dataclass, since FSDP copies those.
    """

    def __init__(self, module: Any, inputs: dict[str, Any], labels: Tensor | None, is_root: bool) -> None:
        self.labels = labels
        self.as_tuple = not (module.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"])
        self.caching = _caching(module, inputs, is_root)
        self.local_head = False  # the head gets only this rank's tokens
        self.wants_log_probs = False
        self.fused: FusedHead | None = None
        self.kept: int | Tensor | None = None  # the caller's logits_to_keep, if it drops tokens
        self.checked: tuple[Tensor, Tensor] | None = None  # `check_forward`'s result, if the root has called it
        self.batch: Batch | None = None
        self.ownership: CacheOwnership | None = None
        self.pooled = False  # the pooler got the whole sequence
        self.reached_decoder = False
        self.reached_loss = False
        self.forked = False  # the generators are on this rank's stream


def _caching(module: Any, inputs: dict[str, Any], is_root: bool) -> Caching:
    """The config's default alone asks for no cache: scoring would hold one for nothing."""
    if cache_in(inputs) is not None:
        return Caching.KEPT
    use_cache = inputs.get("use_cache")
    # A decoding loop may start with None for its cache. Inner modules are always handed that keyword.
    starts_loop = is_root and use_cache is None and any(name in inputs for name in CACHE_NAMES)
    if not use_cache and not (starts_loop and getattr(module.config.get_text_config(), "use_cache", True)):
        return Caching.NONE
    if torch.compiler.is_compiling() or (module.training and torch.is_grad_enabled()):
        return Caching.WITHHELD if use_cache else Caching.NONE
    return Caching.KEPT
