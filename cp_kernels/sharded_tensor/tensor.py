"""The tensor classes, and the moves between a shard and the whole."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cp_kernels.compat import tree_flatten, tree_unflatten
from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.aliases import STALE, Buffer
from cp_kernels.sharded_tensor.ownership import Domain, Ownership, even

CUSTOM_FUNCTION = (
    "a sharded tensor reached a compiled extension, or an autograd function other than as its argument, and these "
    "cannot follow its shards. Pass it to a custom op or to `YourFunction.apply` by that name, checkpoint with "
    "enable_gradient_checkpointing, or call the model inside cp_kernels.unsharded"
)


class Wrapper(Tensor):
    """Stands for a whole tensor. Autograd sees only the plain tensor inside. `dispatch.py` handles its ops."""

    domain: Domain
    _local: Tensor
    _buffer: Buffer | None  # made with its first alias

    @property
    def local(self) -> Tensor:
        buffer = self._buffer
        if buffer is not None and buffer.seen != buffer.writes[0]:
            raise RuntimeError(STALE)
        return self._local

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            self._buffer = Buffer()
        return self._buffer

    def holding(self, local: Tensor) -> "Wrapper":
        """The same tensor, around another form of its rows."""
        twin = _wrapper(type(self), self.shape, local, self.domain, self.buffer)
        twin.__dict__ = vars(self) | vars(twin)
        return twin

    # Rules and models read these all the time. An instance's own values spare them `__torch_function__`.
    shape: Any = None
    ndim: Any = None
    dtype: Any = None
    device: Any = None

    def __repr__(self) -> str:  # type: ignore[override]
        """One rank alone may print, so this sends nothing."""
        return f"{type(self).__name__}(shape={tuple(self.shape)}, local={self._local!r})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.local, spec)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(CUSTOM_FUNCTION)


class ShardedTensor(Wrapper):
    """`local` has this rank's positions of dim `axis`, and all of the other dims."""

    axis: int
    ownership: Ownership

    def like(
        self, local: Tensor, axis: int, ownership: Ownership | None = None, buffer: Buffer | None = None
    ) -> "ShardedTensor":
        """The result of an op on this tensor."""
        return shard(local, axis, ownership or self.ownership, self.domain, buffer)


class GatheredView(Wrapper):
    """A view of a sharded tensor that had to be gathered. `local` is all of it."""

    source: tuple[ShardedTensor, Tensor] | None  # the shard and its gathered form, if this is sure to be a view


def _wrapper(kind: type, shape: torch.Size, local: Tensor, domain: Domain, buffer: Buffer | None) -> Any:
    dtype, device = local.dtype, local.device
    x = compat.make_wrapper(kind, shape, dtype=dtype, device=device)
    x.shape, x.ndim, x.dtype, x.device = shape, len(shape), dtype, device
    x._local, x._buffer, x.domain = local, buffer, domain
    return x


def shard(
    local: Tensor, axis: int, ownership: Ownership, domain: Domain, buffer: Buffer | None = None
) -> ShardedTensor:
    x = _wrapper(ShardedTensor, _whole_shape(local.shape, axis, ownership.length), local, domain, buffer)
    x.axis, x.ownership = axis % x.ndim, ownership
    return x


@lru_cache(1024)
def _whole_shape(shape: torch.Size, axis: int, length: int) -> torch.Size:
    sizes = list(shape)
    sizes[axis] = length
    return torch.Size(sizes)


def gathered_view(view: Tensor, domain: Domain, buffer: Buffer, source: tuple[ShardedTensor, Tensor] | None) -> Tensor:
    x = _wrapper(GatheredView, view.shape, view, domain, buffer)
    x.source = source
    return x


def split(x: Tensor, dim: int, domain: Domain) -> ShardedTensor:
    """A copy of a tensor that all ranks hold alike, in even shares along `dim`."""
    ownership = even(domain.grid, x.shape[dim])
    return shard(cut(x, dim, ownership, "split").clone(), dim, ownership, domain)


def whole(x: Any, op: str | None = None) -> Any:
    """A plain tensor with all positions. `op` names what needs it, if the domain should be told."""
    if not isinstance(x, ShardedTensor):
        return x.local if isinstance(x, Wrapper) else x
    local = x.local
    if op is not None and x.domain.on_gather is not None:
        x.domain.on_gather(op)
    if local.is_complex():  # not every transport takes complex numbers
        return torch.view_as_complex(x.ownership.sharding.gather(torch.view_as_real(local.resolve_conj()), x.axis))
    return x.ownership.sharding.gather(local, x.axis)


def own_share(x: Wrapper) -> Tensor:
    """A plain tensor with the rows that `split` would give this rank."""
    return cut(x, x.axis, even(x.domain.grid, x.ownership.length), "split") if isinstance(x, ShardedTensor) else x.local


def cut(x: Tensor, dim: int, ownership: Ownership, op: str) -> Tensor:
    """The rows that `ownership` gives this rank, of a tensor that is whole or sharded in any way."""
    if isinstance(x, ShardedTensor) and x.axis == dim % x.ndim and x.ownership.matches(ownership):
        return x.local
    return ownership.cut(whole(x, op), dim)


def unwrap(values: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A nest with plain tensors, for code that only passes them on, and the function that wraps them again."""
    leaves, structure = tree_flatten(values)
    # They hold no rows, so that a checkpoint alone decides which tensors stay in memory.
    forms = {i: x.holding(x.local.new_empty(0)) for i, x in enumerate(leaves) if isinstance(x, Wrapper)}

    def wrap(plain: Any) -> Any:
        leaves, structure = tree_flatten(plain)
        return tree_unflatten([forms[i].holding(x) if i in forms else x for i, x in enumerate(leaves)], structure)

    if not forms:
        return values, lambda plain: plain
    return tree_unflatten([x.local if i in forms else x for i, x in enumerate(leaves)], structure), wrap
