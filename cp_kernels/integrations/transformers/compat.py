"""Everything that relies on transformers' private API."""

from collections.abc import Callable
from functools import partial
from typing import Any


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def assigned_loss_function(model: Any) -> Callable[..., Any] | None:
    """What was assigned to `model.loss_function`. The property itself falls back to a default, and may log that."""
    return getattr(model, "_loss_function", None)


def wrap_generate(model: Any, wrapper: Callable[..., Any]) -> None:
    """From now on `model.generate(...)` calls `wrapper(model, its own generate, ...)`, on this model only."""
    model.generate = partial(wrapper, model, model.generate)


def hooks_on(module: Any) -> list[Callable[..., Any]]:
    """Those that run around a call of this very module."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in tables for hook in table.values()]
