"""Making a checkpoint's recomputation run inside the call that made the checkpoint, which has ended by then."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cp_kernels.model.state import THREAD, Parallelism, parallelism_of, running
from cp_kernels.sharded_tensor import Domain, unwrap
from cp_kernels.sharded_tensor.compat import without_compiler

FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")  # Hugging Face's models', and checkpoint_wrapper's


def place(modules: list[nn.Module], parallelism: Parallelism) -> None:
    for module in modules:
        for name in FUNCTIONS:
            if (function := vars(module).get(name)) is not None and not isinstance(function, Checkpoint):
                parallelism.patches.set(module, name, Checkpoint(parallelism, function))


class Checkpoint:
    """Stands in for a module's checkpoint function."""

    def __init__(self, parallelism: Parallelism, function: Callable[..., Any]) -> None:
        self._parallelism, self._function = parallelism, function

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := running(self._parallelism)) is None:
            return self._function(module, *args, **kwargs)
        if call.domain is None:
            return self._function(_Replay(module, call), *args, **kwargs)
        # A checkpoint saves, offloads or detaches its inputs below the level at which sharded tensors work.
        (args, kwargs), wrap_inputs = unwrap((args, kwargs))
        inner = _Rewrapped(module, call.domain, wrap_inputs)
        outputs = self._function(_Replay(inner, call), *args, **kwargs)
        return inner.wrap_outputs(outputs)


class _StandIn:
    """For a module, at which a user's checkpoint function may look."""

    _module: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Replay(_StandIn):
    def __init__(self, module: Any, call: Any) -> None:
        self._module, self._call = module, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = THREAD.running.call
        if current is self._call:
            return self._module(*args, **kwargs)
        parallelism = self._call.parallelism
        if (model := parallelism.model()) is not None and parallelism_of(model) is not parallelism:
            raise RuntimeError('the model left "cp_triton" between forward and backward; switch after the backward')
        THREAD.running.call = self._call
        try:
            return self._module(*args, **kwargs)
        finally:
            THREAD.running.call = current


class _Rewrapped(_StandIn):
    """It takes and gives plain tensors, and runs the module on sharded ones."""

    def __init__(self, module: Any, domain: Domain, wrap_inputs: Callable[[Any], Any]) -> None:
        self._module, self._domain, self._wrap_inputs = module, domain, wrap_inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._wrap_inputs((args, kwargs))
        # A reentrant checkpoint first runs inside an autograd function, and gets its gradients from a second run.
        training, self._domain.training = self._domain.training, torch.is_grad_enabled()
        try:
            with without_compiler():  # a recomputation comes after the model's call
                outputs, self.wrap_outputs = unwrap(self._module(*args, **kwargs))
        finally:
            self._domain.training = training
        return outputs
