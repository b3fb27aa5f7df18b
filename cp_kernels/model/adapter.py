"""Connecting a host's model to `ShardedCall`: the adapter's questions, and the hooks that ask them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from cp_kernels import patches
from cp_kernels.compat import assume_constant_result
from cp_kernels.model import checkpoints, compat, compiled_blocks, known, tiled_mlp
from cp_kernels.model.blocks import repeated_blocks
from cp_kernels.model.call import Arguments, ShardedCall, abandon
from cp_kernels.model.data_parallel import compat as data_parallel_compat
from cp_kernels.model.gather_log import GatherLog
from cp_kernels.model.state import ATTRIBUTE, THREAD, Parallelism, parallelism_of, running
from cp_kernels.patches import Patches, Ref
from cp_kernels.sharded_tensor import Domain
from cp_kernels.sharded_tensor.custom_functions import gather_for_custom_functions
from cp_kernels.sharded_tensor.rules.flex import split_flex_attention


class Adapter:
    """What a host knows about one of its models. It is copied with the model, and runs no collective."""

    package = ""  # the host's
    advice = ""  # for ranks that were given different inputs
    methods: tuple[str, ...] = ()  # beside `forward`, those of the model that start a call
    keeps_random_state = False  # a call draws from the user's generators, as the stock model's does, if they agree

    def entries(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules at which tokens enter and leave. A call may start at any of them."""
        return [model]

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedCall:
        raise NotImplementedError

    def place(self, model: nn.Module, placed: Patches) -> None:
        """Put the hooks inside the model. They are undone and placed again when its modules change."""

    def place_around_hooks(self, model: nn.Module, touched: set[nn.Module], placed: Patches) -> None:
        """The same for hooks that depend on `find_touched`, and are placed again when others' hooks change too."""

    def uses_sharded_tensors(self) -> bool:
        """Whether a call may, with the hooks as they are placed now."""
        return True

    def remove(self, model: nn.Module) -> None:
        """Undo any change that is not one of the model's `Patches`."""

    def verified_with(self, model: nn.Module) -> dict[str, Any]:
        """Return the arguments with which `verify` calls `model`, which may be a wrapper, by default."""
        return {}

    def as_stock(self, model: nn.Module, patches: Patches) -> None:
        """Until `patches` are undone, make an unsharded call attend as the model did before it was parallelized."""

    def is_known(self, module: nn.Module) -> bool:
        """Whether the module's own forward may run on plain tensors of a rank's tokens."""
        return known.is_known_layer(module, self.package)

    def is_known_hook(self, hook: Callable[..., Any]) -> bool:
        return known.is_known_code(hook, self.package)

    def find_touched(self, model: nn.Module) -> set[nn.Module]:
        """Return the modules whose forward may run unknown code: its own, a child's, or a child's hook."""
        touched: set[nn.Module] = set()
        has_global_hooks, entries = not all(map(self.is_known_hook, compat.global_hooks())), self.entries(model)
        in_blocks = {part for block in repeated_blocks(model) for part in block.modules()}

        def visit(module: nn.Module) -> bool:
            """Return whether the module or its hooks are unknown. An entry's hooks run outside the split."""
            is_known = self.is_known(module) and not (module in in_blocks and self.mixes_tokens(module))
            if any([visit(child) for child in module.children()]) or not is_known or has_global_hooks:  # noqa: C419
                touched.add(module)
            hooks = () if module in entries else compat.hooks_on(module)
            return module in touched or not all(map(self.is_known_hook, hooks))

        visit(model)
        return touched

    def mixes_tokens(self, module: nn.Module) -> bool:
        """For a layer inside a repeated block, where a user may have put it."""
        return known.mixes_tokens(module)


def attach(model: nn.Module, parallelism: Parallelism, adapter: Adapter) -> None:
    """Make each call of the model a `ShardedCall`."""
    compat.MODULES.require()
    data_parallel_compat.IGNORED.require()
    parallelism.model, parallelism.adapter = Ref(model), adapter
    parallelism.patches.set(model, ATTRIBUTE, parallelism)
    entries = adapter.entries(model)
    for module in entries:
        hooks = _Hooks(parallelism, module)
        compat.around_calls(module, parallelism.patches, hooks.guard)
        parallelism.patches.add_hooks(*hooks.register(module))
        if module is entries[-1]:
            compat.around_forward(module, parallelism.patches, hooks.forward)
            for name in adapter.methods:
                if hasattr(module, name):
                    compat.around_method(module, name, parallelism.patches, hooks.forward)
    follow(parallelism, model)


def detach(model: nn.Module) -> None:
    """Undo `attach`, if it was done."""
    if (parallelism := parallelism_of(model)) is not None:
        for placed in (parallelism.around_hooks, parallelism.placed, parallelism.patches):
            placed.undo()
        parallelism.adapter.remove(model)
        parallelism.transient.structure = []
        patches.release(parallelism)


def follow(parallelism: Parallelism, model: nn.Module) -> None:
    """Keep the hooks in step with the model: its adapters, processors, checkpointing and others' hooks."""
    transient, modules = parallelism.transient, compat.all_modules(model)
    checkpoints.place(modules, parallelism)
    is_rebuilt = transient.structure != compat.structure_of(modules)
    if is_rebuilt or transient.hooks != compat.hook_ids(modules):
        _place(parallelism, model, modules, is_rebuilt)
        transient.structure, transient.hooks = compat.structure_of(modules), compat.hook_ids(modules)
    if parallelism.adapter.uses_sharded_tensors():  # these reach code that `__torch_function__` does not
        gather_for_custom_functions(parallelism)
        checkpoints.follow_torchs(parallelism)
        split_flex_attention(parallelism, _tracked_domain)


def _tracked_domain() -> Domain | None:
    call = THREAD.running.call
    return call.domain if call is not None and call.sharded and call.tracked else None


def _place(parallelism: Parallelism, model: nn.Module, modules: list[nn.Module], is_rebuilt: bool) -> None:
    transient, adapter = parallelism.transient, parallelism.adapter
    parallelism.around_hooks.undo()
    if is_rebuilt:
        parallelism.placed.undo()
        adapter.place(model, parallelism.placed)
        paths = {module: path for path, module in model.named_modules()}
        transient.paths = [paths[module] for module in modules]
        parallelism.domain.on_gather = GatherLog(parallelism)
    touched = adapter.find_touched(model)
    transient.is_stock = not touched
    if parallelism.tiled_mlp:
        tiled_mlp.place(model, adapter, parallelism.around_hooks)
    adapter.place_around_hooks(model, touched, parallelism.around_hooks)
    compiled_blocks.place(modules, parallelism, parallelism.around_hooks)


class _Hooks:
    """On one of the adapter's entries. The compiler runs a constant method on the real model, and does not trace it."""

    def __init__(self, parallelism: Parallelism, module: nn.Module) -> None:
        self._parallelism, self._module = parallelism, Ref(module)

    def register(self, module: nn.Module) -> list[RemovableHandle]:
        self._handles = [
            module.register_forward_pre_hook(self.enter, with_kwargs=True),
            module.register_forward_hook(self.leave),
        ]
        return self._handles

    def guard(self, call_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around the module's hooks and forward. A hook would not see a KeyboardInterrupt."""
        outer, module = THREAD.running.call, self._module()
        id(module)  # makes the compiler trace each model anew, so that the constant methods run for it on all ranks
        self._make_innermost()
        if not self._starts_call(module):
            return call_module(module, *args, **kwargs)
        begun = -1 if torch.compiler.is_compiling() else self._parallelism.transient.calls
        try:
            return call_module(module, *args, **kwargs)
        except BaseException as error:
            abandon(self._parallelism, outer, error, has_begun=begun != self._parallelism.transient.calls)
            raise

    def forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around the module's forward or one of the adapter's `methods`, which a caller may reach without its hooks."""
        module, call = self._module(), running(self._parallelism)
        if not self._is_attached() or (call is not None and any([module is each for each in call.entered])):  # noqa: C419
            return stock(*args, **kwargs)

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.enter(module, args, kwargs)
            return self.leave(module, args, stock(*args, **kwargs))

        return self.guard(call_module, *args, **kwargs)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        parallelism = self._parallelism
        if self._starts_call(module):
            self._follow()
            sharded = parallelism.active and parallelism.connect()
            args, kwargs = parallelism.adapter.start(module, sharded, args, kwargs).begin(args, kwargs)
        call = THREAD.running.call
        call.entered = (*call.entered, module)
        return call.enter(module, args, kwargs)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call = THREAD.running.call
        call.entered = call.entered[:-1]
        output = call.leave(module, output)
        return call.finish(output) if module is call.root else output

    def _starts_call(self, module: nn.Module | None) -> bool:
        call = running(self._parallelism)
        return call is None or call.root is module

    @assume_constant_result
    def _is_attached(self) -> bool:
        """Another library may have wrapped our forward, which then outlives `detach`."""
        return bool(self._parallelism.patches)

    @assume_constant_result
    def _make_innermost(self) -> None:
        """Others' hooks then see the module from outside. FSDP's must see the outputs that backward starts from."""
        compat.make_innermost(self._module(), *self._handles)

    @assume_constant_result
    def _follow(self) -> None:
        if self._parallelism.model() is None:  # a user may keep only a part, such as a decoder
            self._parallelism.model = self._module
        model = self._parallelism.model()
        assert model is not None, "it is running"
        follow(self._parallelism, model)
