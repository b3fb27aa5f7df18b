"""A model's hooks: those at its root, which keep the others in place."""

from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention, MochiAttention
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from cp_kernels.integrations.call_check import check_backward, check_forward, device_of, end_forward
from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.backend import Site
from cp_kernels.integrations.diffusers.call import RUNNING, Checkpoint, Context, ModelCall
from cp_kernels.integrations.diffusers.dropout import WholeDropout
from cp_kernels.integrations.diffusers.live import ModelRef
from cp_kernels.integrations.diffusers.plan import Plan, argument_names, find, is_known_processor
from cp_kernels.integrations.diffusers.plan_hooks import Arguments, Attend, Gather, Split
from cp_kernels.integrations.fsdp import reduce_the_same_parameters
from cp_kernels.integrations.generators import fork_generators, join_generators, shared_seed
from cp_kernels.integrations.gradients import model_input, model_output, warn_if_averaged
from cp_kernels.integrations.state import Parallelism
from cp_kernels.integrations.turns import Turns
from cp_kernels.integrations.weights import synchronize_weights
from cp_kernels.parallel.communicators import build_mesh
from cp_kernels.parallel.mesh import Grid

_CACHES_THAT_READ_A_SHARD = ("diffusers.hooks.first_block_cache", "diffusers.hooks.sea_cache")


def attention_modules(model: nn.Module) -> dict[str, Any]:
    kinds = (Attention, MochiAttention, AttentionModuleMixin)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.processor is not None}


class Hooks:
    """The methods marked as constant are run by the compiler, on the real model, rather than traced."""

    def __init__(self, model: nn.Module, parallelism: Parallelism, plan: Plan, *, replace_mesh: bool) -> None:
        self._model = ModelRef(model)
        self._context = Context(parallelism, plan)
        self._names = argument_names(model)
        self._root_split = self._split("", model)
        self._replace_mesh = replace_mesh
        self._placed_on: list[Any] = []
        self._handles: list[RemovableHandle] = []
        self._root_handles = [
            model.register_forward_pre_hook(self._enter, with_kwargs=True),
            model.register_forward_hook(self._leave, always_call=True),
            *Turns().guard(model),
        ]
        compat.override_set_checkpointing(model, self._set_checkpointing)
        self.refresh()

    def remove(self) -> None:
        for handle in self._handles + self._root_handles:
            handle.remove()
        self._context.removed = True
        compat.restore_set_checkpointing(self._model())
        for module in self._model().modules():
            for name in compat.CHECKPOINT_FUNCTIONS:
                if isinstance(function := module.__dict__.get(name), Checkpoint):
                    setattr(module, name, function.function)

    @torch.compiler.assume_constant_result
    def refresh(self) -> None:
        """Follow what has changed in the model: LoRA layers, processors and checkpointing."""
        model = self._model()
        modules = list(model.modules())
        for module in modules:
            for name in compat.CHECKPOINT_FUNCTIONS:
                function = module.__dict__.get(name)
                if function is not None and not isinstance(function, Checkpoint):
                    setattr(module, name, Checkpoint(self._context, function))
        parts = modules[1:] + [m.__dict__["processor"] for m in modules if "processor" in m.__dict__]
        if parts != self._placed_on:
            self._place(model)
            self._placed_on = parts

    def _set_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        compat.stock_set_checkpointing(self._model(), *args, **kwargs)
        self.refresh()

    def _place(self, model: nn.Module) -> None:
        context, plan = self._context, self._context.plan
        names = {module: name for name, module in model.named_modules()}
        for handle in self._handles:
            handle.remove()
        self._handles = handles = []
        for pattern, entries in plan.splits.items():
            for module in find(model, pattern):
                split = self._split(pattern, module)
                if module is not model and any(isinstance(key, str) for key in entries):
                    handles.append(module.register_forward_pre_hook(split.inputs, with_kwargs=True))
                if any(isinstance(key, int) for key in entries):
                    handles.append(module.register_forward_hook(split.outputs, prepend=True))
        for pattern, entry in plan.gathers.items():
            for module in find(model, pattern):
                gather = Gather(context, entry, None if plan.trusted else names[module])
                handles.append(module.register_forward_hook(gather.outputs, prepend=True))
        for module, name in names.items():
            if isinstance(module, nn.Dropout) and module.p:
                dropout = WholeDropout(context, name)
                handles.append(module.register_forward_pre_hook(dropout.enter))
                handles.append(module.register_forward_hook(dropout.leave, always_call=True))
        routes = {module: route for pattern, route in plan.known.routes.items() for module in find(model, pattern)}
        sites: dict[Any, Site] = {}  # shared, so that a processor that serves several modules need not change
        for name, module in attention_modules(model).items():
            route = routes.get(module)
            is_sure = plan.trusted and (route is None or is_known_processor(module.processor, plan))
            site = sites.setdefault(route, Site(context, route)) if is_sure else Site(context, route, name)
            attend = Attend(site, argument_names(module))
            attend.bind(module)
            handles.append(module.register_forward_pre_hook(attend.bind))
            if not is_sure or route is not None:
                handles += context.keys.watch(module)
                handles.append(module.register_forward_hook(attend.check, with_kwargs=True, prepend=True))

    def _split(self, pattern: str, module: nn.Module) -> Split:
        plan = self._context.plan
        measured = (plan.known.output, *(name for route in plan.known.routes.values() for name in route.keys))
        entries = plan.splits.get(pattern, {})
        return Split(self._context, pattern, entries, argument_names(module), measured if plan.trusted else None)

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        id(model)  # makes the compiler trace each model anew, so that the constant methods run for it on all ranks
        context, parallelism = self._context, self._context.parallelism
        context.outer_options, RUNNING.options = RUNNING.options, parallelism.options
        self.refresh()
        if parallelism.active:
            self._move_to_our_mesh()  # before the compiler reads the grid
        if not parallelism.active or parallelism.grid.world == 1:
            context.call = ModelCall(sharded=False)
            return args, kwargs
        inputs = dict(zip(self._names[: len(args)], args[: len(self._names)], strict=True)) | kwargs
        self._prepare()
        zero, identity = check_forward(parallelism, "diffusers", model, inputs)
        for name in context.plan.known.refused:
            if inputs.get(name) or model.config.get(name):  # type: ignore[operator, union-attr]
                raise ValueError(
                    f"{name} picks tokens by their place in the whole sequence, so it cannot be exact on a shard. "
                    "Leave it off, or call the model inside cp_kernels.unsharded(model)"
                )
        self._refuse_caches()
        warn_if_averaged(model, parallelism)
        zero = zero + fork_generators(parallelism, device_of(inputs), model.training)
        if torch.compiler.is_compiling():  # so that nothing is sent or drawn before those two have run
            args, kwargs = tree_map_only(Tensor, lambda x: x + zero if x.is_floating_point() else x, (args, kwargs))
        context.keys.take()  # left by a call that raised
        context.call = ModelCall(
            sharded=True,
            shapes=tuple([x.shape for x in tree_leaves(inputs) if isinstance(x, Tensor)]),
            has_text_mask=inputs.get(context.plan.known.text_mask or "") is not None,
            identity=identity,
            seed=None if torch.compiler.is_compiling() else shared_seed(parallelism),
        )
        if torch.is_grad_enabled():
            args, kwargs = tree_map_only(Tensor, lambda x: model_input(x, parallelism), (args, kwargs))
        return self._root_split.inputs(model, args, kwargs)

    def _leave(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        context = self._context
        call, context.call = context.call, None
        RUNNING.options, context.outer_options = context.outer_options, {}
        if call is None and context.parallelism.active:  # it was refused
            end_forward(context.parallelism.grid)
        if call is None or (identity := call.identity) is None:  # it was not sharded
            return output
        parallelism = context.parallelism
        join_generators(parallelism, output)
        if not torch.is_grad_enabled():
            return output
        if context.plan.gathers:
            output = tree_map_only(Tensor, lambda x: model_output(x, parallelism), output)
        return tree_map_only(Tensor, lambda x: check_backward(x, identity, parallelism.grid), output)

    @torch.compiler.assume_constant_result
    def _move_to_our_mesh(self) -> None:
        """Making groups needs every rank. A sharded call has them all, where one alone may choose the backend."""
        if self._replace_mesh:
            parallelism = self._context.parallelism
            parallelism.grid = Grid.of(build_mesh(parallelism.grid.ring, parallelism.grid.ulysses))
            self._replace_mesh = False

    @torch.compiler.assume_constant_result
    def _prepare(self) -> None:
        synchronize_weights(self._model(), self._context.parallelism)
        reduce_the_same_parameters(self._model())

    @torch.compiler.assume_constant_result
    def _refuse_caches(self) -> None:
        for module in (self._model(), *self._placed_on):
            for hook in compat.hooks_on(module).values():
                if type(hook).__module__ in _CACHES_THAT_READ_A_SHARD:
                    raise ValueError(
                        f"{type(hook).__name__} would decide from each rank's shard whether to skip blocks, and ranks "
                        "that decide differently hang. Call model.disable_cache(), or use a cache with a fixed schedule"
                    )
