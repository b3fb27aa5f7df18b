"""Results that some ranks compute while the others go on with the next, such as tiles or the passes of guidance.

Every rank's code gets a placeholder for such a result. The first op that needs its values makes the ranks exchange all
outstanding results at once, and each placeholder then becomes the plain tensor. No gradient flows through this.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.compat import tree_leaves, tree_map_only
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers import agreement
from cp_kernels.plan.runs import consecutive, shares
from cp_kernels.sharded_tensor.dispatch import Op, ops_named

# Each returns one tensor, so it can wait until its operands have arrived.
_POSTPONED = frozenset(
    ops_named(
        """__getitem__ narrow cat concat stack float half bfloat16 clone contiguous detach squeeze unsqueeze view
        reshape flatten unflatten permute transpose movedim neg __neg__ __mul__ __rmul__ __truediv__ clamp"""
    )
)


class Placeholder(Tensor):
    """A tensor whose shape and values have not arrived yet."""

    exchange: "Exchange"

    @classmethod
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        exchange = next(x.exchange for x in tensors if type(x) is Placeholder)
        may_wait = op in _POSTPONED or (op is Tensor.to and len(args) + len(kwargs or ()) > 1)
        if may_wait and all(type(x) is Placeholder for x in tensors):  # another operand might change meanwhile
            return exchange.postpone(op, *args, **kwargs or {})
        exchange.settle()
        if any(type(x) is Placeholder for x in tensors):
            raise RuntimeError("this tensor is the result of a call that failed on some rank; make that call again")
        return op(*args, **kwargs or {})


class _Result(NamedTuple):
    placeholder: Placeholder
    owners: range  # the ranks that have computed it
    value: Tensor | None  # on those


class Exchange:
    """The outstanding results of a mesh. All ranks add the same ones, in the same order.

    `before` is called when the ranks meet to exchange them.
    """

    def __init__(self, grid: Grid, device: torch.device, before: Callable[[], None]) -> None:
        self._grid, self._device, self._before = grid, device, before
        self._results: list[_Result] = []
        self._postponed: list[tuple[Placeholder, Callable[[], Tensor]]] = []

    def add(self, value: Tensor | None, owners: range) -> Tensor:
        """Return the placeholder of a result. `value` is that result on the `owners`, and None on the other ranks."""
        self._results.append(_Result(placeholder := self._placeholder(), owners, value))
        return placeholder

    def postpone(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Return the placeholder of `function(*args, **kwargs)`, which every rank computes after the exchange."""
        args, kwargs = tree_map_only(Tensor, lambda x: x, (args, kwargs))  # the caller may go on to change its lists
        self._postponed.append((placeholder := self._placeholder(), lambda: function(*args, **kwargs)))
        return placeholder

    def settle(self) -> None:
        """Turn every placeholder into its tensor. All ranks call this."""
        results, postponed, self._results, self._postponed = self._results, self._postponed, [], []
        if not results:
            return
        self._before()
        with torch.no_grad():
            for result, value in zip(results, _all_gather(results, self._grid, self._device), strict=True):
                _become(result.placeholder, value)
            for placeholder, compute in postponed:
                _become(placeholder, compute())

    def _placeholder(self) -> Placeholder:
        placeholder = torch.empty(0, device=self._device)
        placeholder.__class__ = Placeholder
        assert isinstance(placeholder, Placeholder)
        placeholder.exchange = self
        return placeholder


def _become(placeholder: Any, value: Tensor) -> None:
    del placeholder.exchange
    placeholder.__class__ = Tensor
    placeholder.data = value


def _all_gather(results: Sequence[_Result], grid: Grid, device: torch.device) -> list[Tensor]:
    """Return every result, by one collective. Each of a result's owners sends an equal part of its bytes."""
    own = [None if x is None else (x.shape, x.dtype) for *_, x in results]
    with agreement.collective(grid, "an exchange of results", {"their ranks": [each.owners for each in results]}):
        by_rank = agreement.gather_objects(grid, own)
        forms = [by_rank[result.owners[0]][index] for index, result in enumerate(results)]
        sizes: list[dict[int, int]] = [{} for _ in range(grid.world)]  # of each rank's parts, by result
        pieces = []
        for index, ((_, owners, value), (shape, dtype)) in enumerate(zip(results, forms, strict=True)):
            parts = shares(prod(shape) * dtype.itemsize, len(owners))
            for rank, size in zip(owners, parts, strict=True):
                sizes[rank][index] = size
            if value is not None:
                flat = value.to(device).contiguous().as_strided((value.numel(),), (1,))
                pieces.append(flat.view(torch.uint8).split(parts)[owners.index(grid.rank)])
        padding = max(sum(each.values()) for each in sizes) - sum(sizes[grid.rank].values())
        gathered = transport.all_gather(
            torch.cat([*pieces, torch.zeros(padding, dtype=torch.uint8, device=device)]), grid
        )
    places = [dict(zip(each, consecutive(each.values()), strict=True)) for each in sizes]
    return [
        torch.cat([gathered[rank, slice(*places[rank][index])] for rank in result.owners]).view(dtype).view(shape)
        for index, (result, (shape, dtype)) in enumerate(zip(results, forms, strict=True))
    ]
