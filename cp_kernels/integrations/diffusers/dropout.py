"""Dropout on a tensor that every rank holds whole, such as a timestep's embedding or Wan's text.

With each rank's own mask it would stop being whole. Compiled code cannot change streams in mid-graph, so there it does.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import nn

from cp_kernels.integrations.diffusers.call import Context
from cp_kernels.integrations.diffusers.tokens import rows_held
from cp_kernels.integrations.generators import shared_stream


@dataclass(eq=False)
class WholeDropout:
    context: Context
    name: str
    stream: ExitStack = field(default_factory=ExitStack)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not (module.training and args):
            return
        call, x = self.context.call, args[0]
        if call is None or call.seed is None:
            return
        most_joined = max(len(route.keys) for route in self.context.plan.known.routes.values())
        shares = _shares(call.split_lengths, most_joined, self.context.parallelism.grid.world)
        if shares.isdisjoint(x.shape[1:-1] or x.shape[:-1]):  # any rank's share counts, so all ranks decide alike
            visit = call.visits[self.name] = call.visits.get(self.name, 0) + 1
            self.stream.enter_context(shared_stream((call.seed, self.name, visit), x.device))

    def leave(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.stream.close()


@lru_cache(maxsize=64)
def _shares(lengths: frozenset[int], most_joined: int, world: int) -> frozenset[int]:
    """How many tokens a shard may have."""
    joins = (join for count in range(most_joined) for join in combinations_with_replacement(lengths, count + 1))
    return frozenset(sum(rows_held(length, world, rank) for length in join) for join in joins for rank in range(world))
