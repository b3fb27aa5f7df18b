"""A head's cross-entropy in chunks of tokens, so that only one chunk's logits exist at a time.

The head is any module, and autograd differentiates it chunk by chunk. A sum's gradients are taken while the logits
are at hand, which costs the head's usual three products. Per-token losses do not know their weights until backward,
which repeats the forward product, unless the head is frozen: each token's gradient is then only scaled.

A step's peak is below one fp32 copy of a rank's logits once the rank has about eight tokens for each of the model's
features. With fewer, the gradient of the head's weight is the larger part.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from cp_kernels.integrations.transformers.head.chunks import Projection, RandomState, accumulate, chunk_size, slices_of


def chunked_cross_entropy(
    head: nn.Module,
    logits_of: Callable[[Tensor], Tensor],
    hidden: Tensor,
    labels: Tensor,
    *,
    ignore_index: int,
    summed: bool,
) -> Tensor:
    """In fp32: the sum of the tokens' losses, or each token's, shaped as `labels` and 0 where ignored.

    `head` and `logits_of` are a `Projection`'s.
    """
    scored = (labels.flatten() != ignore_index).nonzero().flatten()  # ignored tokens never reach the head
    projection = Projection(head, logits_of)
    parameters = projection.trainable()
    chunks = _Chunks(projection, list(parameters), labels.flatten()[scored], hidden)
    inputs = (hidden.flatten(0, -2).index_select(0, scored.to(hidden.device)), *parameters.values())
    # fp16 gradients need the loss scale, which arrives only in backward.
    is_early = torch.is_grad_enabled() and any(x.requires_grad for x in inputs) and chunks.dtype != torch.float16
    if summed and is_early:
        return _Summed.apply(chunks, *inputs)
    losses = (_FrozenHead if is_early and not parameters else _PerToken).apply(chunks, *inputs)
    if summed:
        return losses.sum()
    return losses.new_zeros(labels.numel()).index_copy(0, scored.to(losses.device), losses).view(labels.shape)


class _Chunks:
    """The two passes over the chunks. Both take `inputs`: (tokens, features), then the trainable parameters."""

    def __init__(self, projection: Projection, names: list[str], labels: Tensor, hidden: Tensor) -> None:
        self.projection, self.names, self.labels = projection, names, labels
        self.device_type = hidden.device.type
        self.autocast = torch.is_autocast_enabled(self.device_type)
        self.dtype = torch.get_autocast_dtype(self.device_type) if self.autocast else hidden.dtype
        self.slices = slices_of(len(labels), chunk_size(hidden))

    def losses(self, hidden: Tensor) -> Tensor:
        return torch.cat([self._score(self.projection(hidden[rows]), rows)[0] for rows in self.slices])

    def gradients(self, inputs: Sequence[Tensor], weights: Tensor | None) -> tuple[list[Any], list[Tensor | None]]:
        """Each chunk's losses, if there are no weights, and the weighted sum's gradients. The parameters' are fp32."""
        # New leaves, so that hooks on the parameters see only the total.
        hidden, *parameters = (x.detach().requires_grad_() for x in inputs)
        named = dict(zip(self.names, parameters, strict=True))
        losses, hidden_grad = [], torch.empty_like(hidden)
        totals: list[Tensor | None] = [None] * len(parameters)
        # An outer checkpoint or offload must not take what these short-lived graphs save.
        with saved_tensors_hooks(Tensor.detach, lambda x: x), self._autocast(self.autocast):
            for rows in self.slices:
                chunk = hidden[rows].detach().requires_grad_()
                loss, (hidden_grad[rows], *grads) = self._differentiate(chunk, named, rows, weights)
                losses.append(loss)
                totals = [accumulate(total, grad) for total, grad in zip(totals, grads, strict=True)]
                del grads
        return losses, [hidden_grad, *totals]

    def _differentiate(
        self, chunk: Tensor, parameters: dict[str, Tensor], rows: slice, weights: Tensor | None
    ) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        with torch.enable_grad():
            logits = torch.func.functional_call(self.projection, parameters, chunk, tie_weights=False)
        with self._autocast(False):
            if weights is None:
                loss, grad = self._score(logits, rows)
                grad.exp_()
            else:
                loss, grad = None, logits.detach().softmax(1, dtype=torch.float32)
            labels = self.labels[rows, None].to(logits.device)
            grad.scatter_add_(1, labels, grad.new_full(labels.shape, -1))  # softmax - one-hot
            grad = (grad if weights is None else grad.mul_(weights[rows, None])).to(logits.dtype)
            return loss, torch.autograd.grad(logits, [chunk, *parameters.values()], grad, allow_unused=True)

    def _score(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        log_softmax = logits.detach().log_softmax(1, dtype=torch.float32)
        return -log_softmax.gather(1, self.labels[rows, None].to(logits.device)).squeeze(1), log_softmax

    def _autocast(self, enabled: bool) -> torch.autocast:
        return torch.autocast(self.device_type, self.dtype if enabled else None, enabled)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, *inputs: Tensor) -> Tensor:
        losses, grads = chunks.gradients(inputs, None)
        ctx.save_for_backward(*grads)
        return torch.cat(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if grad is None else grad * weight.to(grad.device) for grad in ctx.saved_tensors)


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, hidden: Tensor) -> Tensor:
        losses, grads = chunks.gradients([hidden], None)
        ctx.save_for_backward(*grads)
        return torch.cat(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[None, Tensor]:
        (grad,) = ctx.saved_tensors
        return None, (grad * weights.to(grad.device)[:, None]).to(grad.dtype)


class _PerToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, *inputs: Tensor) -> Tensor:
        ctx.chunks, ctx.random_state = chunks, RandomState(inputs[0])
        ctx.save_for_backward(*inputs)
        return chunks.losses(inputs[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.random_state.replayed():
            return None, *ctx.chunks.gradients(ctx.saved_tensors, weights)[1]
