"""transformers: the "cp_triton" attention implementation, and causal language models over several ranks."""

from typing import Any

from torch import nn

from cp_kernels.integrations.on_import import when_imported, why_not_registered
from cp_kernels.integrations.transformers.interface import attend, build_mask
from cp_kernels.model.hosts import Host, Settings, is_instance
from cp_kernels.model.state import BACKEND


class Transformers(Host):
    def owns(self, module: nn.Module) -> bool:
        return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")

    def parallelize(self, target: Any, settings: Settings) -> bool:
        if not self.owns(target):
            return False
        if reason := why_not_registered("transformers"):
            raise RuntimeError(reason)
        from cp_kernels.integrations.transformers import adapter  # imports transformers

        adapter.parallelize_model(target, settings)
        return True


def register() -> None:
    when_imported("transformers.modeling_utils", _add_the_attention)


def _add_the_attention() -> None:
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    # First, since without a mask builder of the same name, transformers drops the padding mask and says nothing.
    AttentionMaskInterface.register(BACKEND, build_mask)
    AttentionInterface.register(BACKEND, attend)
