"""The tensor classes, and the moves between a shard and the whole."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cp_kernels.compat import tree_flatten, tree_unflatten
from cp_kernels.parallel.mesh import Grid
from cp_kernels.runtime.adjoints import scale_gradient
from cp_kernels.runtime.halo import move_rows
from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.aliases import STALE, Buffer
from cp_kernels.sharded_tensor.domain import Domain
from cp_kernels.sharded_tensor.ownership import Ownership, even

ACTIVATION = "_cp_is_activation"  # marks a leaf of autograd that was made inside a call, and so is no weight
CUSTOM_FUNCTION = (
    "a sharded tensor reached a compiled extension, or an autograd function other than as its argument, and these "
    "cannot follow its shards. Pass it to a custom op or to `YourFunction.apply` by that name, or call the model "
    "inside cp_kernels.unsharded"
)


_NO_MODEL = Domain(Grid(), is_open=False)


class NoRule(Exception):
    """The rule does not cover these arguments. It has written nothing, and all ranks raise this alike."""


class Wrapper(Tensor):
    """Stands for a whole tensor. Autograd sees only the plain tensor inside. `dispatch.py` handles its ops."""

    domain: Domain
    _local: Tensor
    _buffer: Buffer | None  # made with its first alias
    retained_grad: Tensor | None = None

    @property
    def rows(self) -> Tensor:
        """The plain tensor inside."""
        buffer = self._buffer
        if buffer is not None and buffer.seen != buffer.writes[0]:
            raise RuntimeError(STALE)
        return self._local

    @property
    def local(self) -> Tensor:
        """`rows`, for a rule. After the model's call no rule applies, since the result must be whole.

        The busiest rules make these two checks themselves, which spares them a call.
        """
        if not self.domain.is_open:
            raise NoRule
        buffer = self._buffer
        return self._local if buffer is None or buffer.seen == buffer.writes[0] else self.rows

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            self._buffer = Buffer()
        return self._buffer

    def holding(self, local: Any) -> "Wrapper":
        """Return a wrapper with this one's metadata and buffer, and `local` as its data. None leaves it without."""
        twin = _wrapper(type(self), self.shape, self if local is None else local, self.domain, self.buffer)
        twin.__dict__ = vars(self) | vars(twin) | {"_local": local}
        return twin

    def with_rows(self, local: Tensor, buffer: Buffer | None = None) -> "Wrapper":
        """As `holding`, for another tensor of the same layout, which shares no memory with this one."""
        twin = self.holding(local)
        twin._buffer = buffer
        return twin

    def layout_key(self) -> Any:
        """Return a value that is equal for wrappers that the rules treat alike."""
        return self.domain

    # The compiler takes it for a plain tensor of the whole shape. See `compiled/`.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, torch.device]]:
        return [], (self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(_: Any, kind: tuple[torch.dtype, torch.device], size: Any, stride: Any) -> Tensor:
        from cp_kernels.sharded_tensor import compiled

        compiled.compile_on_rows()
        return compiled.compat.plain_fake(size, stride, *kind)

    # Rules and models read these all the time. An instance's own values spare them `__torch_function__`.
    shape: Any = None
    ndim: Any = None
    dtype: Any = None
    device: Any = None

    def __repr__(self) -> str:  # type: ignore[override]
        """One rank alone may print, so this sends nothing."""
        return f"{type(self).__name__}(shape={tuple(self.shape)}, local={self._local!r})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.rows, spec)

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

    def layout_key(self) -> Any:
        return self.domain, self.axis, self.ownership


class GatheredView(Wrapper):
    """A view of a sharded tensor that had to be gathered. `local` is all of it."""

    source: tuple[ShardedTensor, Tensor] | None  # the shard and its gathered form, if this is sure to be a view

    def with_rows(self, local: Tensor, buffer: Buffer | None = None) -> Wrapper:
        twin = super().with_rows(local, buffer)
        vars(twin)["source"] = None
        return twin


def _wrapper(kind: type, shape: torch.Size, local: Tensor, domain: Domain, buffer: Buffer | None) -> Any:
    dtype, device = local.dtype, local.device
    x = compat.make_wrapper(kind, shape, dtype=dtype, device=device)
    x.shape, x.ndim, x.dtype, x.device = shape, len(shape), dtype, device
    x._local, x._buffer, x.domain = local, buffer, domain
    return x


def shard(
    local: Tensor, axis: int, ownership: Ownership, domain: Domain, buffer: Buffer | None = None
) -> ShardedTensor:
    """Return the tensor whose positions along `axis` are placed as `ownership` says, with `local` as this rank's."""
    shape, dtype, device = _whole_shape(local.shape, axis, ownership.length), local.dtype, local.device
    x = compat.make_wrapper(ShardedTensor, shape, dtype=dtype, device=device)  # as `_wrapper`, with one call less
    x.shape, x.ndim, x.dtype, x.device = shape, len(shape), dtype, device
    x._local, x._buffer, x.domain, x.axis, x.ownership = local, buffer, domain, axis % len(shape), ownership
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


def split(x: Tensor, dim: int, domain: Domain, ownership: Ownership | None = None) -> ShardedTensor:
    """Return a sharded copy of a tensor that all ranks hold alike. By default they get even shares of `dim`."""
    ownership = ownership or even(domain.grid, x.shape[dim])
    return shard(cut(x, dim, ownership, "split").clone(), dim, ownership, domain)


def whole(x: Any, op: str | None = None) -> Any:
    """Return a plain tensor with all positions. `op` is the name reported to `domain.on_gather`."""
    if not isinstance(x, Wrapper):
        return x
    if not x.domain.is_open:
        return release(x)
    if not isinstance(x, ShardedTensor):
        return x.rows
    if op is not None and x.domain.on_gather is not None:
        x.domain.on_gather(op)
    return x.domain.note_whole(gather(x.rows, x.axis, x.ownership))


def gather(local: Tensor, axis: int, ownership: Ownership) -> Tensor:
    if local.is_complex():  # not every transport takes complex numbers
        return torch.view_as_complex(ownership.sharding.gather(torch.view_as_real(local.resolve_conj()), axis))
    return ownership.sharding.gather(local, axis)


def release(x: Wrapper) -> Tensor:
    """Return the whole form of a tensor that was kept after its model's call. It is gathered once, and stays whole."""
    if isinstance(x, ShardedTensor):
        with torch.inference_mode(False), torch.enable_grad():  # the first use need not be the one in the loss
            plain = x.rows if x.domain is _NO_MODEL else x.domain.note_whole(gather(x.rows, x.axis, x.ownership))
            if plain.requires_grad and x.domain.grad_reduction == "sum":  # as for the model's outputs
                plain = scale_gradient(plain, 1 / x.domain.grid.world)
        x.__class__ = GatheredView  # type: ignore[assignment]
        vars(x).update(_local=plain, source=None)
    return x.rows


def disguised(x: Tensor) -> ShardedTensor:
    """Return a whole tensor with the type of a sharded one. It acts as one that was kept, and needs no gather."""
    return shard(x, 0, even(_NO_MODEL.grid, x.shape[0]), _NO_MODEL)


def cut(x: Tensor, dim: int, ownership: Ownership, op: str) -> Tensor:
    """The rows that `ownership` gives this rank, of a tensor that is whole or sharded in any way."""
    if type(x) is ShardedTensor and x.axis == dim % x.ndim:
        if x.ownership is ownership or x.ownership.matches(ownership):
            return x.local
        if x.ownership.bands and ownership.bands and x.ownership.grid == ownership.grid:
            return move_rows(x.local, x.axis, x.ownership.bands, ownership.bands, ownership.grid)
    return ownership.cut(whole(x, op), dim)


def unwrap(values: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A nest with plain tensors, for code that only passes them on, and the function that wraps them again."""
    leaves, structure = tree_flatten(values)
    # They hold no rows, so that a checkpoint alone decides which tensors stay in memory.
    forms = {i: x.holding(None) for i, x in enumerate(leaves) if isinstance(x, Wrapper)}

    def wrap(plain: Any) -> Any:
        leaves, structure = tree_flatten(plain)
        return tree_unflatten([forms[i].holding(x) if i in forms else x for i, x in enumerate(leaves)], structure)

    if not forms:
        return values, lambda plain: plain
    return tree_unflatten([x.rows if i in forms else x for i, x in enumerate(leaves)], structure), wrap
