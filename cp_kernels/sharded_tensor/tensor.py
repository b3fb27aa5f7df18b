"""The tensor classes, and the moves between a shard and the whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.aliases import STALE, Buffer
from cp_kernels.sharded_tensor.ownership import Domain, Ownership, even

CUSTOM_FUNCTION = (
    "a sharded tensor reached a custom autograd function or a compiled extension, which cannot follow its shards. "
    "Use torch's own ops there, checkpoint with enable_gradient_checkpointing, or call the model inside "
    "cp_kernels.unsharded"
)


class Wrapper(Tensor):
    """Stands for a whole tensor. Autograd sees only the plain tensor inside. `dispatch.py` handles its ops."""

    domain: Domain
    _local: Tensor
    _shape: torch.Size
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
        twin = compat.make_wrapper(type(self), self._shape, dtype=local.dtype, device=local.device)
        vars(twin).update(vars(self), _local=local, _buffer=self.buffer)
        return twin

    # Models ask for these all the time, so they do not go through `__torch_function__`.
    shape = property(lambda self: self._shape)  # type: ignore[assignment]
    ndim = property(lambda self: len(self._shape))  # type: ignore[assignment]
    dtype = property(lambda self: self._local.dtype)  # type: ignore[assignment]
    device = property(lambda self: self._local.device)  # type: ignore[assignment]

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """One rank alone may print, so this sends nothing."""
        return f"{type(self).__name__}(shape={tuple(self._shape)}, local={self._local!r})"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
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


def shard(
    local: Tensor, axis: int, ownership: Ownership, domain: Domain, buffer: Buffer | None = None
) -> ShardedTensor:
    sizes = list(local.shape)
    sizes[axis] = ownership.length
    x = compat.make_wrapper(ShardedTensor, sizes, dtype=local.dtype, device=local.device)
    x._local, x._shape, x._buffer, x.domain = local, torch.Size(sizes), buffer, domain
    x.axis, x.ownership = axis % len(sizes), ownership
    return x


def gathered_view(view: Tensor, domain: Domain, buffer: Buffer, source: tuple[ShardedTensor, Tensor] | None) -> Tensor:
    x = compat.make_wrapper(GatheredView, view.shape, dtype=view.dtype, device=view.device)
    x._local, x._shape, x._buffer, x.domain, x.source = view, view.shape, buffer, domain, source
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
    if isinstance(x, ShardedTensor) and x.axis == dim % len(x._shape) and x.ownership.matches(ownership):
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
