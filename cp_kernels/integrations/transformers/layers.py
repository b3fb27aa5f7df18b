"""For models that must see the whole sequence to make their positions and masks, which are split afterwards."""

from typing import Any

from torch import Tensor, nn

from cp_kernels.integrations.state import Parallelism
from cp_kernels.integrations.transformers.batch import KEYWORD, Batch
from cp_kernels.integrations.transformers.interface import awaiting_split
from cp_kernels.integrations.transformers.layer_mask import LayerMask


class MaskBuilders:
    """Tells `build_mask` when a module runs whose masks, made for the whole sequence, will be split."""

    def __init__(self, parallelism: Parallelism, config: Any) -> None:
        self._parallelism, self._config = parallelism, config

    def place(self, modules: list[nn.Module]) -> None:
        for module in modules:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, *_: Any) -> None:
        if self._parallelism.active:
            awaiting_split.append(self)

    def _leave(self, *_: Any) -> None:
        if self in awaiting_split:
            awaiting_split.remove(self)

    def builds_for(self, config: Any) -> bool:
        return config is self._config


def enter_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It keeps no state, since checkpointing may run it again after another forward."""
    if (batch := kwargs.get(KEYWORD)) is None:
        return None
    return _split(args, batch, layer), {name: _split(value, batch, layer) for name, value in kwargs.items()}


def _split(value: Any, batch: Batch, layer: nn.Module) -> Any:
    if isinstance(value, LayerMask):
        return value if value.sharding is not None else batch.split_mask(value)
    if type(value) in (tuple, list):
        return type(value)([_split(part, batch, layer) for part in value])
    if not isinstance(value, Tensor) or value.ndim < 2:
        return value
    by_row = value.shape[0] in (1, batch.rows)
    if by_row and value.shape[1] == batch.length:
        return batch.split(value)
    if batch.length in value.shape[2:] and value.ndim > 3:
        raise NotImplementedError(
            f"{type(layer).__name__} takes a tensor of shape {tuple(value.shape)}, such as a dense mask or bias, which "
            "cannot be split over ranks; run the model without parallelize"
        )
    return value
