"""The sharded tensor's use of torch's private API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, overrides
from torch.autograd import Function

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi, names_in

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FEATURE, _INSTEAD = "sharded tensors", "call the model inside cp_kernels.unsharded"

SUBCLASS = PrivateApi(
    "torch",
    _FEATURE,
    (
        "torch:Tensor._make_wrapper_subclass",
        *names_in("torch._C", "DisableTorchFunctionSubclass", "_is_fwd_grad_enabled"),
        *names_in("torch.autograd.function", "BackwardCFunction", "_SingleLevelFunction"),
        "torch._subclasses.fake_tensor:FakeTensor",
        "torch._guards:TracingContext.try_get",
    ),
    _INSTEAD,
)
ALIASES = PrivateApi("torch", "telling a view from a copy in a parallel model", ("torch._C:_is_alias_of",), _INSTEAD)
_FRAMES = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
SKIPPING = PrivateApi(
    "torch",
    "compiling a model on sharded tensors",
    names_in("torch._C", *(f"_dynamo.eval_frame.{name}" for name in _FRAMES)),
    "leave torch.compile off",
)
FUNCTION_MODES = PrivateApi(
    "torch",
    'the "cp_triton" backend of diffusers',
    (
        "torch._C:_is_torch_function_mode_enabled",
        "torch.utils._device:DeviceContext",
        *names_in("torch.overrides", "_get_current_function_mode_stack", "_pop_mode", "_push_mode"),
    ),
)

shares_memory = ALIASES.lookup("torch._C:_is_alias_of")
make_wrapper = SUBCLASS.lookup("torch:Tensor._make_wrapper_subclass")
without_subclasses = SUBCLASS.lookup("torch._C:DisableTorchFunctionSubclass")
# Only a custom function's forward and inference mode turn forward-mode derivatives off.
has_forward_derivatives = SUBCLASS.lookup("torch._C:_is_fwd_grad_enabled")
_FakeTensor = SUBCLASS.lookup("torch._subclasses.fake_tensor:FakeTensor")
FunctionNode = SUBCLASS.lookup("torch.autograd.function:BackwardCFunction")
_DeviceContext = FUNCTION_MODES.lookup("torch.utils._device:DeviceContext")


@SUBCLASS.guard
def wrap_function_apply(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Make `Function.apply` call `wrapper(function, apply, args, kwargs)`.

    Before torch 2.16 it ends in `super().apply`, so this reaches an alias such as `norm = Norm.apply` too.
    """
    stock = vars(Function)["apply"]
    is_builtin = not isinstance(stock, classmethod)
    owner: Any = Function if is_builtin else torch.autograd.function._SingleLevelFunction

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        inner = stock.__get__(None, function) if is_builtin else super(owner, function).apply
        return wrapper(function, inner, args, kwargs)

    patches.set(owner, "apply", classmethod(apply))


def never_traced(function: _Function) -> _Function:
    """Make Dynamo leave the function and all that it calls alone. `torch.compiler.disable` would add a call."""
    if SKIPPING.why_not() is None:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def allow_in_graph(function: Callable[..., Any]) -> None:
    SKIPPING.require()
    torch.compiler.allow_in_graph(function)


@SUBCLASS.guard
def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def is_fake(x: object) -> bool:
    return type(x) is _FakeTensor


def is_plain(x: object) -> bool:
    """Whether it is a tensor of no subclass, or stands for one while a graph is recorded."""
    return type(x) is Tensor or type(x) is _FakeTensor


def without_dispatch(function: Any) -> Any:
    """Return a copy of one of `torch.nn.functional`'s functions that runs its body on any tensors."""
    namespace = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@FUNCTION_MODES.guard
def has_function_modes() -> bool:
    """Other than the one that sets the default device."""
    if not (torch.compiler.is_compiling() or torch._C._is_torch_function_mode_enabled()):  # 2.9 cannot trace that
        return False
    return any(not isinstance(mode, _DeviceContext) for mode in overrides._get_current_function_mode_stack())


@FUNCTION_MODES.guard
@contextmanager
def below_other_modes(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """`mode` gets only the calls that the active modes pass on."""
    above = [overrides._pop_mode() for _ in overrides._get_current_function_mode_stack()][::-1]
    for each in (mode, *above):
        overrides._push_mode(each)
    try:
        yield
    finally:
        for _ in (mode, *above):
            overrides._pop_mode()
        for each in above:
            overrides._push_mode(each)
