"""Everything that relies on transformers' private API."""

import inspect
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from cp_kernels.private_api import PrivateApi, names_in

MODELS = PrivateApi(
    "transformers",
    "parallelizing its models",
    (
        "transformers.configuration_utils:PreTrainedConfig._attn_implementation",
        "transformers.modeling_utils:PreTrainedModel._can_set_attn_implementation",
    ),
)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOKS = PrivateApi(
    "torch", "parallelizing transformers' models", names_in("torch.nn", *(f"Module().{name}" for name in _HOOK_TABLES))
)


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


def mask_function_parts(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The name and the arguments of the function of `masking_utils` that made this one, or no name."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return "", {}
    return function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)


def fused_parameters(function: Any, device_type: str, options: dict[str, Any]) -> tuple[str, ...]:
    """The parameters of the package's kernel that a function such as `causal_conv1d_fn` runs for this call.

    There are none if it runs plain torch, which in some releases ignores `seq_idx`, or if that cannot be told.
    """
    if inspect.isfunction(forward := getattr(type(function), "forward", None)):  # `kernels` makes a module of it
        function = inspect.getclosurevars(forward).nonlocals.get("func")
    found = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    is_supported = device_type in (found.get("supported_devices") or [device_type]) and all(
        options.get(name, default) == default for name, default in found.get("unsupported_kwargs", ())
    )
    return found.get("applicable_params", ()) if found.get("is_new_implementation") and is_supported else ()


def with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of a decorated function, whose body finds `replacements` in place of its module's globals."""
    namespace, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        namespace = namespace | replacements
    else:
        cells = closure or ()
        closure = tuple(
            CellType(with_globals(inner, replacements)) if cell == CellType(inner) else cell for cell in cells
        )
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def forward_attribute(module: Any) -> str:
    """Where a module's own forward is. accelerate's hooks keep it under another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def set_tokens_seen(layer: Any, tokens: int) -> None:
    """A mixer's cache layer counts the tokens that its convolution's state was given, in newer releases."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)


def hooks_on(module: Any) -> list[Callable[..., Any]]:
    """Those that run around a call of this very module."""
    return [hook for name in _HOOK_TABLES for hook in getattr(module, name).values()]


def module_of(hook: Callable[..., Any]) -> str:
    """The name of the Python module that defines it."""
    return getattr(hook.func if isinstance(hook, partial) else hook, "__module__", None) or ""
