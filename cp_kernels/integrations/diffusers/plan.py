"""Reading a `_cp_plan`, and finding the modules and arguments that it names."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.foreign import is_diffusers
from cp_kernels.integrations.diffusers.models import MODELS, Model
from cp_kernels.model.compat import argument_names

ContextParallelInput, ContextParallelOutput = compat.plan_entry_types()


@dataclass(frozen=True)
class CpPlan:
    splits: dict[str, dict[Any, Any]]  # module pattern -> argument name or output index -> ContextParallelInput(s)
    gathers: dict[str, Any]  # module pattern -> ContextParallelOutput(s)
    known: Model  # its entry in `models.py`, or an empty one
    trusted: bool  # the plan and the forward are the ones that `models.py` describes

    @property
    def is_empty(self) -> bool:
        return not (self.splits or self.gathers)

    @property
    def gives_whole_outputs(self) -> bool:
        """A user's plan that gathers nothing asks for shards."""
        return self.is_empty or len(self.gathers) > 0


def read_plan(model: nn.Module, cp_plan: dict[str, Any] | None) -> CpPlan:
    if cp_plan is None:
        cp_plan = compat.declared_plan(model)
    cp_plan = cp_plan or {}
    splits = {pattern: dict(entry) for pattern, entry in cp_plan.items() if isinstance(entry, dict)}
    gathers = {pattern: entry for pattern, entry in cp_plan.items() if not isinstance(entry, dict)}
    stock: Any = next((c for c in type(model).__mro__ if c.__name__ in MODELS and is_diffusers(c)), None)
    known = MODELS[stock.__name__] if stock else Model((), {}, "")
    is_stock_plan = stock is not None and cp_plan == compat.declared_plan(stock)
    if is_stock_plan:
        taken = argument_names(model)
        for pattern, corrections in known.splits.items():
            merged = splits.get(pattern, {}) | corrections
            # An older diffusers lacks some of the model's arguments.
            splits[pattern] = {key: how for key, how in merged.items() if how and (pattern or key in taken)}
        gathers = known.gathers or gathers
    plan = CpPlan(splits, gathers, known, trusted=is_stock_plan and type(model).forward is stock.forward)
    _check(plan, model)
    return plan


def find(module: nn.Module, pattern: str) -> list[nn.Module]:
    """The modules at a dotted path, in which "*" stands for every child."""
    module = compat.unwrapped(module)
    if not pattern:
        return [module]
    name, _, rest = pattern.partition(".")
    children = list(module.children()) if name == "*" else [getattr(module, name, None)]
    return [found for child in children if isinstance(child, nn.Module) for found in find(child, rest)]


def each(entry: Any) -> list[Any]:
    return list(entry) if isinstance(entry, (list, tuple)) else [entry]


def is_known_processor(processor: object, plan: CpPlan) -> bool:
    return is_diffusers(type(processor)) and type(processor).__name__ in plan.known.processors


def _check(plan: CpPlan, model: nn.Module) -> None:
    for pattern in (*plan.splits, *plan.gathers):
        if not plan.trusted and not find(model, pattern):
            raise ValueError(f"cp_plan names {pattern!r}, which is no module of {type(model).__name__}")
    for pattern, entry in plan.gathers.items():
        if not all(how is None or isinstance(how, ContextParallelOutput) for how in each(entry)):
            raise ValueError(f"cp_plan[{pattern!r}] is {entry!r}; it must be a dict or ContextParallelOutput")
    for pattern, splits in plan.splits.items():
        for key, entry in splits.items():
            is_output = isinstance(key, int)
            if not all(isinstance(how, ContextParallelInput) and how.split_output == is_output for how in each(entry)):
                raise ValueError(
                    f"cp_plan[{pattern!r}][{key!r}] is {entry!r}; "
                    f"it must be a ContextParallelInput with split_output={is_output}"
                )
            if not is_output and not all(_takes(module, key) for module in find(model, pattern)):
                raise ValueError(f"cp_plan[{pattern!r}] names {key!r}, which is no argument of that module")


def _takes(module: nn.Module, name: str) -> bool:
    parameters = inspect.signature(type(module).forward).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
