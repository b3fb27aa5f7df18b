"""The state of one call of a model, and how a checkpoint's recomputation gets it back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.integrations.diffusers.plan import CpPlan
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.integrations.lost_sharding import KeyWatch
from cp_kernels.integrations.state import Parallelism
from cp_kernels.sharded_tensor import Domain, unwrap
from cp_kernels.sharded_tensor.compat import without_compiler


class _Running(threading.local):
    """The options of the model that this thread is in. Processors drop the parallel configuration for whole keys."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}


RUNNING = _Running()


@dataclass
class ModelCall:
    """Every field but the seed is the same on all ranks, so it can decide whether they communicate."""

    sharded: bool
    tracked: bool = False  # its shards are sharded tensors, where a trusted plan's are plain ones
    shapes: tuple[Any, ...] = ()  # of the model's inputs
    # An empty tensor as long as each sequence split so far. A compiled block would be recompiled for each int.
    length_carriers: dict[str, Tensor] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)  # how often each dropout has been passed
    has_text_mask: bool = False  # the plan's `text_mask` was given
    identity: Tensor | None = None  # of a sharded call, for its backward's check
    # For `dropout.py`, and left unset by compiled code.
    seed: int | None = None
    split_lengths: frozenset[int] = frozenset()

    def measure(self, name: str, x: Tensor, dim: int) -> None:
        self.length_carriers[name] = torch.empty(x.shape[dim], 0, device=x.device)

    def copy(self) -> "ModelCall":
        return replace(self, length_carriers=dict(self.length_carriers), visits=dict(self.visits))


@dataclass(eq=False)
class Context:
    """What the hooks of one model share."""

    parallelism: Parallelism
    plan: CpPlan
    domain: Domain
    call: ModelCall | None = None
    keys: KeyWatch = field(default_factory=KeyWatch)
    removed: bool = False
    outer_options: dict[str, Any] = field(default_factory=dict)  # `RUNNING`'s, before the call in progress

    @property
    def masks_only_text(self) -> bool:
        return self.call is not None and self.call.has_text_mask

    def sharded_call(self) -> ModelCall | None:
        """The call in progress, or None if each rank runs the whole sequence."""
        if self.call is None and self.parallelism.active and not self._may_run_whole():
            raise RuntimeError(
                "part of a parallel model ran outside a call of the model. Call model(...) rather than "
                "model.forward(...) or a block, and checkpoint with enable_gradient_checkpointing or checkpoint_wrapper"
            )
        return self.call if self.call is not None and self.call.sharded else None

    def _may_run_whole(self) -> bool:
        """With no plan, a part that is called by itself is exact on each rank, unless gradients are to be summed."""
        return self.plan.is_empty and (self.parallelism.grad_reduction == "mean" or not torch.is_grad_enabled())

    def tokens(self, call: ModelCall, sequences: tuple[str, ...]) -> LocalTokens:
        return LocalTokens(
            tuple([call.length_carriers[name].shape[0] for name in sequences]), self.parallelism.layer_grid
        )


@dataclass(eq=False)
class Checkpoint:
    """Stands in for a checkpoint function, whose recomputation may come after a call of another length."""

    context: Context
    function: Callable[..., Any]

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = self.context.call
        if call is None:
            return self.function(module, *args, **kwargs)
        if call.tracked:
            return self._on_plain_tensors(module, call, args, kwargs)
        return self.function(_Replay(module, self.context, call, call.copy()), *args, **kwargs)

    def _on_plain_tensors(self, module: nn.Module, call: ModelCall, args: Any, kwargs: Any) -> Any:
        """A checkpoint saves, offloads or detaches its inputs below the level at which sharded tensors work."""
        (args, kwargs), wrap_inputs = unwrap((args, kwargs))
        inner = _Rewrapped(module, self.context.domain, wrap_inputs)
        outputs = self.function(_Replay(inner, self.context, call, call.copy()), *args, **kwargs)
        return inner.wrap_outputs(outputs)


class _Rewrapped:
    """A module that takes and gives plain tensors, and works on sharded ones."""

    def __init__(self, module: nn.Module, domain: Domain, wrap_inputs: Callable[[Any], Any]) -> None:
        self._module, self._domain, self._wrap_inputs = module, domain, wrap_inputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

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


class _Replay:
    """A module that always runs in the state of the call that checkpointed it."""

    def __init__(self, module: Any, context: Context, call: ModelCall, start: ModelCall) -> None:
        self._replayed = module, context, call, start

    def __getattr__(self, name: str) -> Any:  # a user's checkpoint function may look at the module
        return getattr(self._replayed[0], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, context, call, start = self._replayed
        if context.call is call:
            return module(*args, **kwargs)
        if context.removed:
            raise RuntimeError('the model left "cp_triton" between forward and backward; switch after the backward')
        current, context.call = context.call, start.copy()
        outer_options, RUNNING.options = RUNNING.options, context.parallelism.options
        try:
            return module(*args, **kwargs)
        finally:
            context.call, RUNNING.options = current, outer_options
