"""Attending with a rank's tokens sorted by position.

Under a causal mask, tokens whose positions fall back n times make n x n blocks, and sorted ones a single staircase.
That is the case after Ulysses has gathered a zigzag or a stripe, where one copy costs less than the blocks' merges.

Randomly scattered tokens still make many small blocks. The Triton kernel computes those in one launch, the flash and
memory-efficient kernels in a few, and cuDNN one at a time.
"""

from typing import NamedTuple

from torch import Tensor

from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.ops.indices import indices
from cp_kernels.parallel.runner import Gradients, InnerRunner, Inputs, Results
from cp_kernels.plan.runs import Runs, ascending_order


class Order(NamedTuple):
    sorting: DeviceConstant  # the row that comes i-th
    restoring: DeviceConstant  # and the inverse

    @staticmethod
    def of(positions: Runs) -> "Order":
        rows = ascending_order(positions)
        return Order(indices(rows), indices(ascending_order(rows)))

    def sort(self, x: Tensor, dim: int = 1) -> Tensor:
        return x.index_select(dim, self.sorting.on(x.device)).contiguous()

    def restore(self, x: Tensor, dim: int = 1) -> Tensor:
        return x.index_select(dim, self.restoring.on(x.device)).contiguous()


class Ascending(NamedTuple):
    inner: InnerRunner  # planned for the sorted layouts
    queries: Order
    keys: Order

    def forward(self, inputs: Inputs) -> Results:
        results = self.inner.forward(self._sorted(inputs))
        out, lse = self.queries.restore(results.unrounded), self.queries.restore(results.lse, dim=2)
        return Results.rounded(out, lse, inputs.query.dtype)

    def backward(self, inputs: Inputs, results: Results, dout: Tensor) -> Gradients:
        results = Results(self.queries.sort(results.unrounded), self.queries.sort(results.lse, dim=2), [])
        dq, dk, dv, dsinks = self.inner.backward(self._sorted(inputs), results, self.queries.sort(dout))
        return Gradients(self.queries.restore(dq), self.keys.restore(dk), self.keys.restore(dv), dsinks)

    def from_head(self, head: int) -> "Ascending":
        return self._replace(inner=self.inner.from_head(head))

    def describe(self, inputs: Inputs) -> str:
        return f"{self.inner.describe(inputs)}, on sorted tokens"

    def _sorted(self, inputs: Inputs) -> Inputs:
        query, key, value, sinks, key_mask, bias = inputs
        return Inputs(
            query=self.queries.sort(query),
            key=self.keys.sort(key),
            value=self.keys.sort(value),
            sinks=sinks,
            key_mask=None if key_mask is None else self.keys.sort(key_mask, dim=2),
            bias=bias if bias is None or not bias.stride(2) else self.queries.sort(bias, dim=2),
        )
