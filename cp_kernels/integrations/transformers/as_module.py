"""A model of transformers that is split as any other module: it keeps its own attention, on sharded tensors."""

from typing import Any

from torch import nn

from cp_kernels.model.call import ShardedCall
from cp_kernels.model.generic import GenericAdapter


class ModuleAdapter(GenericAdapter):
    package = "transformers"

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedCall:
        if any([name.startswith("cp_") for name in kwargs]):  # noqa: C419
            raise NotImplementedError(
                f"{type(root).__name__} runs on sharded tensors with its own head, so it has no chunked scores; call "
                "the model, and use its logits"
            )
        return super().start(root, sharded, args, kwargs)
