"""One call of a diffusers model: where its tokens are split and gathered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_leaves, tree_map_only
from cp_kernels.integrations.diffusers.plan import CpPlan
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.model.call import Arguments, ShardedCall
from cp_kernels.model.state import Parallelism, running
from cp_kernels.runtime.adjoints import scale_gradient
from cp_kernels.sharded_tensor import ShardedTensor, Wrapper
from cp_kernels.sharded_tensor.domain import domain_numbered
from cp_kernels.sharded_tensor.ownership import even
from cp_kernels.sharded_tensor.steps import step
from cp_kernels.sharded_tensor.tensor import cut


@dataclass(eq=False)
class Context:
    """What the hooks of one model share."""

    parallelism: Parallelism
    plan: CpPlan
    names: tuple[str, ...]  # of the forward's positional arguments
    adds_losses: bool  # as in diffusers, the losses that the ranks make of their shards of the output add up
    stock_backend: Any = None  # while `verify` runs the model as it was

    @property
    def call(self) -> "ModelCall | None":
        return running(self.parallelism)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names[: len(args)], args[: len(self.names)], strict=True)) | kwargs

    def sharded_call(self) -> "ModelCall | None":
        """The call in progress, or None if each rank runs the whole sequence."""
        call, parallelism = self.call, self.parallelism
        if call is None and parallelism.active and parallelism.transient.is_connected and not self._may_run_whole():
            raise RuntimeError(
                "part of a parallel model ran outside a call of the model. Call model(...) rather than "
                "one of its blocks, and checkpoint with enable_gradient_checkpointing or checkpoint_wrapper"
            )
        return call if call is not None and call.sharded else None

    def _may_run_whole(self) -> bool:
        """With no plan, a part that is called by itself is exact on each rank, unless gradients are to be summed."""
        return self.plan.is_empty and (self.parallelism.grad_reduction == "mean" or not torch.is_grad_enabled())


class ModelCall(ShardedCall):
    """Every field is the same on all ranks."""

    def __init__(self, context: Context, root: nn.Module, sharded: bool, tracked: bool, split_inputs: Any) -> None:
        super().__init__(context.parallelism, root, sharded)
        self.context, self.tracked, self._split_inputs = context, tracked, split_inputs
        # An empty tensor as long as each sequence split so far. A compiled block would be recompiled for each int.
        self._length_carriers: dict[str, Tensor] = {}
        self.has_text_mask = False  # the plan's `text_mask` was given

    def compared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        return self.context.by_name(args, kwargs)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not self.sharded:
            return args, kwargs
        inputs = self.compared(args, kwargs)
        if not self.tracked:  # a sharded tensor's dropout derives each rank's mask from the shared stream
            self.has_text_mask = inputs.get(self.context.plan.known.text_mask or "") is not None
            self.use_own_stream()
        elif self.context.plan.is_empty:
            tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor)]
            self.domain.shapes = tuple([x.shape for x in tensors])
            if torch.compiler.is_compiling():
                self.zero = _note_shapes(self.zero, self.domain.number, *tensors)
        return self._split_inputs(module, *self.after_begin((args, kwargs)))

    def leave(self, module: nn.Module, output: Any) -> Any:
        return output

    def gathered(self, output: Any) -> Any:
        return super().gathered(output) if self.context.plan.gives_whole_outputs else _own_shares(output)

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


@step()
def _note_shapes(zero: Tensor, number: int, *inputs: Tensor) -> Tensor:
    """A graph's later steps read the shapes before Dynamo has assigned them."""
    domain_numbered(number).shapes = tuple([x.shape for x in inputs])
    return zero


@torch.compiler.disable(reason="the plan gathers nothing, so the outputs' shapes depend on how they are sharded")
def _own_shares(output: Any) -> Any:
    """Return the plain rows that an even split gives this rank."""

    def own_share(x: Wrapper) -> Tensor:
        is_sharded = isinstance(x, ShardedTensor)
        return cut(x, x.axis, even(x.domain.grid, x.shape[x.axis]), "split") if is_sharded else x.rows  # type: ignore[attr-defined]

    return tree_map_only(Wrapper, own_share, output)
