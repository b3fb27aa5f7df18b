"""The moves between whole tensors, sharded tensors and plain rows, in a form that the compiler can trace.

While it traces, the compiler sees only whole shapes, and cannot tell a sharded tensor from a plain one. So each move
is one node of its graph, and `compiled/` runs the node's function afterwards.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cp_kernels.compat import assume_constant_result
from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.domain import domain_numbered
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper, cut, shard, split, whole

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

FUNCTIONS: dict[str, Callable[..., Tensor]] = {}


def step(shape_of: Callable[..., Sequence[int]] | None = None) -> Callable[[_Function], _Function]:
    """Decorate a function that takes a tensor, then tensors and numbers by position, and returns a tensor.

    `shape_of` gets the same arguments and returns the result's shape. Without it, the result equals the first tensor.
    """

    def decorate(function: _Function) -> _Function:
        name = f"{function.__module__}.{function.__name__}"
        FUNCTIONS[name] = compat.never_traced(function)

        @wraps(function)
        def call(*args: Any) -> Tensor:
            if not is_dynamo_compiling():
                return function(
                    whole(args[0]) if isinstance(args[0], Wrapper) and not args[0].domain.is_open else args[0],
                    *args[1:],
                )
            _prepare()
            return node(name, None if shape_of is None else tuple(shape_of(*args)), *args)

        return cast(_Function, call)

    return decorate


@compat.never_traced
def node(name: str, shape: tuple[int, ...] | None, x: Tensor, *args: Any) -> Tensor:
    """A step in a graph."""
    if compat.is_fake(x):
        return x.clone() if shape is None else x.new_empty(shape) + x.sum() * 0  # it needs a gradient if `x` does
    return FUNCTIONS[name](x, *args)


@assume_constant_result
def _prepare() -> None:
    from cp_kernels.sharded_tensor.compiled import compile_on_rows

    compat.allow_in_graph(node)
    compile_on_rows()


def is_known_shard(x: Tensor) -> bool:
    """Whether `x` is sharded, as far as that can be told here. Compiled code must leave it to a step."""
    return not is_dynamo_compiling() and type(x) is ShardedTensor and x.domain.is_open


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if at == dim % x.ndim else each for at, each in enumerate(x.shape)]


@step()
def to_shards(x: Tensor, dim: int, domain: int) -> Tensor:
    """Return `x` in even shares along `dim`, unless it is sharded already. `domain` is a `Domain`'s number."""
    return x if type(x) is ShardedTensor else split(x, dim, domain_numbered(domain))


@step()
def to_whole(x: Tensor) -> Tensor:
    """Return a plain tensor with all positions."""
    return whole(x)


@step(lambda x, dim, like, rows: _resized(x, dim, rows))
def to_rows(x: Tensor, dim: int, like: ShardedTensor, rows: int) -> Tensor:
    """Return the plain `rows` rows of `x`, whole or sharded, at the positions that this rank holds of `like`."""
    return cut(x, dim, like.ownership, "a layer")


@step(lambda x, dim, like: _resized(x, dim, like.shape[0]))
def from_rows(x: Tensor, dim: int, like: ShardedTensor) -> Tensor:
    """Return the sharded tensor whose rows on this rank are `x`, placed as those of the vector `like`."""
    return shard(x, dim, like.ownership, like.domain)
