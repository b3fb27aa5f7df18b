"""A model's hooks: those at its root, which keep the others in place."""

import warnings
from contextlib import ExitStack
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention, MochiAttention
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cp_kernels.compat import tree_leaves, tree_map_only
from cp_kernels.integrations.call_check import check_backward, check_forward, device_of, end_forward
from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.automatic import place_splits
from cp_kernels.integrations.diffusers.backend import Site
from cp_kernels.integrations.diffusers.call import RUNNING, Checkpoint, Context, ModelCall
from cp_kernels.integrations.diffusers.dropout import WholeDropout
from cp_kernels.integrations.diffusers.gather_log import GatherLog, repeated_blocks
from cp_kernels.integrations.diffusers.live import ModelRef
from cp_kernels.integrations.diffusers.plan import CpPlan, argument_names, find, is_known_processor
from cp_kernels.integrations.diffusers.plan_hooks import Arguments, Attend, Gather, Split
from cp_kernels.integrations.fsdp import pass_sharded_tensors, reduce_the_same_parameters
from cp_kernels.integrations.generators import fork_generators, join_generators, shared_seed, take_first_ranks_stream
from cp_kernels.integrations.gradients import model_input, model_output, warn_if_averaged
from cp_kernels.integrations.state import Parallelism
from cp_kernels.integrations.turns import Turns
from cp_kernels.integrations.weights import synchronize_weights
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.sharded_tensor import Domain, Wrapper, own_share, whole
from cp_kernels.sharded_tensor.compat import without_compiler
from cp_kernels.sharded_tensor.custom_functions import gather_for_custom_functions

_EAGER = (
    "it runs on sharded tensors, which torch.compile cannot trace. Only a model that follows its built-in plan, with "
    "diffusers' processors and no cache that decides from values, is compiled"
)


def attention_modules(model: nn.Module) -> dict[str, Any]:
    kinds = (Attention, MochiAttention, AttentionModuleMixin)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.processor is not None}


def _repeats_a_row(x: Tensor) -> bool:
    return x.ndim > 1 and x.shape[-2] > 1 and x.stride(-2) == 0


class Hooks:
    """The methods marked as constant are run by the compiler, on the real model, rather than traced."""

    def __init__(self, model: nn.Module, parallelism: Parallelism, plan: CpPlan, *, replace_mesh: bool) -> None:
        self._model = ModelRef(model)
        self._gather_log = GatherLog(parallelism)
        self._context = Context(parallelism, plan, Domain(parallelism.layer_grid, on_gather=self._gather_log))
        self._follows_plan = plan.trusted  # with processors that `models.py` describes
        self._names = argument_names(model)
        self._root_split = self._split("", model)
        self._replace_mesh = replace_mesh
        self._eager = ExitStack()  # open during a tracked call
        self._placed_on: list[Any] = []
        self._handles: list[RemovableHandle] = []
        with Turns().around(model) as self._root_handles:
            self._root_handles.append(model.register_forward_pre_hook(self._enter, with_kwargs=True))
            self._root_handles.append(model.register_forward_hook(self._leave, always_call=True))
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
        self._handles = handles = place_splits(model, context) if plan.is_empty else []
        self._gather_log.blocks = repeated_blocks(model)
        for pattern, entries in plan.splits.items():
            for module in find(model, pattern):
                split = self._split(pattern, module)
                if module is not model and any(isinstance(key, str) for key in entries):
                    handles.append(module.register_forward_pre_hook(split.inputs, with_kwargs=True))
                if any(isinstance(key, int) for key in entries):
                    handles.append(module.register_forward_hook(split.outputs, prepend=True))
        for pattern, entry in plan.gathers.items():
            for module in find(model, pattern):
                gather = Gather(context, entry, names[module])
                handles.append(module.register_forward_hook(gather.outputs, prepend=True))
        for module, name in names.items():
            if plan.trusted and isinstance(module, nn.Dropout) and module.p:
                dropout = WholeDropout(context, name)
                handles.append(module.register_forward_pre_hook(dropout.enter))
                handles.append(module.register_forward_hook(dropout.leave, always_call=True))
        routes = {module: route for pattern, route in plan.known.routes.items() for module in find(model, pattern)}
        sites: dict[Any, Site] = {}  # shared, so that a processor that serves several modules need not change
        self._follows_plan = plan.trusted
        for module in attention_modules(model).values():
            route = routes.get(module) if plan.trusted else None
            attend = Attend(sites.setdefault(route, Site(context, route)) if plan.trusted else None)
            attend.bind(module)
            handles.append(module.register_forward_pre_hook(attend.bind))
            if route is not None:
                self._follows_plan &= is_known_processor(module.processor, plan)
                handles += context.keys.watch(module)
                handles.append(module.register_forward_hook(attend.check, prepend=True))

    def _split(self, pattern: str, module: nn.Module) -> Split:
        plan = self._context.plan
        measured = (plan.known.output, *(name for route in plan.known.routes.values() for name in route.keys))
        entries = plan.splits.get(pattern, {})
        return Split(self._context, pattern, entries, argument_names(module), measured)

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
        if self._needs_tracking():
            return self._start_tracked(model, args, kwargs, torch.compiler.is_compiling())
        return self._start(model, args, kwargs, tracked=False)

    @torch.compiler.disable(reason=_EAGER)
    def _start_tracked(self, model: nn.Module, args: Any, kwargs: Any, compiling: bool) -> Arguments:
        self._eager.close()  # left by an interrupt
        if compiling or any(map(compat.is_compiled, self._placed_on)):
            warnings.warn(f"{type(model).__name__} is not compiled: {_EAGER}", stacklevel=1)
        # Attention reads a mask's strides, and those of an input may differ between the ranks.
        if any(isinstance(x, Tensor) and _repeats_a_row(x) for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, lambda x: x.contiguous() if _repeats_a_row(x) else x, (args, kwargs))
        arguments = self._start(model, args, kwargs, tracked=True)
        self._eager.enter_context(without_compiler())
        return arguments

    def _start(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tracked: bool) -> Arguments:
        context, parallelism = self._context, self._context.parallelism
        inputs = dict(zip(self._names[: len(args)], args[: len(self._names)], strict=True)) | kwargs
        self._prepare()
        zero, identity = check_forward(parallelism, "diffusers", model, inputs)
        for name in () if tracked else context.plan.known.refused:
            if inputs.get(name) or model.config.get(name):  # type: ignore[operator, union-attr]
                raise ValueError(
                    f"{name} picks tokens by their place in the whole sequence, so it cannot be exact on a shard. "
                    "Leave it off, or call the model inside cp_kernels.unsharded(model)"
                )
        warn_if_averaged(model, parallelism)
        zero = zero + fork_generators(parallelism, device_of(inputs), model.training)
        if torch.compiler.is_compiling():  # so that nothing is sent or drawn before those two have run
            args, kwargs = tree_map_only(Tensor, lambda x: x + zero if x.is_floating_point() else x, (args, kwargs))
        if tracked:
            take_first_ranks_stream(parallelism)
            domain = context.domain
            domain.grid, domain.options = parallelism.layer_grid, parallelism.options
            domain.grad_reduction, domain.training = parallelism.grad_reduction, torch.is_grad_enabled()
            gather_for_custom_functions()
            if domain.training:
                pass_sharded_tensors(model)
        context.keys.take()  # left by a call that raised
        context.call = ModelCall(
            sharded=True,
            tracked=tracked,
            shapes=tuple([x.shape for x in tree_leaves(inputs) if isinstance(x, Tensor)]),
            has_text_mask=inputs.get(context.plan.known.text_mask or "") is not None,
            identity=identity,
            seed=None if tracked or torch.compiler.is_compiling() else shared_seed(parallelism),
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
        if call.tracked:
            return self._finish_tracked(output, identity)
        return self._finish(output, identity)

    @torch.compiler.disable(reason=_EAGER)
    def _finish_tracked(self, output: Any, identity: Tensor) -> Any:
        try:
            output = tree_map_only(Wrapper, whole if self._gives_whole_outputs() else own_share, output)
        except Exception:
            self._finish(None, identity)
            raise
        finally:
            self._eager.close()
        return self._finish(output, identity)

    def _gives_whole_outputs(self) -> bool:
        """A user's plan that gathers nothing asks for shards."""
        return self._context.plan.is_empty or len(self._context.plan.gathers) > 0

    def _finish(self, output: Any, identity: Tensor) -> Any:
        parallelism = self._context.parallelism
        join_generators(parallelism, output)
        if not torch.is_grad_enabled():
            return output
        if self._gives_whole_outputs():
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
    def _needs_tracking(self) -> bool:
        """Whether code that `models.py` does not describe will see the shards. Guiders add hooks between calls."""
        if not self._follows_plan:
            return True
        hooks = (hook for module in (self._model(), *self._placed_on) for hook in compat.hooks_on(module).values())
        return any(map(compat.reads_across_tokens, hooks))
