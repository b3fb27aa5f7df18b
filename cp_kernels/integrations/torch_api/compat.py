"""Everything that relies on torch's private API.

A function that returns patches changes nothing itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.utils import checkpoint

from cp_kernels.model import compat
from cp_kernels.private_api import PrivateApi, names_in

_PACKAGE = "torch.distributed.tensor.experimental"
_HAS_STYLE = find_spec(f"{_PACKAGE}._context_parallel") is not None  # 2.10 added that with `_ContextParallel`
_MODULE = f"{_PACKAGE}._context_parallel._attention" if _HAS_STYLE else f"{_PACKAGE}._attention"
_CREATE_BLOCK_MASK = "_create_cp_block_mask" if _HAS_STYLE else "create_cp_block_mask"
_HEAD_TAIL = "_HeadTailLoadBalancer"
_STYLE_NAMES = (
    *names_in(_MODULE, "_ContextParallel._apply", "_ContextParallel.AttentionType.SDPA"),
    *names_in(_MODULE, "_ContextParallel.sdpa_input_fn", "_ContextParallel.sdpa_output_fn"),
    f"{_PACKAGE}._context_parallel._load_balancer:{_HEAD_TAIL}._generate_indices",
)

CONTEXT_PARALLEL = PrivateApi(
    "torch",
    "taking over torch's context parallelism",
    (
        *names_in(_MODULE, "_cp_options.enable_load_balance", "_context_parallel_buffers", _CREATE_BLOCK_MASK),
        *names_in(_MODULE, "_distribute_function", "_restore_function", "_templated_ring_attention"),
        *(_STYLE_NAMES if _HAS_STYLE else ()),
        "torch.nn.attention:_cur_sdpa_kernel_backends",
        "torch.utils.checkpoint:_CheckpointFrame",
        *compat.SDPA.names,
    ),
    instead="call cp_kernels.attention or cp_kernels.parallelize, which need none of it",
)

SDPA = compat.SDPA.lookup("torch._C:_nn.scaled_dot_product_attention")  # what a TorchFunctionMode is shown

Function = Callable[..., Any]
Patch = tuple[Any, str, Any]  # (owner, name, value)


@dataclass
class _Loaded:
    module: Any = None  # the one that implements context parallelism
    options: Any = None  # its `_cp_options`


_loaded = _Loaded()


def load() -> None:
    """Call this first. It raises if a private name has moved."""
    CONTEXT_PARALLEL.require()
    _loaded.module = import_module(_MODULE)
    _loaded.options = _loaded.module._cp_options


def replace_sdpa(function: Function) -> Function:
    """Return the function that it replaces."""
    replaced = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = function
    return replaced


def load_balancing() -> bool:
    return _loaded.options.enable_load_balance


def set_load_balancing(enabled: bool) -> None:
    _loaded.options.enable_load_balance = enabled


def allowed_sdpa_backends() -> list[SDPBackend]:
    return torch.nn.attention._cur_sdpa_kernel_backends()


def balancer_patches(note: Callable[[DeviceMesh, torch.Tensor | None], None]) -> list[Patch]:
    """`note` gets the indices of each load balancer that lays buffers out, or None for the head-tail one."""
    shard_buffers = _loaded.module._context_parallel_buffers

    def note_balancer(mesh: DeviceMesh, buffers: Any, dims: Any, load_balancer: Any = None) -> Any:
        sharded = shard_buffers(mesh, buffers, dims, load_balancer)
        if load_balancer is not None and not isinstance(load_balancer, torch.Tensor):  # 2.9 passes head-tail indices
            note(mesh, None if type(load_balancer).__name__ == _HEAD_TAIL else load_balancer._generate_indices())
        return sharded

    return [(_loaded.module, "_context_parallel_buffers", note_balancer)]


def context_patches(enter: Callable[[DeviceMesh], None], leave: Callable[[], bool]) -> list[Patch]:
    """`context_parallel()` calls these instead of replacing SDPA. `leave` returns False if it had not entered."""
    restore_function = _loaded.module._restore_function

    def enter_context(function: Any, owner: Any, mesh: DeviceMesh, *_: Any) -> None:
        enter(mesh)

    def leave_context(function: Any, owner: Any) -> None:
        if not leave():
            restore_function(function, owner)

    return [
        (_loaded.module, "_distribute_function", enter_context),
        (_loaded.module, "_restore_function", leave_context),
    ]


def ring_patches(replacement: Function) -> list[Patch]:
    return [(_loaded.module, "_templated_ring_attention", replacement)]


def checkpoint_patches(wrap: Callable[[Function], Function]) -> list[Patch]:
    """In its forward, a checkpoint of either mode gives `wrap` the function that it will recompute."""
    start_frame, run_reentrant = checkpoint._CheckpointFrame.__init__, checkpoint.CheckpointFunction.forward

    def frame(self: Any, recompute: Function, *args: Any, **kwargs: Any) -> None:
        start_frame(self, wrap(recompute), *args, **kwargs)

    def reentrant(ctx: Any, function: Function, *args: Any) -> Any:
        return run_reentrant(ctx, wrap(function), *args)

    return [
        (checkpoint._CheckpointFrame, "__init__", frame),
        (checkpoint.CheckpointFunction, "forward", staticmethod(reentrant)),
    ]


def style_patches(add_hooks: Callable[[Any, nn.Module, DeviceMesh], None]) -> list[Patch]:
    """A `_ContextParallel` of the SDPA type calls `add_hooks` instead of adding its own."""
    if not _HAS_STYLE:
        return []
    style_class = _loaded.module._ContextParallel
    apply_style, sdpa = style_class._apply, style_class.AttentionType.SDPA

    def apply_ours(style: Any, module: nn.Module, mesh: DeviceMesh) -> nn.Module:
        if style.attention_type != sdpa:
            return apply_style(style, module, mesh)
        add_hooks(style, module, mesh)
        return module

    return [(style_class, "_apply", apply_ours)]


def flex_patches(note: Callable[[], None]) -> list[Patch]:
    """`note` is called when FlexAttention's mask is split, which every use of it over several ranks needs."""
    create = getattr(_loaded.module, _CREATE_BLOCK_MASK)

    def create_and_note(*args: Any, **kwargs: Any) -> Any:
        note()
        return create(*args, **kwargs)

    return [(_loaded.module, _CREATE_BLOCK_MASK, create_and_note)]


def stock_input_hook(style: Any, mesh: DeviceMesh, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return style.sdpa_input_fn(module, args, kwargs, mesh)


def stock_output_hook(style: Any, mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    return style.sdpa_output_fn(module, args, output, mesh)
