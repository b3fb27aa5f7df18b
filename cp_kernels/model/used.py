"""The trainable tensors that a call has used, which need not be the model's parameters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from cp_kernels.compat import tree_leaves
from cp_kernels.model import compat
from cp_kernels.model.autograd import compat as autograd_compat
from cp_kernels.model.state import Parallelism, all_parallelisms
from cp_kernels.patches import Ref
from cp_kernels.runtime.adjoints import ends_shares
from cp_kernels.sharded_tensor.tensor import ACTIVATION

# With a ticket and an index, in a node's metadata: that model's backward makes the gradient of that output whole.
_WHOLE = "cp_whole"


class UsedTensors:
    """`functional_call` lends a model other tensors, and a hook or a patched forward may bring a side network's."""

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism = parallelism  # which so lives until the backward
        self._tensors = [x for x in compat.all_tensors(parallelism.modules()) if x.requires_grad]
        self._seen: set[int] = set()  # the nodes' sequence numbers; holding the nodes would make a cycle

    def find(self, output: Tensor) -> None:
        """Add the leaves between the model's inputs and `output`. Only unknown code has any of its own."""
        if not self._parallelism.transient.is_stock:
            self._tensors += _leaves(self._parallelism, [output.grad_fn], self._seen)

    def adopt(self) -> None:
        """Have the backward in progress make their gradients whole."""
        if (backward := self._parallelism.transient.backward) is not None:
            backward.adopt(self._tensors)


def adopt_recomputed(parallelism: Parallelism, inputs: Any, outputs: Any) -> None:
    """Make the gradients whole of the leaves in a reentrant checkpoint, whose graph exists only in its second run."""
    if not parallelism.transient.is_stock and (backward := parallelism.transient.backward) is not None:
        for x in _with_gradients(inputs):  # which the checkpoint has detached
            if x.is_leaf:
                vars(x)[ACTIVATION] = True
        backward.adopt(_leaves(parallelism, [x.grad_fn for x in _with_gradients(outputs)], set()))


def end_shares_at(inputs: Sequence[Any]) -> None:
    """Make the gradients whole of a compiled graph's computed `inputs`, for each model whose call begins in it.

    Autograd sees the graph as one node, which hides the model's own inputs. `adopt_compiled` stops at these instead.
    """
    computed = [x for x in inputs if isinstance(x, Tensor) and x.grad_fn is not None]
    for parallelism in all_parallelisms() if computed else ():
        if parallelism.grid.world > 1 and any(x is parallelism.transient.ticket for x in inputs):
            for x in computed:
                ends: Any = x.grad_fn.metadata  # type: ignore[union-attr]
                if (key := (_WHOLE, int(parallelism.transient.ticket), x.output_nr)) not in ends:
                    ends[key] = True
                    x.register_hook(partial(_whole, Ref(parallelism)))


def adopt_compiled(parallelism: Parallelism) -> None:
    """Make the gradients whole of the leaves behind the compiled graph whose backward is running."""
    others = [each.modules() for each in all_parallelisms() if each is not parallelism]
    theirs = {id(x) for modules in others for x in compat.all_tensors(modules)}  # whose own backward reduces them
    leaves = _leaves(parallelism, [autograd_compat.running_node()], set())
    parallelism.transient.backward.adopt([x for x in leaves if id(x) not in theirs])


def _leaves(parallelism: Parallelism, nodes: list[Any], seen: set[int]) -> list[Tensor]:
    """Return the leaves whose gradients come from `nodes` as shares. `seen` gains the sequence numbers on the way."""
    leaves, ticket = [], int(parallelism.transient.ticket)
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            leaves += [node.variable] * (ACTIVATION not in vars(node.variable))
        elif node is not None and not ends_shares(node) and (number := autograd_compat.number_of(node)) not in seen:
            seen.add(number)
            edges = node.next_functions
            nodes += [to for to, index in edges if to is not None and (_WHOLE, ticket, index) not in to.metadata]
    return leaves


def _whole(reference: Ref[Parallelism], gradient: Tensor | None) -> Tensor | None:
    backward = None if (parallelism := reference()) is None else parallelism.transient.backward
    return None if backward is None or gradient is None else backward.whole(gradient)


def _with_gradients(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.requires_grad]
