"""A function of each token's logits under several heads, in chunks. Backward computes each chunk's logits again."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from cp_kernels.integrations.transformers.head.chunks import Projection, RandomState, accumulate, chunk_size, slices_of

# Autograd keeps about three times as many copies of a model's logits as the cross-entropy's own backward does.
_SHORTER = 3


def chunked_map(function: Callable[..., Tensor], projections: Sequence[Projection], hidden: Sequence[Tensor]) -> Tensor:
    """Return (rows, tokens), from each projection's `hidden` of (rows, tokens, features)."""
    parameters = [projection.trainable() for projection in projections]
    size = max(chunk_size(hidden[0]) // (_SHORTER * len(projections)), 1)
    chunks = _Chunks(function, projections, parameters, slices_of(hidden[0].shape[:-1].numel(), size), hidden[0].device)
    inputs = (*(x.flatten(0, -2) for x in hidden), *(x for named in parameters for x in named.values()))
    return _Mapped.apply(chunks, *inputs).view(hidden[0].shape[:-1]).clone()  # FSDP warns of an output that is a view


class _Chunks:
    """The two passes. Both take `inputs`: each head's (tokens, features), then each head's trainable parameters."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        projections: Sequence[Projection],
        parameters: Sequence[dict[str, Tensor]],
        slices: list[slice],
        device: torch.device,
    ) -> None:
        self._function, self._projections, self._slices = function, projections, slices
        self._names = [list(named) for named in parameters]
        is_on = torch.is_autocast_enabled(device.type)
        self._autocast = partial(
            torch.autocast, device.type, torch.get_autocast_dtype(device.type) if is_on else None, is_on
        )

    def values(self, inputs: Sequence[Tensor]) -> Tensor:
        hidden = inputs[: len(self._projections)]
        return torch.cat([self._checked([x[rows] for x in hidden]) for rows in self._slices])

    def _checked(self, chunks: list[Tensor]) -> Tensor:
        logits = [projection(x).detach() for projection, x in zip(self._projections, chunks, strict=True)]
        with torch.enable_grad():
            result = self._function(*logits)
        if not isinstance(result, Tensor) or result.shape != chunks[0].shape[:1]:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"map_logits' function returned {got} for logits of {tuple(logits[0].shape)}; it must return one value "
                "for each token. Reduce only over the vocabulary, and over the tokens afterwards"
            )
        if result.requires_grad:
            raise ValueError(
                "map_logits' function uses a tensor that requires a gradient, which it would not get; detach that "
                "tensor, or apply it to the result"
            )
        return result.clone()  # a view would keep the chunk's logits

    def gradients(self, inputs: Sequence[Tensor], needed: Sequence[bool], weights: Tensor) -> list[Tensor | None]:
        """Those of the weighted sum of the values. The parameters' are fp32."""
        heads = len(self._projections)
        # New leaves, so that hooks on the parameters see only the total.
        hidden, parameters = inputs[:heads], [x.detach().requires_grad_() for x in inputs[heads:]]
        hidden_grads = [torch.zeros_like(x) if needs else None for x, needs in zip(hidden, needed, strict=False)]
        totals: list[Tensor | None] = [None] * len(parameters)
        for rows in self._slices:
            chunks = [x[rows].detach().requires_grad_(needs) for x, needs in zip(hidden, needed, strict=False)]
            grads = self._differentiate(chunks, parameters, weights[rows])
            for whole, grad in zip(hidden_grads, grads, strict=False):
                if whole is not None and grad is not None:
                    whole[rows] = grad
            totals = [accumulate(total, grad) for total, grad in zip(totals, grads[heads:], strict=True)]
            del grads
        return [*hidden_grads, *totals]

    def _differentiate(self, chunks: list[Tensor], parameters: list[Tensor], weights: Tensor) -> list[Tensor | None]:
        remaining, leaves = iter(parameters), [*chunks, *parameters]
        named = [dict(zip(names, islice(remaining, len(names)), strict=True)) for names in self._names]
        # An outer checkpoint or offload must not take what these short-lived graphs save.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x), self._autocast():
            calls = zip(self._projections, named, chunks, strict=True)
            result = self._function(*[torch.func.functional_call(*call, tie_weights=False) for call in calls])
        if not result.requires_grad:
            return [None] * len(leaves)
        grads = iter(torch.autograd.grad(result, [x for x in leaves if x.requires_grad], weights, allow_unused=True))
        return [next(grads) if x.requires_grad else None for x in leaves]


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, *inputs: Tensor) -> Tensor:
        ctx.chunks, ctx.random_state = chunks, RandomState(inputs[0])
        ctx.save_for_backward(*inputs)
        return chunks.values(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.random_state.replayed():
            return None, *ctx.chunks.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], weights)
