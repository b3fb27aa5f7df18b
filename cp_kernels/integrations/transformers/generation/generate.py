"""`generate`: unsharded, or with a sharded prefill and cache."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cp_kernels.integrations.transformers import compat
from cp_kernels.model import weights
from cp_kernels.model.adapter import follow
from cp_kernels.model.parallelize import unsharded_on_this_thread
from cp_kernels.model.state import Parallelism
from cp_kernels.model.streams import first_ranks_random_state
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches
from cp_kernels.peers import agreement
from cp_kernels.peers.state import peers_of


def generate(parallelism: Parallelism, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a model's `generate`. `own` is the one that the instance had, if it was not its class's."""
    model: Any = parallelism.model()
    stock = own or partial(type(model).generate, model)
    if not (parallelism.shard_generation and parallelism.active and parallelism.connect()):
        with unsharded_on_this_thread(parallelism):
            return stock(*args, **kwargs)
    with peers_of(parallelism.grid).lock if parallelism.grid.world > 1 else nullcontext(), Patches() as patches:
        follow(parallelism, model)
        weights.synchronize(parallelism)  # generate may run a vision tower before the first forward
        patches.set(parallelism.adapter, "generating", True)
        compat.after_stopping_criteria(model, patches, partial(_on_any_rank, parallelism.layer_grid))
        with first_ranks_random_state(model, model.device), torch.compiler.set_stance("force_eager"):
            return stock(*args, **kwargs)


def _on_any_rank(grid: Grid, is_done: Tensor) -> Tensor:
    """Return, for each sequence, whether some rank's criteria stop it. One may read a clock, or a user's request."""
    votes = is_done.to(torch.uint8)
    with agreement.collective(grid, "generate's stopping criteria", {"the sequences": tuple(votes.shape)}):
        transport.all_reduce(votes, grid, dist.ReduceOp.MAX)
    return votes.bool()
