"""Everything that relies on transformers' private API."""

import inspect
from collections.abc import Callable
from importlib import import_module
from types import CellType, FunctionType
from typing import Any

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi

MODELS = PrivateApi(
    "transformers",
    "parallelizing its models",
    (
        "transformers.configuration_utils:PreTrainedConfig._attn_implementation",
        "transformers.modeling_utils:PreTrainedModel._can_set_attn_implementation",
    ),
)
_FLASH_HOMES = ("transformers.modeling_flash_attention_utils", "transformers.integrations.flash_attention")
FLASH = PrivateApi(
    "transformers",
    "substitute_hf_flash_attn",
    (
        *(f"{home}:_flash_attention_forward" for home in _FLASH_HOMES),
        "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation",
        "transformers.masking_utils:_preprocess_mask_arguments",
    ),
    instead="use cp_kernels.parallelize",
)
STOPPING = PrivateApi(
    "transformers",
    "shard_generation",
    ("transformers.generation.utils:GenerationMixin._get_stopping_criteria",),
    instead="leave shard_generation off",
)


def after_stopping_criteria(model: Any, patches: Patches, combine: Callable[[Any], Any]) -> None:
    """Make the model's `generate` act on `combine(verdicts)`, where `verdicts` is what its stopping criteria return."""
    STOPPING.require()
    from transformers import StoppingCriteriaList

    class Combined(StoppingCriteriaList):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return combine(super().__call__(*args, **kwargs))

    patches.wrap(model, "_get_stopping_criteria", lambda stock, *args, **kwargs: Combined(stock(*args, **kwargs)))


def replace_flash_attention(patches: Patches, function: Callable[..., Any]) -> None:
    """Make every flash attention call `function(stock, ...)`, and let a model ask for it where it is not installed."""
    FLASH.require()
    for home in _FLASH_HOMES:
        patches.wrap(import_module(home), "_flash_attention_forward", function)

    def choose(
        stock: Callable[..., str], model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any
    ) -> str:
        try:
            return stock(model, attn_implementation, *args, **kwargs)
        except ImportError:  # it has found by then that the model takes flash attention
            if attn_implementation != "flash_attention_2":
                raise
            return attn_implementation

    model_class = import_module("transformers.modeling_utils").PreTrainedModel
    patches.wrap(model_class, "_check_and_adjust_attn_implementation", choose)


def before_masks(patches: Patches, check: Callable[[str | None, int], None]) -> None:
    """Call `check(attn_implementation, tokens)` whenever a model builds its mask."""

    def checked(stock: Callable[..., Any], config: Any, inputs_embeds: Any, *args: Any, **kwargs: Any) -> Any:
        check(attention_implementation(config), inputs_embeds.shape[1])
        return stock(config, inputs_embeds, *args, **kwargs)

    FLASH.require()
    patches.wrap(import_module("transformers.masking_utils"), "_preprocess_mask_arguments", checked)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: Any, implementation: str | None) -> None:
    if config._attn_implementation != implementation:
        config._attn_implementation = implementation


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def assigned_loss_function(model: Any) -> Callable[..., Any] | None:
    """What was assigned to `model.loss_function`. The property itself falls back to a default, and may log that."""
    return getattr(model, "_loss_function", None)


def set_loss_function(model: Any, patches: Patches, function: Callable[..., Any]) -> None:
    patches.set(model, "_loss_function", function)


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


def set_tokens_seen(layer: Any, tokens: int) -> None:
    """A mixer's cache layer counts the tokens that its convolution's state was given, in newer releases."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)


def is_hub_kernel(forward: Any) -> bool:
    """Whether `kernels` has put this forward in place of one of transformers' layers."""
    return "/kernels" in getattr(getattr(forward, "__code__", None), "co_filename", "").replace("--", "/")
