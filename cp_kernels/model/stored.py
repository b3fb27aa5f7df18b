"""The plain tensors that hold a weight's values, also when it is quantized or sparse."""

from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves
from cp_kernels.model.inputs import local
from cp_kernels.sharded_tensor.compat import without_subclasses


def is_plain(x: Tensor) -> bool:
    """Return whether `x`, or this rank's part of it, is an ordinary dense tensor."""
    is_dense = x.layout == torch.strided and not (x.is_meta or x.is_quantized)
    return is_dense and (type(x) in (Tensor, nn.Parameter) or type(local(x)) in (Tensor, nn.Parameter))


def plain_parts(values: Any) -> list[Tensor]:
    """Return dense tensors that hold all the values of a tensor, or of a nest of them."""
    return [part for x in tree_leaves(values) if isinstance(x, Tensor) for part in _parts(local(x))]


def _parts(x: Any) -> list[Tensor]:
    if hasattr(x, "__tensor_flatten__"):
        return plain_parts([getattr(x, name) for name in x.__tensor_flatten__()[0]])
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # a wrapper, with no memory of its own
        return plain_parts([value for _, value in sorted(vars(x).items())])
    with without_subclasses():
        return [] if x.is_meta else [x.dequantize() if x.is_quantized else x.to_dense().as_subclass(Tensor)]
