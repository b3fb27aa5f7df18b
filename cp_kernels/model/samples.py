"""A few elements of each parameter, which the ranks compare at every call.

torch counts no write through `.data`, as an EMA's `copy_to` makes. And ranks that write equally often may write
different values. Reading all weights would take as long as a short forward.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from cp_kernels.model.inputs import local

_ELEMENTS = 16  # of a parameter
_PARAMETERS = 128  # about as many in a call without gradients, which may be a decoding step


class Samples:
    """It keeps no parameter alive."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [(ref(x), *_diagonal(local(x))) for x in parameters if local(x).numel()]
        self._calls = count()

    @torch.no_grad()
    def take(self, of_all: bool) -> list[Tensor]:
        """Return the elements as bytes, in one tensor for each device and dtype.

        Unless `of_all`, each call takes another share of a large model's parameters, spread over all of its layers.
        """
        shares = 1 if of_all else len(self._parameters) // _PARAMETERS | 1
        found = defaultdict(list)
        for reference, size, stride in self._parameters[next(self._calls) % shares :: shares]:
            x: Any = reference()
            if x is not None:
                own = x.to_local() if hasattr(x, "device_mesh") else x  # `local`, without a Python call for each
                found[x.device, x.dtype].append(own.as_strided(size, stride))
        return [torch.cat(each).view(torch.uint8) for each in found.values()]


def _diagonal(x: Tensor) -> tuple[tuple[int], tuple[int]]:
    """Return the size and stride of a line from the first element towards the last."""
    elements = min(max(x.shape, default=1), _ELEMENTS)
    steps = ((size - 1) // max(elements - 1, 1) for size in x.shape)
    return (elements,), (sum(step * stride for step, stride in zip(steps, x.stride(), strict=True)),)
