"""transformers: the "cp_triton" attention implementation, and causal language models over several ranks."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.integrations.on_import import when_imported, why_not_registered
from cp_kernels.integrations.state import BACKEND, Parallelism
from cp_kernels.integrations.transformers.interface import attend, build_mask


def register() -> None:
    when_imported("transformers.modeling_utils", _add_the_attention)


def _add_the_attention() -> None:
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    # First, since without a mask builder of the same name, transformers drops the padding mask and says nothing.
    AttentionMaskInterface.register(BACKEND, build_mask)
    AttentionInterface.register(BACKEND, attend)


def parallelize_model(model: nn.Module, parallelism: Parallelism, mesh: DeviceMesh) -> None:
    if reason := why_not_registered("transformers"):
        raise RuntimeError(reason)
    from cp_kernels.integrations.transformers import hooks  # imports transformers

    hooks.install(model, parallelism)
