"""One compiled graph for all of a model's blocks, although the first is given whole tensors and the others shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves
from cp_kernels.model import compat
from cp_kernels.model.state import Parallelism, running
from cp_kernels.patches import Patches, Ref
from cp_kernels.sharded_tensor import ShardedTensor, split
from cp_kernels.sharded_tensor.tensor import disguised


def place(modules: list[nn.Module], parallelism: Parallelism, placed: Patches) -> None:
    entries = parallelism.adapter.entries(modules[0])
    for module in modules:
        if module not in entries:
            compat.around_compiled_calls(module, placed, _Block(parallelism).call)


class _Block:
    """Gives each whole argument the type of a sharded one, which the compiler's guards compare.

    One that the block has returned sharded is really split in later calls, so the graph on rows is the next block's.
    """

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism = parallelism
        self._dims: dict[int | str, int] = {}  # by argument
        self._first_call: Ref[Any] | None = None  # whose recomputation must repeat it

    def __reduce__(self) -> tuple[Any, ...]:
        return _Block, (self._parallelism,)

    def call(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = running(self._parallelism)
        if call is None or not (call.sharded and call.tracked) or torch.compiler.is_compiling():
            return compiled(*args, **kwargs)
        self._first_call = self._first_call or Ref(call)
        dims = {} if self._first_call() is call else self._dims
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        wholes = {key: x for key, x in given.items() if type(x) is Tensor and x.ndim > 2}
        forms = {
            id(x): split(x, dims[key], call.domain) if dims.get(key, x.ndim) < x.ndim else disguised(x)
            for key, x in wholes.items()
        }
        output = compiled(
            *[forms.get(id(x), x) for x in args], **{key: forms.get(id(x), x) for key, x in kwargs.items()}
        )
        for y in tree_leaves(output) if self._first_call() is call else ():
            if type(y) is ShardedTensor and y.domain.is_open:
                self._dims |= {key: y.axis for key, x in wholes.items() if x.shape == y.shape}
        return output
