"""`generate`: unsharded, or with a sharded prefill and cache."""

from collections.abc import Callable
from typing import Any

import torch

from cp_kernels.integrations.first_rank import first_ranks_random_state
from cp_kernels.integrations.parallelize import unsharded
from cp_kernels.integrations.transformers.model_hooks import ModelHooks


def generate(hooks: ModelHooks, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (hooks.inner.parallelism.shard_generation and hooks.inner.parallelism.active):
        with unsharded(model):
            return stock(*args, **kwargs)
    configs = (kwargs.get("generation_config"), model.generation_config, *args[1:2])
    if kwargs.get("max_time") is not None or any(getattr(config, "max_time", None) is not None for config in configs):
        raise NotImplementedError("with max_time the ranks would stop at different tokens; use max_new_tokens")
    hooks.inner.prepare()  # generate may run a vision tower before the first forward
    was_generating, hooks.generating = hooks.generating, True
    try:
        with first_ranks_random_state(model, model.device), torch.compiler.set_stance("force_eager"):
            return stock(*args, **kwargs)
    finally:
        hooks.generating = was_generating
