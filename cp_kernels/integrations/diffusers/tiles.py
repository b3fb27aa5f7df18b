"""An autoencoder's tiled methods, with the tiles dealt out to the ranks.

Every rank runs the stock loop over the tiles, and skips the encoder or decoder for the tiles of other ranks. The ranks
exchange their tiles once, when the loop starts to blend them. A tile is told by the window that was cut from the input.

The first tile is split by rows instead. That shows what the decoder returns, and whether it draws random numbers.
All tiles are split so where dealing would be wrong or slower: with gradients, noise, others' hooks or too few tiles,
and inside compiled code.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from cp_kernels.compat import tree_leaves
from cp_kernels.integrations.diffusers import foreign
from cp_kernels.model import compat, streams
from cp_kernels.model.call import ShardedCall
from cp_kernels.model.pending import Exchange, Placeholder
from cp_kernels.patches import Patches
from cp_kernels.peers.agreement import IN_STEP, require_agreement
from cp_kernels.peers.differences import CALL
from cp_kernels.sharded_tensor import whole
from cp_kernels.sharded_tensor.compat import without_subclasses
from cp_kernels.sharded_tensor.dispatch import Op

_CODERS = ("encoder", "decoder")


def run(call: ShardedCall, tiled: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Return `tiled(x, ...)`, a tiled method of the autoencoder that `call` runs."""
    dealer = _Dealer(call, x := whole(x))
    with Patches() as patches:
        for name, child in call.root.named_children():
            compat.around_whole_call(child, patches, partial(dealer.code, name) if name in _CODERS else dealer.project)
        result = tiled(dealer.watched(x), *args, **kwargs)
        dealer.exchange.settle()
    return result


class _Source(Tensor):
    """The tiled method's input. It tells the dealer of each window that is cut from it."""

    dealer: "_Dealer"

    @classmethod
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with without_subclasses():
            result = op(*args, **kwargs or {})
        if op is Tensor.__getitem__ and type(args[0]) is _Source and type(args[1]) is tuple:
            args[0].dealer.start_tile(repr(args[1][-2:]), prod(result.shape[-2:]))
        return result


class _Dealer:
    def __init__(self, call: ShardedCall, x: Tensor) -> None:
        self._call, self._grid, self._device = call, call.parallelism.layer_grid, x.device
        self.exchange = Exchange(self._grid, x.device, before=self._stop_dealing)
        self._area = prod(x.shape[-2:])
        is_stock = not (foreign.why_not_skipped(call.root) or foreign.with_foreign_hooks(call.root))
        by_rank = require_agreement(self._grid, {CALL: "an autoencoder's tiles"}, IN_STEP, (is_stock,))
        self._deals = all(each for (each,) in by_rank) and not torch.is_grad_enabled()
        self._owners: dict[str, int | None] = {}  # by window. None splits the tile by rows.
        self._owner: int | None = None  # of the present tile
        self._loads = [0] * self._grid.world
        self._forms: dict[str, list[bool] | None] = {}  # by coder: which parts of its tuple are tensors, if it is one

    def watched(self, x: Tensor) -> Tensor:
        if not self._deals:
            return x
        source = x.as_subclass(_Source)
        source.dealer = self
        return source

    def start_tile(self, window: str, area: int) -> None:
        if not self._owners:  # with their overlap, that is about two tiles for each rank
            self._deals &= self._area >= area * self._grid.world
        if window not in self._owners:
            self._owners[window] = None
            if self._deals and self._forms:
                self._owners[window] = owner = self._loads.index(min(self._loads))
                self._loads[owner] += area
        self._owner = self._owners[window]

    def code(self, name: str, coder: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a call of the encoder or the decoder."""
        if self._owner is None or name not in self._forms:
            return self._by_rows(name, coder, args, kwargs)
        form, owners = self._forms[name], range(self._owner, self._owner + 1)
        result = self._whole(coder, *args, **kwargs) if self._grid.rank in owners else None
        if form is None:
            return self.exchange.add(result, owners)
        # The other parts are caches, which only this tile's next call reads.
        parts = zip(result or [None] * len(form), form, strict=True)
        return tuple([self.exchange.add(part, owners) if is_tensor else part for part, is_tensor in parts])

    def project(self, layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a call of one of the small layers before and after those, which every rank runs whole."""
        if any(type(x) is Placeholder for x in tree_leaves((args, kwargs))):
            return self.exchange.postpone(self._whole, layer, *args, **kwargs)
        return self._whole(layer, *args, **kwargs)

    def _by_rows(self, name: str, coder: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = streams.seed_of(self._device)
        result = coder(*args, **kwargs)
        has_generator = any(isinstance(x, torch.Generator) for x in tree_leaves((args, kwargs)))
        if has_generator or streams.seed_of(self._device) != before or not isinstance(result, Tensor | tuple):
            self._stop_dealing()
        self._forms[name] = [isinstance(part, Tensor) for part in result] if isinstance(result, tuple) else None
        return result

    def _whole(self, layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            patches.set(self._call, "tracked", False)
            return layer(*args, **kwargs)

    def _stop_dealing(self) -> None:
        """Also after an exchange: a loop that blends each tile at once would keep one rank busy at a time."""
        self._deals = False
