"""Where a model with no plan splits its tokens: at the linear layers that take them.

Any choice is exact, since the result is a sharded tensor. A poor one costs a gather, or repeats work on every rank.
"""

import re
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from cp_kernels.integrations.diffusers.call import Context
from cp_kernels.model import tiled_mlp
from cp_kernels.model.blocks import is_attention
from cp_kernels.sharded_tensor import ShardedTensor, split
from cp_kernels.sharded_tensor.domain import domain_numbered
from cp_kernels.sharded_tensor.rules.attention import FEW
from cp_kernels.sharded_tensor.steps import step

_QUERY_LAYER = re.compile(r"(to_)?(q|qkv|query)(_\w+)?|wq|in_proj")
_PATCH = 4  # the latent pixels of a token, in most models


def place_splits(model: nn.Module, context: Context) -> list[RemovableHandle]:
    roles: dict[nn.Module, SplitRows] = {}
    for attention in filter(is_attention, model.modules()):
        for name, layer in attention.named_modules():  # an inner attention comes later, and decides
            is_query = any(_QUERY_LAYER.fullmatch(part) for part in name.split("."))
            roles[layer] = SplitRows(context, in_attention=True, is_query=is_query)
    elsewhere = SplitRows(context, in_attention=False, is_query=False)
    mlps = tiled_mlp.find(model) if context.parallelism.tiled_mlp else []  # no hook may run inside their tiles
    inside = {part for mlp in mlps for part in mlp.modules()}
    layers = mlps + [module for module in model.modules() if isinstance(module, nn.Linear) and module not in inside]
    return [layer.register_forward_pre_hook(roles.get(layer, elsewhere)) for layer in layers]


@dataclass(eq=False)
class SplitRows:
    """A linear layer's hook. It decides from shapes alone, so a checkpoint's recomputation decides alike."""

    context: Context
    in_attention: bool
    is_query: bool

    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not args or (type(args[0]) is ShardedTensor and not is_dynamo_compiling()):
            return None
        call = self.context.sharded_call() if self.is_query else self.context.call
        if call is None or not call.sharded or args[0].ndim < 2:
            return None
        return _split_tokens(args[0], call.domain.number, self.in_attention, self.is_query), *args[1:]


@step()
def _split_tokens(x: Tensor, number: int, in_attention: bool, is_query: bool) -> Tensor:
    if type(x) is ShardedTensor:
        return x
    domain, dim = domain_numbered(number), max([(size, dim) for dim, size in enumerate(x.shape[:-1])])[1]
    if x.shape[dim] < domain.grid.world:
        return x
    has_tokens = in_attention if is_query or not domain.shapes else _has_tokens(x, dim, domain.shapes, in_attention)
    return split(x, dim, domain) if has_tokens else x


def _has_tokens(x: Tensor, dim: int, inputs: tuple[torch.Size, ...], in_attention: bool) -> bool:
    rows, latents = x.shape[dim], inputs[0]
    if rows * FEW < _estimate_tokens(latents):  # a short text stays whole until it joins the image
        return False
    if in_attention:
        return True
    # Rows of modulations or of frames look like tokens too, so here the inputs must explain their number.
    is_a_length = any(rows == shape[1] for shape in inputs if len(shape) in (2, 3))
    is_patches = len(latents) > 3 and rows > max(latents[1:]) and prod(latents[1:]) % rows == 0
    return x.ndim == 3 and dim == 1 and (is_a_length or is_patches)


def _estimate_tokens(latents: torch.Size) -> int:
    if len(latents) > 3:
        return prod(latents[-2:]) * (min(latents[1:3]) if len(latents) > 4 else 1) // _PATCH
    return min(latents[-2:], default=0) if len(latents) < 3 else latents[1]
