"""Making the backend's call as one of SDPA, which is what guiders and layer skipping intercept."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cp_kernels.integrations.diffusers.masks import as_sdpas
from cp_kernels.sharded_tensor import Wrapper
from cp_kernels.sharded_tensor.compat import below_other_modes
from cp_kernels.sharded_tensor.rules.attention import attend


def call_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, return_lse: bool, **options: Any) -> Any:
    """As diffusers' native backend calls it. Sharded tensors turn that into `attention`."""
    mask = None if mask is None else as_sdpas(mask, query.shape[0], key.shape[1])
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if return_lse and torch.compiler.is_compiling():
        raise NotImplementedError("return_lse on sharded tensors cannot be compiled; leave torch.compile off")
    if return_lse:
        given = {"dropout": options["dropout_p"], "causal": options["is_causal"], "scale": options["scale"]}
        return tuple([part.transpose(1, 2) for part in attend(query, key, value, mask, return_lse=True, **given)])
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=mask, **options).transpose(1, 2)


def has_shards(*operands: Any) -> bool:
    return any([isinstance(x, Wrapper) for x in operands])  # noqa: C419


def call_past_modes(backend: Callable[..., Tensor], *operands: Any, **options: Any) -> Tensor:
    """The active function modes see a call of SDPA, and `backend` gets what they pass on."""
    with below_other_modes(_ToBackend(backend)):
        return call_sdpa(*operands, return_lse=False, **options)  # type: ignore[misc]


class _ToBackend(TorchFunctionMode):
    def __init__(self, backend: Callable[..., Tensor]) -> None:
        super().__init__()
        self._backend = backend

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return (self._attend if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        operands = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return self._backend(*operands, *args, **kwargs).transpose(1, 2)
