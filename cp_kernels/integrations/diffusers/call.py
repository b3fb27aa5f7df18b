"""One call of a diffusers model: where its tokens are split and gathered."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves, tree_map_only
from cp_kernels.integrations.diffusers.plan import CpPlan
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.model.call import Arguments, ShardedCall
from cp_kernels.model.compat import is_compiled
from cp_kernels.model.state import THREAD, Parallelism, running
from cp_kernels.runtime.adjoints import scale_gradient
from cp_kernels.sharded_tensor import Domain, Wrapper, own_share, whole
from cp_kernels.sharded_tensor.compat import without_compiler
from cp_kernels.sharded_tensor.custom_functions import gather_for_custom_functions
from cp_kernels.sharded_tensor.rules.flex import split_flex_attention

_EAGER = (
    "it runs on sharded tensors, which torch.compile cannot trace. Only a model that follows its built-in plan, with "
    "diffusers' processors and no cache that decides from values, is compiled"
)


@dataclass(eq=False)
class Context:
    """What the hooks of one model share."""

    parallelism: Parallelism
    plan: CpPlan
    domain: Domain
    names: tuple[str, ...]  # of the forward's positional arguments
    adds_losses: bool  # as in diffusers, the losses that the ranks make of their shards of the output add up

    @property
    def call(self) -> "ModelCall | None":
        return running(self.parallelism)

    def sharded_call(self) -> "ModelCall | None":
        """The call in progress, or None if each rank runs the whole sequence."""
        call, parallelism = self.call, self.parallelism
        if call is None and parallelism.active and parallelism.transient.is_connected and not self._may_run_whole():
            raise RuntimeError(
                "part of a parallel model ran outside a call of the model. Call model(...) rather than "
                "model.forward(...) or a block, and checkpoint with enable_gradient_checkpointing or checkpoint_wrapper"
            )
        return call if call is not None and call.sharded else None

    def _may_run_whole(self) -> bool:
        """With no plan, a part that is called by itself is exact on each rank, unless gradients are to be summed."""
        return self.plan.is_empty and (self.parallelism.grad_reduction == "mean" or not torch.is_grad_enabled())


class ModelCall(ShardedCall):
    """A call on plain tensors of this rank's tokens. Every field is the same on all ranks."""

    tracked = False

    def __init__(self, context: Context, root: nn.Module, sharded: bool, split_inputs: Any) -> None:
        super().__init__(context.parallelism, root, sharded)
        self.context, self._split_inputs = context, split_inputs
        self.shapes: tuple[Any, ...] = ()  # of the model's inputs
        # An empty tensor as long as each sequence split so far. A compiled block would be recompiled for each int.
        self._length_carriers: dict[str, Tensor] = {}
        self.has_text_mask = False  # the plan's `text_mask` was given

    def compared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        names = self.context.names
        return dict(zip(names[: len(args)], args[: len(names)], strict=True)) | kwargs

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not self.sharded:
            return args, kwargs
        inputs, known = self.compared(args, kwargs), self.context.plan.known
        self.shapes = tuple([x.shape for x in tree_leaves(inputs) if isinstance(x, Tensor)])
        self.has_text_mask = inputs.get(known.text_mask or "") is not None
        if not self.tracked:
            for name in known.refused:
                if inputs.get(name) or module.config.get(name):
                    raise ValueError(
                        f"{name} picks tokens by their place in the whole sequence, so it cannot be exact on a shard. "
                        "Leave it off, or call the model inside cp_kernels.unsharded(model)"
                    )
            self.use_own_stream(module)
        if torch.compiler.is_compiling():
            zero = self.zero
            args, kwargs = tree_map_only(Tensor, lambda x: x + zero if x.is_floating_point() else x, (args, kwargs))
        return self._split_inputs(module, args, kwargs)

    def leave(self, module: nn.Module, output: Any) -> Any:
        return output

    def final_output(self, x: Tensor) -> Tensor:
        if self.context.plan.gives_whole_outputs:
            return super().final_output(x)
        if self.context.adds_losses and x.requires_grad:
            x = scale_gradient(x, self.parallelism.grid.world)
        return self.watch(x)

    def measure(self, name: str, x: Tensor, dim: int) -> None:
        self._length_carriers[name] = torch.empty(x.shape[dim], 0, device=x.device)

    def tokens(self, sequences: tuple[str, ...]) -> LocalTokens:
        lengths = tuple([self._length_carriers[name].shape[0] for name in sequences])
        return LocalTokens(lengths, self.parallelism.layer_grid)


class TrackedCall(ModelCall):
    """A call on sharded tensors. Their dropout derives each rank's mask itself, so it stays on the shared stream."""

    tracked = True
    _eager: ExitStack | None = None

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._begin(args, kwargs, torch.compiler.is_compiling())

    @torch.compiler.disable(reason=_EAGER)
    def _begin(self, args: Any, kwargs: Any, compiling: bool) -> Arguments:
        parallelism = self.parallelism
        if compiling or any(is_compiled(module) for module in self.root.modules() if module is not self.root):
            warnings.warn(f"{type(self.root).__name__} is not compiled: {_EAGER}", stacklevel=1)
        # Attention reads a mask's strides, and those of an input may differ between the ranks.
        if any(isinstance(x, Tensor) and _repeats_a_row(x) for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, lambda x: x.contiguous() if _repeats_a_row(x) else x, (args, kwargs))
        arguments = super().begin(args, kwargs)
        self.domain = domain = self.context.domain
        domain.grid, domain.options = parallelism.layer_grid, parallelism.options
        domain.grad_reduction, domain.training = parallelism.grad_reduction, torch.is_grad_enabled()
        gather_for_custom_functions(parallelism)
        split_flex_attention(parallelism, _tracked_domain)
        self._eager = ExitStack()
        self._eager.enter_context(without_compiler())
        return arguments

    @torch.compiler.disable(reason=_EAGER)
    def leave(self, module: nn.Module, output: Any) -> Any:
        return tree_map_only(Wrapper, whole if self.context.plan.gives_whole_outputs else own_share, output)

    @torch.compiler.disable(reason=_EAGER)
    def close(self) -> None:
        if self._eager is not None:
            self._eager.close()


def _tracked_domain() -> Domain | None:
    call = THREAD.running.call
    return call.domain if isinstance(call, TrackedCall) else None


def _repeats_a_row(x: Tensor) -> bool:
    return x.ndim > 1 and x.shape[-2] > 1 and x.stride(-2) == 0
