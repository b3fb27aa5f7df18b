"""`generate`: unsharded, or with a sharded prefill and cache."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from cp_kernels.model import weights
from cp_kernels.model.adapter import follow
from cp_kernels.model.parallelize import unsharded_on_this_thread
from cp_kernels.model.state import Parallelism
from cp_kernels.model.streams import first_ranks_random_state
from cp_kernels.patches import Patches
from cp_kernels.peers.state import peers_of


def generate(parallelism: Parallelism, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a model's `generate`. `own` is the one that the instance had, if it was not its class's."""
    model: Any = parallelism.model()
    stock = own or partial(type(model).generate, model)
    if not (parallelism.shard_generation and parallelism.active and parallelism.connect()):
        with unsharded_on_this_thread(parallelism):
            return stock(*args, **kwargs)
    configs = (kwargs.get("generation_config"), model.generation_config, *args[1:2])
    if kwargs.get("max_time") is not None or any(getattr(config, "max_time", None) is not None for config in configs):
        raise NotImplementedError("with max_time the ranks would stop at different tokens; use max_new_tokens")
    with peers_of(parallelism.grid).lock if parallelism.grid.world > 1 else nullcontext(), Patches() as patches:
        follow(parallelism, model)
        weights.synchronize(parallelism)  # generate may run a vision tower before the first forward
        patches.set(parallelism.adapter, "generating", True)
        with first_ranks_random_state(model, model.device), torch.compiler.set_stance("force_eager"):
            return stock(*args, **kwargs)
