"""For models that must see the whole sequence to make their positions and masks, which are split afterwards."""

from typing import Any

from torch import Tensor, nn

from cp_kernels.integrations.transformers.batch import KEYWORD, Batch
from cp_kernels.integrations.transformers.layer_mask import LayerMask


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
