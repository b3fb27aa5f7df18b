"""The trainable tensors that a call has used, which need not be the model's parameters."""

from typing import Any

from torch import Tensor

from cp_kernels.model import compat
from cp_kernels.model.state import Parallelism
from cp_kernels.runtime.adjoints import ends_shares
from cp_kernels.sharded_tensor.tensor import ACTIVATION


class UsedTensors:
    """`functional_call` lends a model other tensors, and a hook or a patched forward may bring a side network's."""

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism = parallelism  # which so lives until the backward
        self._tensors = [x for x in compat.all_tensors(parallelism.modules()) if x.requires_grad]
        self._seen: set[int] = set()  # the nodes' sequence numbers; holding the nodes would make a cycle

    def find(self, output: Tensor) -> None:
        """Add the leaves between the model's inputs and `output`. Only unknown code has any of its own."""
        nodes: list[Any] = [] if self._parallelism.transient.is_stock else [output.grad_fn]
        while nodes:
            node = nodes.pop()
            if hasattr(node, "variable"):
                self._tensors += [node.variable] * (ACTIVATION not in vars(node.variable))
            elif node is not None and not ends_shares(node) and (number := compat.number_of(node)) not in self._seen:
                self._seen.add(number)
                nodes += [following for following, _ in node.next_functions]

    def adopt(self) -> None:
        """Have the backward in progress make their gradients whole."""
        if (backward := self._parallelism.transient.backward) is not None:
            backward.adopt(self._tensors)
