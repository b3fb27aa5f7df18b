"""Finding other people's code in a model. It may keep state between calls, so no rank may skip a call of it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves, version
from cp_kernels.integrations.diffusers import compat
from cp_kernels.model import known
from cp_kernels.model.compat import global_hooks, hooks_on, replace_hooks
from cp_kernels.model.data_parallel.compat import is_fsdp_managed
from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor import unwrap

_STATEFUL = "may keep state from one call to the next"


def why_not_skipped(model: nn.Module) -> str | None:
    """Return why every rank must run each call of the model, or None. The modules' own torch hooks are not judged."""
    for path, module in model.named_modules():
        hooks, place = compat.hooks_on(module).values(), path or "the model"
        if is_fsdp_managed(module):
            return "FSDP gathers its weights from all ranks"
        for each in (*hooks, vars(module).get("processor")):
            if each is not None and not is_diffusers(type(each)):
                return f"{type(each).__name__} on {place} {_STATEFUL}"
        if not has_known_forward(module):
            return f"the forward of {place} {_STATEFUL}"
    return None if all(map(_is_known, global_hooks())) else f"a global module hook {_STATEFUL}"


def has_known_forward(module: nn.Module) -> bool:
    """Return whether the module's forward is known code, and so is each one that its diffusers hooks have wrapped."""
    wrapped = (each for hook in compat.hooks_on(module).values() for each in compat.wrapped_forwards(hook, module))
    return known.is_known_layer(module, "diffusers") and all(map(_is_known, wrapped))


def with_foreign_hooks(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules on which someone else has registered one of torch's hooks, by path."""
    return {path: module for path, module in model.named_modules() if not all(map(_is_known, hooks_on(module)))}


def refuse_changes(module: nn.Module, patches: Patches, message: str) -> None:
    """Until `patches` are undone, a foreign hook that returns a value or writes to a tensor raises `message`."""

    def watched(hook: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(hook)
        def only_reading(*args: Any) -> None:
            before = _versions(args)
            if hook(*args) is not None or _versions(args) != before:
                raise NotImplementedError(message)

        return hook if _is_known(hook) else only_reading

    replace_hooks(module, patches, watched)


def is_diffusers(kind: type) -> bool:
    """Whether a class is one of diffusers' models' or hooks'. A pipeline's own processors record or edit attention."""
    return kind.__module__.startswith(("diffusers.models.", "diffusers.hooks."))


def _is_known(function: Callable[..., Any]) -> bool:
    return known.is_known_code(function, "diffusers")


def _versions(values: Any) -> list[int]:
    if torch.compiler.is_compiling():
        return []
    return [version(x) for x in tree_leaves(unwrap(values)[0]) if isinstance(x, Tensor) and not x.is_inference()]
