"""transformers: the "cp_triton" attention implementation, and causal language models over several ranks."""

import sys

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.on_import import when_imported
from cp_kernels.integrations.state import BACKEND, Parallelism
from cp_kernels.integrations.transformers.interface import attend, build_mask

_MODELS, _MASKS = "transformers.modeling_utils", "transformers.masking_utils"


def register() -> None:
    when_imported(_MODELS, lambda: sys.modules[_MODELS].AttentionInterface.register(BACKEND, attend))
    # Without a mask builder of the same name, transformers drops the padding mask and says nothing.
    when_imported(_MASKS, lambda: sys.modules[_MASKS].AttentionMaskInterface.register(BACKEND, build_mask))


def parallelize_model(model: nn.Module, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    from cp_kernels.integrations.transformers import hooks  # imports transformers

    hooks.install(model, parallelism)
