"""Noticing an attention that has only this rank's keys, because what was handed down to it got lost."""

from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from cp_kernels.model import compat
from cp_kernels.model.state import THREAD
from cp_kernels.peers.state import peers_of

# What the hosts' attention modules call the layer that makes their keys.
_KEY_LAYERS = ("to_k", "to_kv", "to_qkv", "to_qkv_mlp_proj", "k_proj", "qkv_proj", "c_attn", "query_key_value")


def watch_keys(attention: nn.Module, path: str) -> list[RemovableHandle]:
    """Tell an attention module that went around the backend from one that a cache skipped: only the first makes keys.

    The hooks also name the layer for the ranks' check. They see nothing in compiled code, where a checkpoint may
    change no state.
    """
    layers = [layer for name, layer in attention.named_children() if name in _KEY_LAYERS]
    return [layer.register_forward_pre_hook(partial(_note_keys, path)) for layer in layers]


def take_keys() -> bool:
    """Whether keys were made since this was last called. The backend calls it, and then the module's hook."""
    if (call := THREAD.running.call) is None or not call.made_keys:
        return False
    call.made_keys = False
    return True


def _note_keys(path: str, *_: object) -> None:
    if not torch.compiler.is_compiling() and (call := THREAD.running.call) is not None:
        call.made_keys = True
        if call.sharded and call.parallelism.grid.world > 1:
            peers_of(call.parallelism.grid).layer = path


def refuse_torch_context_parallel() -> None:
    """For an attention that has no sharding of ours."""
    if compat.in_torch_context_parallel():
        raise RuntimeError(
            "this model's \"cp_triton\" attention would see only this rank's keys: torch's context_parallel, which "
            'accelerate\'s cp_size turns on, reaches only SDPA. Put the model on "sdpa" ("native" in diffusers), or '
            "leave that off and use cp_kernels.parallelize"
        )
