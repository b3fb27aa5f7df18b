"""Connecting a host's model to `ShardedCall`: the adapter's questions, and the hooks that ask them."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import nn

from cp_kernels import patches
from cp_kernels.compat import assume_constant_result
from cp_kernels.model import checkpoints, compat, streams
from cp_kernels.model.call import Arguments, ShardedCall, abandon
from cp_kernels.model.state import ATTRIBUTE, THREAD, Parallelism, parallelism_of, running
from cp_kernels.patches import Patches, Ref

# Their modules draw random numbers only for each token, and their hooks and patches draw none.
_KNOWN_PACKAGES = ("torch.", "cp_kernels.", "peft.", "accelerate.", "liger_kernel.", "bitsandbytes.", "deepspeed.")


class Adapter:
    """What a host knows about one of its models. It is copied with the model, and runs no collective."""

    package = ""  # the host's
    advice = ""  # for ranks that were given different inputs
    verified_with: tuple[tuple[str, Any], ...] = ()  # the arguments with which `verify` calls the model by default

    def entries(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules at which tokens enter and leave. A call may start at any of them."""
        return [model]

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedCall:
        raise NotImplementedError

    def place(self, model: nn.Module, placed: Patches) -> None:
        """Put the hooks inside the model. They are undone and placed again when its modules change."""

    def place_around_hooks(self, model: nn.Module, placed: Patches) -> None:
        """The same for hooks that depend on others' hooks, and are placed again when those change too."""

    def remove(self, model: nn.Module) -> None:
        """Undo any change that is not one of the model's `Patches`."""

    def can_read_weights(self, model: nn.Module) -> bool:
        return True

    def is_known(self, module: nn.Module) -> bool:
        """Whether each random number that the module's own forward draws belongs to one token."""
        forwards = [type(module).forward, *filter(None, [vars(module).get("forward")])]
        return isinstance(module, nn.Dropout) or all(map(self.is_known_code, forwards))

    def is_known_code(self, function: Callable[..., Any]) -> bool:
        packages = (*_KNOWN_PACKAGES, f"{self.package}.")
        if isinstance(function, partial):  # torch's `checkpoint`, say, may run anything
            return self.is_known_code(function.func) and not compat.module_of(function).startswith("torch.")
        # `functools.wraps` hides a wrapper's module, and a decorator's globals hide the function's.
        home = compat.module_of(function)
        return all(
            name.startswith(packages) for name in (home, getattr(function, "__globals__", {}).get("__name__", home))
        )


def attach(model: nn.Module, parallelism: Parallelism, adapter: Adapter) -> None:
    """Make each call of the model a `ShardedCall`."""
    compat.MODULES.require()
    parallelism.model, parallelism.adapter = Ref(model), adapter
    parallelism.patches.set(model, ATTRIBUTE, parallelism)
    for module in adapter.entries(model):
        hooks = _Hooks(parallelism, module)
        compat.around_calls(module, parallelism.patches, hooks.guard)
        parallelism.patches.add_hooks(
            module.register_forward_pre_hook(hooks.enter, with_kwargs=True),
            # Before FSDP's and DeepSpeed's hooks, which must see the outputs that backward will start from.
            module.register_forward_hook(hooks.leave, prepend=True),
        )
    follow(parallelism, model, compiling=True)


def detach(model: nn.Module) -> None:
    """Undo `attach`, if it was done."""
    if (parallelism := parallelism_of(model)) is not None:
        for placed in (parallelism.around_hooks, parallelism.placed, parallelism.patches):
            placed.undo()
        parallelism.adapter.remove(model)
        parallelism.transient.structure = []
        patches.release(parallelism)


def follow(parallelism: Parallelism, model: nn.Module, compiling: bool) -> None:
    """Keep the hooks in step with the model: its adapters, processors, checkpointing and others' hooks."""
    transient, modules = parallelism.transient, list(model.modules())
    checkpoints.place(modules, parallelism)
    if is_rebuilt := transient.structure != _structure(modules):
        parallelism.placed.undo()
        parallelism.adapter.place(model, parallelism.placed)
        transient.paths = [path for path, _ in model.named_modules()]
    starts_training = not (transient.has_scopes or compiling) and any(module.training for module in modules)
    if is_rebuilt or starts_training or transient.hooks != list(map(compat.hook_ids, modules)):
        adapter = parallelism.adapter
        parallelism.around_hooks.undo()
        hooks = (hook for module in modules for hook in compat.hooks_on(module))
        transient.is_stock = all(map(adapter.is_known, modules)) and all(map(adapter.is_known_code, hooks))
        adapter.place_around_hooks(model, parallelism.around_hooks)
        transient.has_scopes |= starts_training
        if transient.has_scopes and not transient.is_stock:
            streams.place_scopes(model, parallelism, parallelism.around_hooks)
        transient.structure, transient.hooks = _structure(modules), list(map(compat.hook_ids, modules))


def _structure(modules: list[nn.Module]) -> list[Any]:
    return [(ref(module), compat.own_parts(module)) for module in modules]


class _Hooks:
    """On one of the adapter's entries. The compiler runs a constant method on the real model, and does not trace it."""

    def __init__(self, parallelism: Parallelism, module: nn.Module) -> None:
        self._parallelism, self._module = parallelism, Ref(module)

    def guard(self, call_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around the module's hooks and forward. A hook would not see a KeyboardInterrupt."""
        outer, module = THREAD.running.call, self._module()
        if not self._starts_call(module):
            return call_module(module, *args, **kwargs)
        begun = -1 if torch.compiler.is_compiling() else self._parallelism.transient.calls
        try:
            return call_module(module, *args, **kwargs)
        except BaseException as error:
            abandon(self._parallelism, outer, error, has_begun=begun != self._parallelism.transient.calls)
            raise

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        id(module)  # makes the compiler trace each model anew, so that the constant methods run for it on all ranks
        parallelism = self._parallelism
        if self._starts_call(module):
            self._follow(torch.compiler.is_compiling())
            sharded = parallelism.active and parallelism.connect()
            args, kwargs = parallelism.adapter.start(module, sharded, args, kwargs).begin(args, kwargs)
        return THREAD.running.call.enter(module, args, kwargs)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call = THREAD.running.call
        output = call.leave(module, output)
        return call.finish(output) if module is call.root else output

    def _starts_call(self, module: nn.Module | None) -> bool:
        call = running(self._parallelism)
        return call is None or call.root is module

    @assume_constant_result
    def _follow(self, compiling: bool) -> None:
        if self._parallelism.model() is None:  # a user may keep only a part, such as a decoder
            self._parallelism.model = self._module
        model = self._parallelism.model()
        assert model is not None, "it is running"
        follow(self._parallelism, model, compiling)
