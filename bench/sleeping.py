"""A block kernel that sleeps for its visible pairs, so that ranks on few cores wait for each other as devices do."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from bench.problem import BACKWARD, FORWARD, PRODUCTS
from cp_kernels.blocks import registry
from cp_kernels.blocks.contract import KernelRequest, Keys, Merged, Scoring
from cp_kernels.ops import FusedOps
from cp_kernels.plan.cut import cut
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.plan.schedule import Schedule
from cp_kernels.runtime import programs


class SleepingKernel:
    """Its results are zeros. The first element of each key must be the key's position, which it can check."""

    name = "sleeping"

    def __init__(self, seconds_a_pair: float) -> None:
        """For a forward pass. Backward sleeps longer, by its number of products."""
        self.seconds_a_pair = seconds_a_pair
        self.checks_keys = False
        self.pairs = 0  # of the forward passes so far
        self.partial_outputs = 0  # their rows, as a vendor's kernel would write them

    @contextmanager
    def as_native(self) -> Iterator[None]:
        with patch.dict(registry.FAMILIES, native=(self,)):
            programs.forget()
            try:
                yield
            finally:
                programs.forget()

    def why_not(self, request: KernelRequest) -> str | None:
        return None

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> "_Forward":
        return _Forward(self, schedule, query)

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> "_Backward":
        return _Backward(self, schedule, query)


class _Pass:
    def __init__(self, kernel: SleepingKernel, schedule: Schedule, query: Tensor) -> None:
        self.kernel, self.steps, self.query = kernel, schedule.steps, query

    def _sleep(self, index: int, keys: Keys, direction: str) -> int:
        """Returns the pairs, over all heads."""
        step = self.steps[index]
        if self.kernel.checks_keys:
            positions = torch.cat([torch.arange(*run) for run in step.positions])
            if not torch.equal(keys.key[0, :, 0, 0].long(), positions):
                raise AssertionError(f"step {index} got other keys than its plan calls for")
        pairs = sum(block.pairs for block in step.blocks) * self.query.shape[2]
        time.sleep(pairs * self.kernel.seconds_a_pair * PRODUCTS[direction] / PRODUCTS[FORWARD])
        return pairs


class _Forward(_Pass):
    def step(self, index: int, keys: Keys) -> None:
        self.kernel.pairs += self._sleep(index, keys, FORWARD)
        queries = sum(part.queries for block in self.steps[index].blocks for part in cut(block, UNBOUNDED))
        self.kernel.partial_outputs += queries * self.query.shape[2]

    def finish(self) -> tuple[Tensor, Tensor]:
        batch, queries, heads, _ = self.query.shape
        return torch.zeros_like(self.query), self.query.new_zeros((batch, heads, queries))


class _Backward(_Pass):
    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        self._sleep(index, keys, BACKWARD)
        return keys.key.new_zeros(keys.key.shape), keys.value.new_zeros(keys.value.shape)

    def finish(self) -> Tensor:
        return torch.zeros_like(self.query)
