"""Reducing parameters' `.grad`, which may be missing or sparse on some ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from cp_kernels.model.buckets import Buckets, sum_sparse
from cp_kernels.model.inputs import ALONE, digest, local
from cp_kernels.model.state import Parallelism
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of

DENSE, SPARSE = 1, 2  # the kinds of gradient
IN_STEP = f"Every rank must run the backward of the same calls, in the same order. {ALONE}"


def reduction_factor(parallelism: Parallelism) -> float:
    """What the sum of the ranks' gradients must be multiplied by."""
    return 1 / parallelism.grid.world if parallelism.grad_reduction == "mean" else 1.0


class Reduction:
    """Reducing the `.grad` of parameters, which are named by their index."""

    def __init__(self, parallelism: Parallelism, parameters: Sequence[Tensor], widens: bool = False) -> None:
        self._grid, self._factor, self._parameters = parallelism.grid, reduction_factor(parallelism), parameters
        self.foreign: list[tuple[int, ...]] = []  # the shapes of those that are not the model's
        self.buckets = Buckets(self._grid, self._factor, widens)

    def exchange(self, indices: Iterable[int], call: str) -> list[dict[int, int]]:
        """Return, for each rank, the kind of gradient that it has for each of its `indices`."""
        own = bytearray(len(self._parameters))
        for index in indices:
            if (gradient := self._parameters[index].grad) is not None:
                own[index] = SPARSE if gradient.is_sparse else DENSE
        facts = {
            CALL: call,
            "the number of trainable parameters": len(own),
            "the shapes of those from outside": self.foreign,
        }
        digests = require_agreement(self._grid, facts, IN_STEP, (digest(bytes(own)), 0))
        by_rank: Sequence[bytes | bytearray] = [own]
        if any(each != digests[0] for each in digests):
            by_rank = peers_of(self._grid).all_gather(bytes(own), "say which gradients they have")
        return [{index: kind for index, kind in enumerate(each) if kind} for each in by_rank]

    def send_rest(self, indices: Iterable[int], in_flight: Iterable[int] = ()) -> None:
        """Send those that any rank has. An expert that only some ranks' tokens reached gets zeros on the others."""
        kinds: dict[int, int] = {}
        for each in self.exchange(indices, "the end of a model's backward"):
            kinds |= {index: min(kind, kinds.get(index, kind)) for index, kind in each.items()}
        if not kinds.keys().isdisjoint(in_flight):
            self.buckets.wait()
        self.send(kinds)

    def send(self, kinds: dict[int, int]) -> None:
        dense = []
        for index, kind in sorted(kinds.items(), reverse=True):
            parameter = self._parameters[index]
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if kind == SPARSE:
                parameter.grad = sum_sparse(
                    gradient if gradient.is_sparse else gradient.to_sparse(1), self._grid, self._factor
                )
            else:
                parameter.grad = gradient.to_dense() if gradient.is_sparse else gradient
                dense.append(local(parameter.grad.detach()))
        self.buckets.send(dense)
