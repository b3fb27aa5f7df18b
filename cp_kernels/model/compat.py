"""The private API of torch that a parallelized model relies on."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from cp_kernels.compat import assume_constant_result
from cp_kernels.patches import Patches, Ref
from cp_kernels.private_api import PrivateApi, names_in

_FSDP = "torch.distributed.fsdp._fully_shard"

SDPA = PrivateApi("torch", "noticing torch's context parallelism", ("torch._C:_nn.scaled_dot_product_attention",))
COMPILED_ORDER = PrivateApi(
    "torch",
    "compiling a parallel model",
    (
        "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        *names_in("torch._inductor.config", "reorder_for_peak_memory", "reorder_for_locality"),
    ),
    instead="leave torch.compile off",
)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULES = PrivateApi(
    "torch",
    "a parallel model",
    (
        *names_in(
            "torch.nn",
            "Module._save_to_state_dict",
            "Module._call_impl",
            "Module._compiled_call_impl",
            "Module()._modules",
        ),
        *names_in("torch.nn", *(f"Module().{name}" for name in _HOOK_TABLES)),
        *names_in("torch.nn", "Module()._parameters", "Module()._buffers", "Module()._non_persistent_buffers_set"),
        *names_in("torch.nn.modules.module", *(f"_global{name}" for name in _HOOK_TABLES)),
        "torch:Tensor._version",
        # It writes the list that `ignored_by_ddp` reads, which most models lack.
        "torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",
    ),
)
AUTOGRAD = PrivateApi(
    "torch",
    "a parallel model's gradients",
    (
        *names_in("torch.autograd", "Variable._execution_engine.queue_callback", "_is_checkpoint_valid"),
        "torch.autograd.graph:Node._sequence_nr",
        *names_in("torch", "Tensor._base", "Tensor._backward_hooks", "Tensor._post_accumulate_grad_hooks"),
        "torch._C:_current_autograd_node",
        *names_in("torch._C", "_will_engine_execute_node", "_current_graph_task_id", "_SetExcludeDispatchKeyGuard"),
        *names_in("torch.nn.parallel", "DistributedDataParallel._pre_forward", "DistributedDataParallel._post_forward"),
    ),
)
FSDP = PrivateApi(
    "torch",
    "a parallel model under FSDP2",
    (
        *names_in("torch.distributed._composable_state", "_get_module_state", "_module_state_mapping"),
        *names_in(
            f"{_FSDP}._fsdp_param_group", "FSDPParamGroup.post_backward", "FSDPParamGroup._register_post_backward_hook"
        ),
        *names_in(f"{_FSDP}._fsdp_param_group", "FSDPParamGroup.unshard", "FSDPParamGroup.is_unsharded"),
        f"{_FSDP}._fsdp_param:FSDPParam.unsharded_param",
        f"{_FSDP}._fsdp_state:FSDPState",
    ),
    instead="use DDP",
)
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
FSDP1 = PrivateApi("torch", "a parallel model beside FSDP1", (f"{_FSDP1}:_post_forward",))

CHECKPOINTS = PrivateApi(
    "torch", "checkpointing on sharded tensors", ("torch.utils.checkpoint:_checkpoint_without_reentrant_generator",)
)

# FSDP swaps a weight for a DTensor or a view around each forward.
_PLAIN_WEIGHTS = ("NoneType", "Tensor", "Parameter", "DTensor")
_SDPA = SDPA.lookup("torch._C:_nn.scaled_dot_product_attention")
_PROBES = ("_forward_metadata_inference", "_shape_inference")  # the second is torch 2.9's
_SDPA_REPLACERS = ("torch.distributed.tensor.experimental", "cp_kernels.integrations.torch_api")

# Who is calling


def calling_modules() -> set[str]:
    return {frame.f_globals.get("__name__") or "" for frame in _frames()}


def is_pipeline_probing() -> bool:
    """Return whether a pipeline stage is running its module only to learn the shapes of the outputs."""
    return any(
        frame.f_code.co_name in _PROBES and frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage"
        for frame in _frames()
    )


@SDPA.guard
def in_torch_context_parallel() -> bool:
    """Return whether torch's context parallelism has replaced SDPA, with its own ring or with ours."""
    function = functional.scaled_dot_product_attention
    return function is not _SDPA and (getattr(function, "__module__", None) or "").startswith(_SDPA_REPLACERS)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


# The compiler


def run_graph_in_order(around: Callable[..., Any]) -> None:
    """Make the graph that is being traced keep its order, and run as `around(graph, *inputs)`. Others are unaffected.

    Inductor's seeds and the weights depend on no op, so it would otherwise use them before the call has begun.
    """
    COMPILED_ORDER.require()
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config

    output: Any = InstructionTranslator.current_tx().output
    compile_graph = output.call_user_compiler

    def in_order(*args: Any, **kwargs: Any) -> Any:
        with config.patch(reorder_for_peak_memory=False, reorder_for_locality=False):
            graph = compile_graph(*args, **kwargs)
        return lambda *inputs: around(graph, *inputs)

    output.call_user_compiler = in_order


# Modules


def around_calls(module: nn.Module, patches: Patches, around: Callable[..., Any]) -> None:
    """Make a call of this module run `around(function, *args, **kwargs)`, which calls `function(module, ...)`."""
    patches.set(module, "_call_impl", partial(around, _call_module))
    if module._compiled_call_impl is not None:  # it has bound the stock method
        around_compiled_calls(module, patches, partial(_around_compiled, around))


def around_compiled_calls(module: nn.Module, patches: Patches, around: Callable[..., Any]) -> None:
    """If the module is compiled, make its calls run `around(function, *args, **kwargs)` outside the compiled code."""
    if module._compiled_call_impl is not None:
        patches.set(module, "_compiled_call_impl", _Uncopied(around, module._compiled_call_impl))
    elif "_orig_mod" in module._modules:
        around_forward(module, patches, around)


def _around_compiled(around: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(lambda _: compiled(*args, **kwargs))


def around_forward(module: nn.Module, patches: Patches, around: Callable[..., Any]) -> None:
    """Make `module.forward(...)` call `around(forward, ...)`, inside all of the module's hooks."""
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # accelerate's hook keeps it there
    patches.set(module, name, _Method(module, "forward", around, vars(module).get(name)))


def around_method(module: nn.Module, name: str, patches: Patches, around: Callable[..., Any]) -> None:
    """Make the module's method `name` run `around(method, ...)`. As a bound method, it holds the module."""
    method = _Method(module, name, around, vars(module).get(name))
    method.owner = module  # nothing else may, as in `load().decode(z)`
    patches.set(module, name, method)


def around_whole_call(module: nn.Module, patches: Patches, around: Callable[..., Any]) -> None:
    """Make `module(...)` run `around(function, ...)`, outside its hooks and outside any compiled code."""
    name = "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"
    patches.set(module, name, partial(around, getattr(module, name)))


class _Method:
    """Stands in for a module's method, with its name and signature. Only `owner` keeps the module alive."""

    owner: nn.Module | None = None

    def __init__(
        self, module: nn.Module, name: str, around: Callable[..., Any], own: Callable[..., Any] | None
    ) -> None:
        self._module, self._name, self._around, self._own = Ref(module), name, around, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.cp_wrapped, *args, **kwargs)

    @property
    def cp_wrapped(self) -> Callable[..., Any]:
        """The instance's own method, or else the one that its class has now."""
        if self._own is not None:
            return self._own
        module: Any = self._module()
        if not torch.compiler.is_compiling():
            return MethodType(getattr(type(module), self._name), module)
        self._read_class()
        return partial(self._of_class, module)

    @assume_constant_result
    def _read_class(self) -> None:
        """Keep the class's method. The compiler cannot read it from a class that is marked `allow_in_graph`."""
        self._of_class = getattr(type(self._module()), self._name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_of_class"}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.cp_wrapped)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__self__", "__func__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.cp_wrapped, name)


def innermost_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function behind any stand-ins of this package's."""
    while hasattr(function, "cp_wrapped"):
        function = function.cp_wrapped
    return function


def make_innermost(module: Any, before: RemovableHandle, after: RemovableHandle) -> None:
    """Make these the last of the module's pre-forward hooks, and the first of its forward hooks."""
    for hooks, handle, is_last in ((module._forward_pre_hooks, before, True), (module._forward_hooks, after, False)):
        if handle.id in hooks and next(reversed(hooks) if is_last else iter(hooks)) != handle.id:
            hooks.move_to_end(handle.id, is_last)


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return nn.Module._call_impl(module, *args, **kwargs)


class _Uncopied(partial[Any]):
    """torch leaves a module's compiled code out of its copies."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def called_module(frame: FrameType) -> nn.Module | None:
    """Return the module, if this is the frame that runs its hooks and its forward."""
    return frame.f_locals["self"] if frame.f_code is nn.Module._call_impl.__code__ else None


def hooks_on(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run around a call of this very module."""
    return [hook for name in _HOOK_TABLES for hook in getattr(module, name).values()]


def replace_hooks(module: nn.Module, patches: Patches, replace: Callable[[Any], Any]) -> None:
    """Until the patches are undone, `replace(hook)` runs in the place of each forward and pre-forward hook."""

    def restore(hooks: dict[int, Any], own: dict[int, Any]) -> None:
        hooks.update({key: hook for key, hook in own.items() if key in hooks})

    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        patches.on_undo(partial(restore, hooks, dict(hooks)))
        hooks.update({key: replace(hook) for key, hook in hooks.items()})


def is_offloaded(module: nn.Module) -> bool:
    """Return whether accelerate moves its weights or inputs around each call."""
    return hasattr(module, "_old_forward")


def global_hooks() -> list[Callable[..., Any]]:
    """Return the hooks that run around a call of every module."""
    return [hook for name in _HOOK_TABLES for hook in getattr(nn.modules.module, f"_global{name}").values()]


# A model's every call runs the next three, so they make no Python call for each module.


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return what `model.modules()` yields, in another order."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules


def hook_ids(modules: list[nn.Module]) -> list[Any]:
    """Return a value that changes with these modules' hooks, and with the global ones."""
    own = [
        (*each._forward_pre_hooks, *each._forward_hooks, *each._backward_pre_hooks, *each._backward_hooks)
        for each in modules
    ]
    return [*own, *map(id, global_hooks())]


def structure_of(modules: list[nn.Module]) -> list[tuple[Any, ...]]:
    """Return a weak reference to each module, beside what changes with its code, its weight's kind and its dropout."""
    return [
        (
            weakref.ref(module),
            type(module),
            type(module).forward,
            own.get("forward"),
            own.get("_old_forward"),
            own.get("processor"),
            "_compiled_call_impl" in own,
            type(own["_parameters"].get("weight")).__name__ in _PLAIN_WEIGHTS,
            isinstance(module, nn.Dropout) and module.p > 0,
        )
        for module in modules
        for own in (module.__dict__,)
    ]


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the forward's parameters that can be passed by position."""
    if hasattr(type(module), "get_base_layer"):  # a LoRA layer
        module = module.get_base_layer()  # type: ignore[operator]
    signatures = (inspect.signature(c.forward) for c in type(module).__mro__ if "forward" in vars(c))  # type: ignore[attr-defined]
    for signature in signatures:  # a subclass may only pass *args on
        names = [name for name, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
        if names:
            return tuple(names)
    return ()


def inner_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a wrapper of DDP's, FSDP1's or `torch.compile`'s, which only passes its calls on."""
    if isinstance(module, DistributedDataParallel):
        return module.module
    return module._modules.get("_orig_mod") or module._modules.get("_fsdp_wrapped_module")


def module_of(function: Callable[..., Any]) -> str:
    """Return the name of the Python module that defines it."""
    return getattr(function.func if isinstance(function, partial) else function, "__module__", None) or ""


def own_weights(module: nn.Module, with_buffers: bool) -> dict[str, Tensor]:
    """Return the parameters and buffers that this very module puts in a state dict."""
    found = {**module._parameters, **module._buffers} if with_buffers else module._parameters
    return {name: x for name, x in found.items() if x is not None and name not in module._non_persistent_buffers_set}


def has_packed_state(module: nn.Module) -> bool:
    """Return whether its state dict may have more than its parameters and buffers, as a quantized layer's does."""
    return type(module)._save_to_state_dict is not nn.Module._save_to_state_dict


def packed_state(module: nn.Module) -> list[Any]:
    """Return those further entries."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return [value for name, value in state.items() if name not in module._parameters and name not in module._buffers]


def all_tensors(modules: list[nn.Module]) -> list[Tensor]:
    """Return these very modules' parameters and buffers, quickly."""
    return [
        x
        for module in modules
        for table in (module._parameters, module._buffers)
        for x in table.values()
        if x is not None
    ]


def versions(tensors: list[Tensor]) -> int:
    """Return a number that grows with every write to one of them, except through `.data` or in inference mode."""
    return sum([x._version for x in tensors if not x.is_inference()])


# Autograd


@AUTOGRAD.guard
def after_backward(computed: Callable[[], None], finish: Callable[[], None], release: Callable[[], None]) -> None:
    """Set three callbacks for the present backward.

    Args:
        computed: Runs when its last node has, before DDP waits for its buckets.
        finish: Runs after DDP and FSDP have written `.grad`.
        release: Runs when autograd lets go of the backward, also after an error.
    """
    queue = Variable._execution_engine.queue_callback

    def requeue() -> None:
        computed()
        queue(finish)  # DDP and FSDP write `.grad` in callbacks of their own, and this puts ours after them all

    weakref.finalize(requeue, release).atexit = False
    queue(requeue)


def is_partial_backward() -> bool:
    """Return whether this is `torch.autograd.grad`, or a backward with `inputs=`."""
    return not torch.autograd._is_checkpoint_valid()


def number_of(node: Any) -> int:
    """Return the number that names an autograd node of this thread."""
    return node._sequence_nr()


def running_node() -> Any:
    """Return the autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _accumulator(parameter: Tensor) -> Any:
    """Return its node. Under a dispatch mode, an op runs with autograd switched off."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        return get_gradient_edge(parameter).node


def will_accumulate(parameter: Tensor) -> bool:
    """Return whether the present backward reaches it. Inside a reentrant checkpoint, another backward does."""
    return torch._C._will_engine_execute_node(_accumulator(parameter))


def has_gradient_hooks(parameter: Tensor, on_node: bool) -> bool:
    """Return whether its hooks, or with `on_node` its node's, read its gradient during a backward."""
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return True
    if not on_node:
        return False
    with _accumulator(parameter).register_hook(print) as probe:
        return len(probe.hooks_dict_ref() or ()) > 1


def register_first_hook(parameter: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    handle = parameter.register_hook(hook)
    hooks: Any = parameter._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)  # autograd reads the order of insertion, and ignores `move_to_end`
    return handle


@CHECKPOINTS.guard
def around_torchs_checkpoints(patches: Patches, reentrant: Callable[..., Any], recomputed: Callable[..., Any]) -> None:
    """Reach `torch.utils.checkpoint.checkpoint` under any name that it was imported by.

    A reentrant one becomes `reentrant(checkpoint, function, *args)`. For the other kind, `recomputed(function, args,
    kwargs)` returns those three for the recomputation.
    """
    module: Any = torch.utils.checkpoint
    leading = len(inspect.signature(module._checkpoint_without_reentrant_generator).parameters) - 3

    def generator(stock: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, inputs, kwargs = recomputed(function, args[leading:], kwargs)
        return stock(function, *args[:leading], *inputs, **kwargs)

    def apply(kind: Any, function: Any, preserve: bool, *args: Any) -> Any:
        stock = super(module.CheckpointFunction, kind).apply
        return reentrant(lambda function, *args: stock(function, preserve, *args), function, *args)

    patches.wrap(module, "_checkpoint_without_reentrant_generator", generator)
    patches.set(module.CheckpointFunction, "apply", classmethod(apply))


# DDP


@AUTOGRAD.guard
def around_ddp_forwards(patches: Patches, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Make every DDP call `before(ddp)` and `after(ddp)` around its forward, also the one behind `replicate`."""

    def pre_forward(stock: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        untraced(ddp)
        return stock(ddp, *args, **kwargs)

    def post_forward(stock: Callable[..., Any], ddp: Any, output: Any) -> Any:
        after(ddp)
        return stock(ddp, output)

    untraced = torch.compiler.disable(before)
    patches.wrap(DistributedDataParallel, "_pre_forward", pre_forward)
    patches.wrap(DistributedDataParallel, "_post_forward", torch.compiler.disable(post_forward))


def ddp_parameters(ddp: Any) -> list[Tensor]:
    AUTOGRAD.require_on(ddp, "_module_parameters", "_comm_hooks")
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def add_ddp_hook(ddp: Any, state: object, hook: Callable[..., Any]) -> bool:
    """Return False if it has a communication hook already."""
    if ddp._comm_hooks:
        return False
    try:
        ddp.register_comm_hook(state, hook)
    except RuntimeError:  # a built-in one
        return False
    return True


def ignored_by_ddp(module: nn.Module) -> Any:
    """Return the names of the weights that are declared to be each rank's own."""
    return vars(module).get("_ddp_params_and_buffers_to_ignore", ())


# FSDP


def is_fsdp1_imported() -> bool:
    return _FSDP1 in sys.modules


@FSDP1.guard
def after_fsdp1_forwards(patches: Patches, callback: Callable[[nn.Module, set[int]], None]) -> None:
    """Make every FSDP1 wrapper pass itself and its ranks when its forward ends. A hybrid is taken to span all."""

    def post_forward(stock: Callable[..., Any], wrapper: Any, *args: Any) -> Any:
        if "HYBRID" not in wrapper.sharding_strategy.name:
            callback(wrapper, set(dist.get_process_group_ranks(wrapper.process_group)))
        return stock(wrapper, *args)

    patches.wrap(sys.modules[_FSDP1], "_post_forward", torch.compiler.disable(post_forward))


def is_in_fsdp1(parameter: Tensor) -> bool:
    """Return whether FSDP1 owns it. During a forward, FSDP1's modules hold views of one flat parameter."""
    owner = parameter if parameter._base is None else parameter._base
    return hasattr(parameter, "_fsdp_flattened") or hasattr(owner, "_is_flat_param")


def is_fsdp_managed(module: nn.Module) -> bool:
    if type(module).__name__.startswith("FSDP") and _is_fully_sharded(module):
        FSDP.require_on(module, "_is_fsdp_managed_module")  # or FSDP would go unnoticed
    return module.__dict__.get("_is_fsdp_managed_module", False)


def _is_fully_sharded(module: nn.Module) -> bool:
    is_wrapped = isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))
    return is_wrapped and any(hasattr(weight, "device_mesh") for weight in module.parameters())


def fsdp_groups(modules: set[nn.Module]) -> list[Any]:
    """Return FSDP2's groups that hold a parameter of these modules. A wrapper around them may own one."""
    FSDP.require()
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    groups: list[Any] = []
    for state in map(_get_module_state, list(_module_state_mapping)):
        if isinstance(state, FSDPState):
            groups += _groups_of(state)
    return [group for group in groups if any(p._module_info.module in modules for p in group.fsdp_params)]


def _groups_of(state: Any) -> list[Any]:
    """Return an FSDP state's parameter groups. Their private fields have no importable names, so check them here."""
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:  # torch 2.9 has one at most
        FSDP.require_on(state, "_fsdp_param_group")
        groups = [state._fsdp_param_group] if state._fsdp_param_group else []
    for group in groups:
        FSDP.require_on(group, "fsdp_params", "reduce_grads", "mesh_info", "_all_reduce_hook")
        for parameter in group.fsdp_params[:1]:
            FSDP.require_on(parameter, "_module_info", "sharded_param")
            if not _autograd_accumulates(parameter):
                FSDP.require_on(parameter, "accumulate_unsharded_grad_if_needed", "to_accumulated_grad_if_needed")
    return groups


def fsdp_parameters(group: Any) -> list[tuple[Tensor, Tensor]]:
    """Return each parameter as its module holds it now, and this rank's shard of it."""
    return [(getattr(p._module_info.module, p._module_info.param_name), p.sharded_param) for p in group.fsdp_params]


def fsdp_unsharded_parameters(group: Any) -> list[Tensor]:
    return [parameter.unsharded_param for parameter in _trainable(group)]


def fsdp_ranks(group: Any) -> set[int]:
    return set(group.mesh_info.mesh.mesh.flatten().tolist())


def is_joined(group: Any) -> bool:
    return "post_backward" in vars(group)


def before_fsdp_gathers(group: Any, patches: Patches, callback: Callable[[], None]) -> None:
    """Make `callback()` run before this group's parameters are gathered. A second call changes nothing."""

    def unshard(gather: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not group.is_unsharded:
            callback()
        gather(*args, **kwargs)

    if "unshard" not in vars(group):
        patches.wrap(group, "unshard", unshard)


def before_fsdp_reduces(group: Any, patches: Patches, callback: Callable[[Any], None]) -> None:
    """Make `callback(group)` run before this group's gradients are reduced."""

    def post_backward(reduce: Callable[..., None], *args: Any) -> None:
        if group.reduce_grads:
            callback(group)
        reduce(*args)

    patches.wrap(group, "post_backward", post_backward)


def after_fsdp_reduces(group: Any, patches: Patches, callback: Callable[[Tensor], None]) -> None:
    """Make `callback` change this rank's reduced shard, before any hook from `set_all_reduce_hook` does."""
    if getattr(group._all_reduce_hook, "func", None) is not _call_each:
        patches.set(group, "_all_reduce_hook", partial(_call_each, [callback, *filter(None, [group._all_reduce_hook])]))


def _call_each(hooks: list[Callable[[Tensor], None]], shard: Tensor) -> None:
    for hook in hooks:
        hook(shard)


def around_fsdp_inputs(group: Any, patches: Patches, unwrap: Any) -> None:
    """Unwrap sharded tensors for the autograd function on a module's inputs, by which FSDP frees it after backward."""

    def register_unwrapped(register: Callable[..., Any], *inputs: Any) -> Any:
        plain, wrap = unwrap(inputs)
        return wrap(register(*plain))

    patches.wrap(group, "_register_post_backward_hook", register_unwrapped)


def fsdp_has_gradients(group: Any) -> list[bool]:
    """Return whether each of the group's trainable parameters has a gradient."""
    return [_has_accumulated(p) or p.unsharded_param.grad is not None for p in _trainable(group)]


def fsdp_add_zero_gradients(group: Any, wanted: list[bool]) -> None:
    for parameter, is_wanted in zip(_trainable(group), wanted, strict=True):
        if is_wanted:
            weight = parameter.unsharded_param
            weight.grad = torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))  # torch 2.9 has none


def fsdp_unify_gradient_dtypes(group: Any) -> None:
    """Give the group's gradients one dtype. FSDP widens only those that an earlier micro-batch reached."""
    if any(map(_has_accumulated, group.fsdp_params)):
        for parameter in _trainable(group):
            parameter.accumulate_unsharded_grad_if_needed()
            parameter.to_accumulated_grad_if_needed()


def fsdp_process_groups(group: Any) -> list[dist.ProcessGroup]:
    found = (getattr(group.mesh_info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [each for each in found if each is not None and each.size() > 1]


def _autograd_accumulates(parameter: Any) -> bool:
    """Return whether FSDP leaves a wider gradient in `.grad`, as later releases do, and not in a tensor of its own."""
    return hasattr(type(parameter), "unsharded_grad_dtype")


def _has_accumulated(parameter: Any) -> bool:
    return not _autograd_accumulates(parameter) and parameter.unsharded_accumulated_grad is not None


def _trainable(group: Any) -> list[Any]:
    """Return the group's trainable parameters: none if it has never run, since they are then not unsharded."""
    return [p for p in group.fsdp_params if hasattr(p, "unsharded_param") and p.sharded_param.requires_grad]
