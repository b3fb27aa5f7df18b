"""Rotary tables, which may depend on the whole sequence's largest position and on earlier calls."""

from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers import architecture
from cp_kernels.integrations.transformers.state import split_batch
from cp_kernels.model.broadcast import broadcast_on
from cp_kernels.model.call import Arguments
from cp_kernels.model.state import Parallelism
from cp_kernels.patches import Patches


def place(decoder: nn.Module, placed: Patches) -> None:
    """For a decoder that runs on plain rows."""
    for rotary in architecture.rotary_embeddings(decoder, in_layers=False):
        placed.add_hooks(rotary.register_forward_pre_hook(_enter_rotary, with_kwargs=True))
        placed.add_hooks(rotary.register_forward_hook(_leave_rotary))


@torch.compiler.disable
def share_rotary_tables(parallelism: Parallelism, decoder: nn.Module) -> None:
    """Give all ranks the first one's dynamic tables, which an unsharded call may have grown on that rank alone."""
    rotaries = architecture.dynamic_rotaries(decoder)
    own = [(_rotary_attributes(rotary), dict(rotary.named_buffers())) for rotary in rotaries]
    for rotary, (attributes, tables) in zip(rotaries, broadcast_on(parallelism.grid, own), strict=True):
        for name in _rotary_attributes(rotary):
            delattr(rotary, name)
        vars(rotary).update(attributes)
        for name, table in tables.items():
            setattr(rotary, name, table.to(getattr(rotary, name).device))


def _rotary_attributes(rotary: nn.Module) -> dict[str, Any]:
    found = {name: x for name, x in vars(rotary).items() if name.endswith(("max_seq_len_cached", "attention_scaling"))}
    return tree_map_only(Tensor, Tensor.item, found)


def _enter_rotary(rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """Dynamic scaling depends on the largest position, so the tables are made for all positions, then split."""
    if (batch := split_batch()) is None:
        return None
    if "position_ids" in kwargs:
        return args, {**kwargs, "position_ids": batch.sharding.gather(kwargs["position_ids"], dim=-1)}
    return (args[0], batch.sharding.gather(args[1], dim=-1), *args[2:]), kwargs


def _leave_rotary(rotary: nn.Module, args: tuple[Any, ...], tables: Any) -> Any:
    if (batch := split_batch()) is None:
        return None
    return tree_map_only(Tensor, lambda table: batch.sharding.split(table, dim=-2), tables)
