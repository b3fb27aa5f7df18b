"""Running a model's MLPs on a tile of tokens at a time, so that their activations do not grow with the length.

Each tile is a checkpoint: forward keeps only its input, and backward computes it again.
"""

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cp_kernels.compat import uncompiled
from cp_kernels.model import compat
from cp_kernels.patches import Patches, Ref
from cp_kernels.sharded_tensor.tensor import ShardedTensor

# The fewest rows of a tile. It also has as many as its features, or adding up the weights' gradients would dominate.
_CPU_ROWS, _GPU_ROWS = 256, 4096
_MLP = re.compile("(MLP|Mlp|FeedForward)$")
_ROUTES = re.compile("Expert|Router|Gating|Moe|MoE|Sparse")


def find(module: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that are named as MLPs are, and route no tokens."""
    if _MLP.search(type(module).__name__) and not any(_ROUTES.search(type(x).__name__) for x in module.modules()):
        return [module]
    return list(dict.fromkeys(mlp for child in module.children() for mlp in find(child)))


def place(model: nn.Module, adapter: Any, placed: Patches) -> None:
    """Tile each MLP that is known to treat every token alike. Hooks on the MLP itself stay outside of the tiles."""
    whole = []
    for mlp in find(model):
        has_hooks = any(compat.hooks_on(part) or compat.is_offloaded(part) for part in mlp.modules() if part is not mlp)
        if has_hooks or any(not adapter.is_known(part) or adapter.mixes_tokens(part) for part in mlp.modules()):
            whole.append(type(mlp).__name__)
        else:
            compat.around_forward(mlp, placed, partial(_forward, Ref(mlp)))
    if whole:
        warnings.warn(
            f"tiled_mlp leaves {len(whole)} MLPs whole ({', '.join(sorted(set(whole)))}): they hold hooks, as of "
            "ZeRO 3, tensor parallelism or offloading, or code that may need all tokens at once",
            stacklevel=1,
        )


def _forward(reference: Ref[nn.Module], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return uncompiled(_tiled_mlp)(reference, stock, *args, **kwargs)


def _tiled_mlp(reference: Ref[nn.Module], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mlp = reference()
    if mlp is None or kwargs or len(args) != 1 or not isinstance(x := args[0], Tensor) or x.ndim < 2:
        return stock(*args, **kwargs)
    if type(x) is Tensor:
        return _in_tiles(mlp, stock, x)
    # On plain rows, each rank would draw the same dropout masks.
    draws = mlp.training and any(isinstance(part, nn.Dropout) and part.p for part in mlp.modules())
    if type(x) is not ShardedTensor or x.axis == x.ndim - 1 or draws or not x.domain.is_open:
        return stock(x)
    return x.like(_in_tiles(mlp, stock, x.local), x.axis)


def _in_tiles(mlp: nn.Module, stock: Callable[..., Any], x: Tensor) -> Any:
    rows = max(x.shape[-1], _CPU_ROWS if x.is_cpu else _GPU_ROWS)
    if x.shape[:-1].numel() <= rows:
        return stock(x)
    tiles = x.split(max(rows // x.shape[:-2].numel(), 1), dim=-2)
    if not torch.is_grad_enabled():
        return torch.cat([stock(tile.contiguous()) for tile in tiles], dim=-2)
    unhooked = _Unhooked(mlp, stock)
    totals = {name: (each, _Total.apply(each)) for name, each in unhooked.named_parameters() if each.requires_grad}
    outs = []
    for tile in tiles:
        shares = {name: _Share.apply(each.detach(), total) for name, (each, total) in totals.items()}
        outs.append(checkpoint(partial(torch.func.functional_call, unhooked, shares), tile, use_reentrant=False))
    return torch.cat(outs, dim=-2)


class _Unhooked(nn.Module):
    """An MLP's own forward as a module, so that `functional_call` can give it other parameters."""

    def __init__(self, mlp: nn.Module, stock: Callable[..., Any]) -> None:
        super().__init__()
        self.mlp, self._stock = mlp, stock

    def forward(self, tile: Tensor) -> Tensor:
        return self._stock(tile.contiguous())


class _Total(torch.autograd.Function):
    """A placeholder, at which autograd adds up the tiles' gradients of a parameter in fp32. They are rounded once."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return parameter.new_empty((), dtype=torch.promote_types(parameter.dtype, torch.float32)).expand_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient  # autograd casts it


class _Share(torch.autograd.Function):
    """A parameter for one tile, whose gradient goes to its `_Total`."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, total: Tensor) -> Tensor:
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
