"""Fixing and undoing diffusers' own context parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from diffusers.hooks.context_parallel import ContextParallelGatherHook, ContextParallelSplitHook
from torch import nn


@contextmanager
def cpu_counts_as_a_device() -> Iterator[None]:
    """diffusers takes the rank modulo the number of accelerators, which is a division by zero without one."""
    if torch.accelerator.is_available():
        yield
        return
    with (
        patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu")),
        patch.object(torch.accelerator, "device_count", lambda: 1),
    ):
        yield


def remove_stock_hooks(model: nn.Module) -> None:
    for module in model.modules():
        registry = module.__dict__.get("_diffusers_hook")
        for name, hook in list(registry.hooks.items()) if registry else ():
            if isinstance(hook, ContextParallelSplitHook | ContextParallelGatherHook):
                _remove(module, registry, name)


def _remove(module: nn.Module, registry: Any, name: str) -> None:
    """accelerate's offloading wraps and restores `forward` too, and the registry knows nothing of that."""
    link = registry.hooks[name].fn_ref
    link.pre_forward, link.post_forward = _same_inputs, _same_output  # in case accelerate keeps the wrapper
    outermost = module.forward
    registry.remove_hook(name, recurse=False)
    if getattr(getattr(outermost, "func", None), "__module__", None) != type(registry).__module__:
        module.forward = outermost
    elif getattr(module.forward, "__func__", None) is type(module).forward:
        del module.forward


def _same_inputs(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return args, kwargs


def _same_output(module: nn.Module, output: Any) -> Any:
    return output
