"""A decoder on sharded tensors. It makes its positions and masks for the whole sequence, and its layers split that.

A part in which all code is known still runs on plain rows: a layer, or else the children of one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.integrations.transformers import architecture
from cp_kernels.integrations.transformers.batch import KEYWORD, Batch
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.integrations.transformers.state import current_call
from cp_kernels.model import compat, streams
from cp_kernels.model.call import Arguments
from cp_kernels.patches import Patches


class Placement:
    """Names one placing of the hooks. An earlier one's forward lives on if it was wrapped or copied."""


def place(decoder: nn.Module, touched: set[nn.Module], placement: Placement, placed: Patches) -> None:
    parts = [child for child in decoder.children() if type(child).__name__.endswith("Norm")]
    for layer in architecture.layers(decoder):
        placed.add_hooks(layer.register_forward_pre_hook(_enter_layer, with_kwargs=True))
        parts += layer.children() if layer in touched else [layer]
    for part in dict.fromkeys(parts):
        if part not in touched and type(part).forward is not nn.Module.forward:
            compat.around_forward(part, placed, _OnRows(part, placement).forward)


def _batch_of(kwargs: dict[str, Any]) -> Batch | None:
    """A checkpoint may recompute a layer after the call has run the decoder again."""
    call = current_call()
    batch = kwargs.get(KEYWORD) or (None if call is None else call.batch)
    return None if batch is None or batch.like is None else batch


def _enter_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if (batch := _batch_of(kwargs)) is None or (hidden := _first_tensor(args, kwargs)) is None:
        return None
    dims = [dim for dim in range(1, hidden.ndim - 1) if hidden.shape[dim] == batch.length]
    if not dims:  # a hook has added or dropped tokens, so all ranks run them all
        return None
    shards = hidden if batch.holds(hidden, dims[0]) else batch.from_rows(batch.to_rows(hidden, dims[0]), dims[0])

    def convert(value: Any) -> Any:
        if isinstance(value, LayerMask) and value.sharding is None and value.shape[2] == batch.length:
            return replace(batch.split_mask(value), like=batch.like, takes_shards=True)
        return shards if value is hidden else value

    return _map(convert, args), {name: _map(convert, value) for name, value in kwargs.items()}


class _OnRows:
    """Runs a module's forward on plain rows, between sharded tensors. Its hooks stay outside."""

    def __init__(self, module: nn.Module, placement: Placement) -> None:
        self._placement, self._draws = placement, any(map(_may_draw, module.modules()))

    def forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, batch = current_call(), _batch_of(kwargs)
        if (
            call is None
            or batch is None
            or call.adapter.placement is not self._placement
            or not _fits(args, kwargs, batch)
        ):
            return stock(*args, **kwargs)
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and self._draws and call.root.training:  # a graph cannot change its random stream
            return stock(*args, **kwargs)

        def to_rows(value: Any) -> Any:
            if isinstance(value, LayerMask):
                return replace(value, takes_shards=False)
            return batch.to_rows(value, 1) if _is_by_token(value, batch) else value

        args, kwargs = _map(to_rows, args), {name: _map(to_rows, value) for name, value in kwargs.items()}
        if is_compiling or not self._draws:
            return _map(lambda value: _from_rows(value, batch), stock(*args, **kwargs))
        streams.enter_rows(call.parallelism)
        try:
            return _map(lambda value: _from_rows(value, batch), stock(*args, **kwargs))
        finally:
            streams.leave_rows()


def _may_draw(module: nn.Module) -> bool:
    rates = (rate for name, rate in vars(module).items() if name == "p" or "drop" in name or "jitter" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _fits(args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch) -> bool:
    """Whether the tokens of each argument are along dim 1, and each mask is split."""
    hidden = _first_tensor(args, kwargs)
    if hidden is None or hidden.ndim < 3 or hidden.shape[:2] != (batch.rows, batch.length):
        return False
    for value in [*args, *kwargs.values()]:
        for part in value if type(value) in (tuple, list) else [value]:
            if isinstance(part, LayerMask) and part.sharding is None:
                return False
            is_other = isinstance(part, Tensor) and part.ndim > 1 and not _is_by_token(part, batch)
            if (
                is_other
                and (part.ndim > 3 or part.is_floating_point())
                and any([size == batch.length for size in part.shape])  # noqa: C419
            ):
                return False
    return True


def _is_by_token(value: Any, batch: Batch) -> bool:
    if not isinstance(value, Tensor) or value.ndim < 2:
        return False
    return (value.shape[0] == 1 or value.shape[0] == batch.rows) and value.shape[1] == batch.length


def _from_rows(value: Any, batch: Batch) -> Any:
    rows, local = batch.rows, batch.sharding.local_length
    if not isinstance(value, Tensor) or value.ndim < 2:
        return value
    if value.ndim == 2 and value.shape[0] == rows * local:  # as experts and routers give their results
        return batch.from_rows(value.unflatten(0, (rows, local)), 1).flatten(0, 1)
    return batch.from_rows(value, 1) if value.shape[:2] == (rows, local) else value


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    given = [kwargs["hidden_states"]] if "hidden_states" in kwargs else [*args, *kwargs.values()]
    return next(iter([value for value in given if isinstance(value, Tensor)]), None)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)([_map(function, part) for part in value]) if type(value) in (tuple, list) else function(value)
