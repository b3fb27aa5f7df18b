"""Making a checkpoint's recomputation run inside the call that made the checkpoint, which has ended by then."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cp_kernels import patches
from cp_kernels.model.autograd import compat as autograd_compat
from cp_kernels.model.state import THREAD, Parallelism, parallelism_of, running
from cp_kernels.model.used import adopt_recomputed
from cp_kernels.sharded_tensor import Domain, unwrap

FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")  # Hugging Face's models', and checkpoint_wrapper's


def place(modules: list[nn.Module], parallelism: Parallelism) -> None:
    for module in modules:
        for name in FUNCTIONS:
            if (function := module.__dict__.get(name)) is not None and not isinstance(function, Checkpoint):
                parallelism.patches.set(module, name, Checkpoint(parallelism, function))


def follow_torchs(parallelism: Parallelism) -> None:
    """Also follow a call of `torch.utils.checkpoint.checkpoint` by the model's own code."""
    patches.install(_patch_torchs, parallelism)


def _patch_torchs(installed: patches.Patches) -> None:
    autograd_compat.around_torchs_checkpoints(installed, _reentrant, _recomputed)


def _reentrant(checkpoint: Callable[..., Any], module: Any, *args: Any) -> Any:
    call = THREAD.running.call
    is_ours = call is not None and call.sharded and not isinstance(module, _Replay)
    return _run(call, checkpoint, module, args, {}) if is_ours else checkpoint(module, *args)


def _recomputed(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    call = THREAD.running.call
    if call is None or not call.sharded or isinstance(module, _Replay):
        return module, args, kwargs
    (args, kwargs), wrap_inputs = unwrap((args, kwargs))
    return _Replay(_Rewrapped(module, call.domain, wrap_inputs), call), args, kwargs


class Checkpoint:
    """Stands in for a module's checkpoint function."""

    def __init__(self, parallelism: Parallelism, function: Callable[..., Any]) -> None:
        self._parallelism, self._function = parallelism, function

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := running(self._parallelism)) is None:
            return self._function(module, *args, **kwargs)
        return _run(call, self._function, module, args, kwargs)


def _run(call: Any, checkpoint: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (call.sharded and call.has_shards) or torch.compiler.is_compiling():
        return checkpoint(_Replay(module, call), *args, **kwargs)
    # A checkpoint saves, offloads or detaches its inputs below the level at which sharded tensors work.
    (args, kwargs), wrap_inputs = unwrap((args, kwargs))
    inner = _Rewrapped(module, call.domain, wrap_inputs)
    outputs = checkpoint(_Replay(inner, call), *args, **kwargs)
    return inner.wrap_outputs(outputs)


class _StandIn:
    """For a module, at which a user's checkpoint function may look."""

    _module: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Replay(_StandIn):
    def __init__(self, module: Any, call: Any) -> None:
        self._module, self._call, self._is_reentrant = module, call, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = THREAD.running.call
        if current is self._call:
            if not torch.compiler.is_compiling():
                self._is_reentrant = not torch.is_grad_enabled()
            return self._module(*args, **kwargs)
        parallelism, domain = self._call.parallelism, self._call.domain
        if (model := parallelism.model()) is not None and parallelism_of(model) is not parallelism:
            raise RuntimeError('the model left "cp_triton" between forward and backward; switch after the backward')
        THREAD.running.call, was_open, domain.is_open = self._call, domain.is_open, True
        try:
            outputs = self._module(*args, **kwargs)
        finally:
            THREAD.running.call, domain.is_open = current, was_open
        if self._is_reentrant:
            adopt_recomputed(parallelism, args, outputs)
        return outputs


class _Rewrapped(_StandIn):
    """It takes and gives plain tensors, and runs the module on sharded ones."""

    def __init__(self, module: Any, domain: Domain, wrap_inputs: Callable[[Any], Any]) -> None:
        self._module, self._domain, self._wrap_inputs = module, domain, wrap_inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._wrap_inputs((args, kwargs))
        # A reentrant checkpoint first runs inside an autograd function, and gets its gradients from a second run.
        training, self._domain.training = self._domain.training, torch.is_grad_enabled()
        try:
            outputs, self.wrap_outputs = unwrap(self._module(*args, **kwargs))
        finally:
            self._domain.training = training
        return outputs
