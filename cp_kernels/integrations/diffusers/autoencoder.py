"""Any autoencoder of diffusers: `encode` and `decode` run on sharded tensors, split by rows."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves, tree_map_only
from cp_kernels.integrations.diffusers import tiles
from cp_kernels.model import blocks, compat, convolutions
from cp_kernels.model.adapter import Adapter, attach, detach
from cp_kernels.model.call import Arguments, ShardedCall
from cp_kernels.model.generic import GenericAdapter, SplitFirst
from cp_kernels.model.state import Parallelism, running
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches
from cp_kernels.peers.state import as_ring
from cp_kernels.sharded_tensor.steps import to_whole

METHODS = ("encode", "decode")

_TILED = re.compile("_?tiled_(en|de)code")
_OPTIONS = re.compile("use_|tile_")  # the attributes that `enable_tiling` and `enable_slicing` set
_TALL = 256  # rows


def parallelize_autoencoder(model: nn.Module, grid: Grid, grad_reduction: str, options: dict[str, Any]) -> Parallelism:
    """Split it over the ranks of `grid`, and return its state. This sends nothing."""
    ring = as_ring(grid) if grid.ulysses > 1 else None  # its attention has one head, which Ulysses would give one rank
    parallelism = Parallelism(ring or grid, grad_reduction, options)
    detach(model)
    attach(model, parallelism, AutoencoderAdapter(model, parallelism))
    return parallelism


def inputs_of(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all that decides what a call computes, apart from the weights, by name."""
    given = tree_map_only(torch.Generator, lambda generator: generator.get_state(), {"args": args} | kwargs)
    given = tree_map_only(Tensor, _in_bands, given)
    return given | {name: value for name, value in vars(model).items() if _OPTIONS.match(name)}


def _in_bands(x: Tensor) -> Tensor | tuple[Tensor, ...]:
    """Comparing a tensor takes many times its memory, which for an image would be a rank's peak."""
    return x.chunk(16, -2) if x.ndim > 3 and x.shape[-2] >= _TALL else x


class AutoencoderAdapter(Adapter):
    package = "diffusers"
    advice = GenericAdapter.advice
    methods = METHODS
    keeps_random_state = True  # some decoders add noise

    def __init__(self, model: nn.Module, parallelism: Parallelism) -> None:
        self._parallelism = parallelism
        # A user's wrapper around a method runs inside our call, and may read the result on one rank.
        self._is_wrapped = not all(self.is_known_hook(vars(model)[name]) for name in METHODS if name in vars(model))

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedCall:
        return AutoencoderCall(self._parallelism, root, sharded and self._parallelism.grid.world > 1)

    def place(self, model: nn.Module, placed: Patches) -> None:
        # Some decoders enlarge their latents before any convolution.
        convolutions.place_splits(
            model, self._parallelism, placed, parts=filter(convolutions.holds_any, model.children())
        )
        for block in filter(_is_transformer_block, blocks.innermost_blocks(model)):
            placed.add_hooks(block.register_forward_pre_hook(SplitFirst(self._parallelism, None), with_kwargs=True))
        for name in filter(_TILED.fullmatch, dir(type(model))):
            compat.around_method(model, name, placed, self._tiled)
        placed.add_hooks(*[child.register_forward_hook(self._gather_output) for child in model.children()])

    def _tiled(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = running(self._parallelism)
        if call is None or not call.sharded or call.is_tiling or not args:
            return stock(*args, **kwargs)
        call.is_tiling = True
        try:
            return stock(*args, **kwargs) if torch.compiler.is_compiling() else tiles.run(call, stock, *args, **kwargs)
        finally:
            call.is_tiling = False

    def _gather_output(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """Make a part's output whole for a wrapper, or for blending, which reads single rows. A cache stays split."""
        call = running(self._parallelism)
        if call is None or not (call.sharded and call.tracked and (call.is_tiling or self._is_wrapped)):
            return None
        if isinstance(output, tuple):
            return tuple([to_whole(part) if isinstance(part, Tensor) else part for part in output])
        return to_whole(output) if isinstance(output, Tensor) else None


def _is_transformer_block(block: nn.Module) -> bool:
    """Some decoders are vision transformers. An attention between convolutions gets their rows."""
    return not blocks.is_attention(block) and not convolutions.holds_any(block)


class AutoencoderCall(ShardedCall):
    tracked = True
    is_tiling = False

    def compared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        return inputs_of(self.root, args, kwargs)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self.after_begin((args, kwargs)) if self.sharded else (args, kwargs)

    def leave(self, module: nn.Module, output: Any) -> Any:
        return output

    def finish(self, output: Any) -> Any:
        """`encode` returns a distribution, whose tensors are outputs too."""
        holders = [x for x in tree_leaves(output) if not isinstance(x, Tensor) and hasattr(x, "sample")]
        output, fields = super().finish((output, [dict(vars(holder)) for holder in holders]))
        for holder, values in zip(holders, fields, strict=True):
            for name, value in values.items():
                setattr(holder, name, value)
        return output
