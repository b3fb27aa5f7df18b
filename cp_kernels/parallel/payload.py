"""What travels between ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from cp_kernels.blocks.accumulation import rows_of
from cp_kernels.blocks.contract import Keys
from cp_kernels.parallel.runner import Inputs
from cp_kernels.parallel.transport import Message
from cp_kernels.plan.runs import count
from cp_kernels.plan.schedule import Route, Step


class Payload(NamedTuple):
    """Each field is absent, or (batch, tokens, heads, dim). A gradient travels under the name of its tensor."""

    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None
    key_mask: Tensor | None = None  # dim is 1, and one head may stand for all
    bias: Tensor | None = None  # dim is all the keys; one head, or one batch entry, may stand for all
    out: Tensor | None = None
    lse: Tensor | None = None  # dim is 1

    @staticmethod
    def of(inputs: Inputs) -> "Payload":
        return Payload(
            query=inputs.query,
            key=inputs.key,
            value=inputs.value,
            key_mask=None if inputs.key_mask is None else tokens_first(inputs.key_mask),
            bias=None if inputs.bias is None else inputs.bias.transpose(1, 2),
        )

    def as_keys(self) -> Keys:
        """The reverse of `of`."""
        assert self.key is not None and self.value is not None
        mask = None if self.key_mask is None else self.key_mask[..., 0].mT
        return Keys(self.key, self.value, mask, None if self.bias is None else self.bias.transpose(1, 2))

    def fields(self) -> dict[str, Tensor]:
        return {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Payload":
        return Payload(*[None if x is None else function(x) for x in self])


def tokens_first(x: Tensor) -> Tensor:
    """(batch, heads, tokens) as (batch, tokens, heads, 1)."""
    return x.mT[..., None]


def messages(step: Step, routes: Sequence[Route], payload: Payload) -> list[Message]:
    """For a ring's routes, whose rows lie end to end in the payload's dense tensors.

    Some rows of a batch of several are not contiguous, so a wide step sends each batch entry by itself.
    """
    if step.width == 1:
        return [(route.peer, x) for route in routes for x in payload if x is not None]
    found, start = [], 0
    for peer, rows in routes:
        stop = start + count(rows)
        for x in payload:
            if x is not None:
                part = rows_of(x, start, stop)
                found += [(peer, entry) for entry in (part.unbind() if part.shape[0] > 1 else (part,))]
        start = stop
    return found
