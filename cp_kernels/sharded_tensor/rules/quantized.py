"""Linear layers whose weight is a tensor subclass, which may quantize the activations with a scale for all tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.dispatch import Op, require
from cp_kernels.sharded_tensor.ownership import from_spans
from cp_kernels.sharded_tensor.tensor import ShardedTensor, gather

# Their tensors only place or store a weight.
_STORAGE = ("torch.", "diffusers.quantizers.gguf.", "bitsandbytes.")


def treats_tokens_alike(weight: Any) -> bool:
    """Whether a linear layer with this weight is known to compute each token's result from that token alone."""
    if type(weight) is nn.Parameter or compat.is_plain(weight) or type(weight).__module__.startswith(_STORAGE):
        return True
    return _scales(weight) in ({"PerRow"}, {"PerToken"}, set())


def quantized_linear(op: Op, x: ShardedTensor, weight: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Add two rows with all ranks' extremes, so that a scale for the whole tensor comes out as if unsharded."""
    require(type(x) is ShardedTensor and x.axis < x.ndim - 1 and x.ownership.shortest and not x.requires_grad)
    require(_scales(weight) == {"PerTensor"} and getattr(weight, "act_pre_scale", None) is None)
    grid, rows = x.domain.grid, x.local.flatten(0, -2)
    by_rank = gather(torch.stack(rows.aminmax())[None], 0, from_spans(grid, [(rank, 1) for rank in range(grid.world)]))
    extremes = torch.stack(by_rank.aminmax())[:, None].expand(2, rows.shape[1])
    result = op(torch.cat([rows, extremes]), weight, *args, **kwargs)[:-2]
    return x.like(result.unflatten(0, x.local.shape[:-1]), x.axis)


def _scales(weight: Any) -> set[str] | None:
    """Return the granularities at which a weight of torchao's quantizes its input, by name, if they are known."""
    if not type(weight).__module__.startswith("torchao."):
        return None
    if (settings := getattr(weight, "act_quant_kwargs", None)) is not None:
        return {type(getattr(settings, "granularity", None)).__name__}
    about_inputs = (
        x for name, x in vars(weight).items() if name.startswith(("act", "input")) and name != "act_pre_scale"
    )
    return set() if all(x is None for x in about_inputs) else None
