"""The adapter of a diffusers model: it places the hooks of the model's plan."""

from typing import Any

from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention, MochiAttention
from torch import nn

from cp_kernels.compat import assume_constant_result
from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.automatic import place_splits
from cp_kernels.integrations.diffusers.backend import Site
from cp_kernels.integrations.diffusers.call import Context, ModelCall
from cp_kernels.integrations.diffusers.foreign import has_known_forward
from cp_kernels.integrations.diffusers.plan import CpPlan, find, is_known_processor
from cp_kernels.integrations.diffusers.plan_hooks import Attend, Gather, Split, WholeDropout
from cp_kernels.integrations.diffusers.setup import setup_of
from cp_kernels.model import convolutions
from cp_kernels.model.adapter import Adapter
from cp_kernels.model.compat import argument_names
from cp_kernels.model.inputs import ALONE
from cp_kernels.model.lost_sharding import watch_keys
from cp_kernels.model.state import BACKEND, Parallelism
from cp_kernels.patches import Patches


def attention_modules(model: nn.Module) -> dict[str, Any]:
    kinds = (Attention, MochiAttention, AttentionModuleMixin)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.processor is not None}


class DiffusersAdapter(Adapter):
    package = "diffusers"
    advice = (
        "All ranks must pass the same whole inputs: seed the generator alike, as generator= or by manual_seed, or use "
        f"cp_kernels.broadcast. {ALONE}"
    )

    def __init__(self, model: nn.Module, parallelism: Parallelism, plan: CpPlan, adds_losses: bool) -> None:
        self._context = Context(parallelism, plan, argument_names(model), adds_losses)
        self._follows_plan = plan.trusted  # with processors that `models.py` describes
        self._root_split = self._split("", model)

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall:
        context, tracked = self._context, self._needs_tracking()
        if context.plan.known.by_position and not tracked:
            inputs, config = context.by_name(args, kwargs), getattr(root, "config", {})
            tracked = any([inputs.get(name) or config.get(name) for name in context.plan.known.by_position])  # noqa: C419
        return ModelCall(
            context, root, sharded and context.parallelism.grid.world > 1, tracked, self._root_split.inputs
        )

    def uses_sharded_tensors(self) -> bool:
        return self._needs_tracking() or bool(self._context.plan.known.by_position)

    def as_stock(self, model: nn.Module, patches: Patches) -> None:
        setup = setup_of(model)
        backend = setup.stock_backend if setup is not None and setup.stock_backend != BACKEND else None
        patches.set(self._context, "stock_backend", compat.backend_named(backend or "native"))

    def is_known(self, module: nn.Module) -> bool:
        return has_known_forward(module) and all(map(compat.treats_tokens_alike, compat.hooks_on(module).values()))

    def place(self, model: nn.Module, placed: Patches) -> None:
        context, plan = self._context, self._context.plan
        names = {module: name for name, module in model.named_modules()}
        if plan.is_empty:
            placed.add_hooks(*place_splits(model, context))
            if hasattr(model, "down_blocks"):  # a UNet, or its ControlNet
                convolutions.place_splits(model, context.parallelism, placed)
        for pattern, entries in plan.splits.items():
            for module in find(model, pattern):
                split = self._split(pattern, module)
                if module is not model and any(isinstance(key, str) for key in entries):
                    placed.add_hooks(module.register_forward_pre_hook(split.inputs, with_kwargs=True))
                if any(isinstance(key, int) for key in entries):
                    placed.add_hooks(module.register_forward_hook(split.outputs, prepend=True))
        for pattern, entry in plan.gathers.items():
            for module in find(model, pattern):
                gather = Gather(context, entry, names[module])
                placed.add_hooks(module.register_forward_hook(gather.outputs, prepend=True))
        replicated = {part for name in plan.known.replicated for each in find(model, name) for part in each.modules()}
        for module, name in names.items():
            if plan.trusted and isinstance(module, nn.Dropout) and module.p:
                placed.set(module, "inplace", False)
                dropout = WholeDropout(context, name, module in replicated)
                placed.add_hooks(module.register_forward_hook(dropout, prepend=True))
        self._place_attentions(model, placed)

    def _place_attentions(self, model: nn.Module, placed: Patches) -> None:
        context, plan = self._context, self._context.plan
        routes = {module: route for pattern, route in plan.known.routes.items() for module in find(model, pattern)}
        sites: dict[Any, Site] = {}  # shared, so that a processor that serves several modules need not change
        self._follows_plan = plan.trusted
        for path, module in attention_modules(model).items():
            route = routes.get(module) if plan.trusted else None
            attend = Attend(context, sites.setdefault(route, Site(context, route)) if plan.trusted else None)
            attend.bind(module)
            placed.add_hooks(module.register_forward_pre_hook(attend.bind))
            if route is not None:
                self._follows_plan &= is_known_processor(module.processor, plan)
                placed.add_hooks(*watch_keys(module, path), module.register_forward_hook(attend.check, prepend=True))

    def _split(self, pattern: str, module: nn.Module) -> Split:
        plan = self._context.plan
        measured = (plan.known.output, *(name for route in plan.known.routes.values() for name in route.keys))
        return Split(self._context, pattern, plan.splits.get(pattern, {}), argument_names(module), measured)

    @assume_constant_result
    def _needs_tracking(self) -> bool:
        """Whether code that `models.py` does not describe would see this rank's rows."""
        return not (self._follows_plan and self._context.parallelism.transient.is_stock)
