"""Noticing an attention that has only this rank's keys, because what was handed down to it got lost."""

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from cp_kernels.integrations import compat

# What the hosts' attention modules call the layer that makes their keys.
_KEY_LAYERS = ("to_k", "to_kv", "to_qkv", "to_qkv_mlp_proj", "k_proj", "qkv_proj", "c_attn", "query_key_value")


class KeyWatch:
    """Tells an attention module that went around the backend from one that a cache skipped: only the first makes keys.

    It sees nothing in compiled code, where a checkpoint may change no state.
    """

    def __init__(self) -> None:
        self._pending = False

    def watch(self, attention: nn.Module) -> list[RemovableHandle]:
        layers = [layer for name, layer in attention.named_children() if name in _KEY_LAYERS]
        return [layer.register_forward_pre_hook(self._note_keys) for layer in layers]

    def take(self) -> bool:
        """Whether keys were made since this was last called. The backend calls it, and then the module's hook."""
        if not self._pending:
            return False
        self._pending = False
        return True

    def _note_keys(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._pending = True


def refuse_torch_context_parallel() -> None:
    """For an attention that has no sharding of ours."""
    if compat.in_torch_context_parallel():
        raise RuntimeError(
            "this model's \"cp_triton\" attention would see only this rank's keys: torch's context_parallel, which "
            'accelerate\'s cp_size turns on, reaches only SDPA. Put the model on "sdpa" ("native" in diffusers), or '
            "leave that off and use cp_kernels.parallelize"
        )
