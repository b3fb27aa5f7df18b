"""The private API of torch that a parallelized model's calls, hooks and weights rely on."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from cp_kernels.compat import assume_constant_result
from cp_kernels.patches import Patches, Ref
from cp_kernels.private_api import PrivateApi, names_in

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
    ),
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
