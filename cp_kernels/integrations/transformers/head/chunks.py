"""What the chunked losses share: a head as a function of its parameters, the chunks, and their gradients' sums."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

_CHUNKS = 6  # a cross-entropy holds two to four fp32 copies of a chunk's logits, so this stays below one of them all
_MOST_TOKENS = 4096  # longer chunks are no faster


class Projection(nn.Module):
    """`logits_of` as a module, so that `functional_call` can give the head other parameters.

    `logits_of` takes (1, tokens, features), and uses no trainable parameter but those of `head`.
    """

    def __init__(self, head: nn.Module, logits_of: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.head, self.logits_of = head, logits_of

    def forward(self, hidden: Tensor) -> Tensor:
        return self.logits_of(hidden.unsqueeze(0)).squeeze(0)

    def trainable(self) -> dict[str, Tensor]:
        """A parameter that two modules share is listed for each."""
        return {
            name: parameter
            for prefix, module in self.named_modules()
            for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if parameter.requires_grad
        }


def chunk_size(hidden: Tensor) -> int:
    """The tokens of a cross-entropy's chunk.

    Each chunk adds to the weight's gradient. With few tokens for its features, that costs more than its products.
    """
    return max(min(math.ceil(hidden.shape[:-1].numel() / _CHUNKS), _MOST_TOKENS), hidden.shape[-1] // 2, 1)


def slices_of(tokens: int, size: int) -> list[slice]:
    """With no token there is still one, since DDP waits for every gradient."""
    return [slice(start, start + size) for start in range(0, max(tokens, 1), size)]


def accumulate(total: Tensor | None, grad: Tensor | None) -> Tensor | None:
    """Return the sum, in at least fp32."""
    if grad is None:
        return total
    return grad.to(torch.promote_types(grad.dtype, torch.float32)) if total is None else total.add_(grad)


class RandomState:
    """The generators at a forward's start. An adapter's dropout must draw the same masks in backward."""

    def __init__(self, like: Tensor) -> None:
        self._device_type, self._cpu = like.device.type, torch.get_rng_state()
        self._devices, self._states = get_device_states(like)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices, device_type=self._device_type):
            torch.set_rng_state(self._cpu)
            set_device_states(self._devices, self._states, device_type=self._device_type)
            yield
