"""The parallel models that are alive."""

import weakref
from typing import Any

from torch import nn

LIVE_MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class ModelRef:
    """A weak reference, so that deleting a model frees it at once. In a model's deep copy it refers to the copy."""

    def __init__(self, model: nn.Module) -> None:
        self._reference = weakref.ref(model)
        LIVE_MODELS.add(model)

    def __call__(self) -> nn.Module:
        model = self._reference()
        assert model is not None, "only the model holds this object"
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelRef, (self(),)
