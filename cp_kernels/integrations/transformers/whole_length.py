"""Code inside the decoder that reads the number of tokens, and so must not see this rank's."""

from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers import architecture
from cp_kernels.integrations.transformers.batch import KEYWORD
from cp_kernels.integrations.transformers.state import current_call, split_batch
from cp_kernels.model import compat
from cp_kernels.model.broadcast import broadcast_on
from cp_kernels.model.call import Arguments
from cp_kernels.model.state import Parallelism
from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor.custom_functions import gather_for_custom_functions
from cp_kernels.sharded_tensor.ownership import Domain, from_spans
from cp_kernels.sharded_tensor.tensor import ShardedTensor, shard

# The owners of hooks that treat each token alike. Any other, such as NEFTune's, may scale by the length.
_BLIND_TO_LENGTH = ("torch.", "transformers.modeling_utils", "peft.", "cp_kernels.")


def place(decoder: Any, splits_at_layers: bool, placed: Patches) -> None:
    """Hook the rotary tables, the attentions that number their tokens, and the pooler."""
    for rotary in () if splits_at_layers else architecture.rotary_embeddings(decoder, in_layers=False):
        placed.add_hooks(rotary.register_forward_pre_hook(_enter_rotary, with_kwargs=True))
        placed.add_hooks(rotary.register_forward_hook(_leave_rotary))
    for attention in filter(architecture.counts_tokens, architecture.attentions(decoder)):
        placed.add_hooks(attention.register_forward_pre_hook(_enter_counting, with_kwargs=True))
        placed.add_hooks(attention.register_forward_hook(_leave_counting))
    if getattr(decoder, "pooler", None) is not None:
        placed.add_hooks(decoder.pooler.register_forward_pre_hook(_enter_pooler))


def place_around_embedding(decoder: Any, placed: Patches) -> None:
    """While the token embedding has hooks that may read the length, it runs on all tokens, and ours run last."""
    for embedding in architecture.token_embeddings(decoder):
        if not all(compat.module_of(hook).startswith(_BLIND_TO_LENGTH) for hook in compat.hooks_on(embedding)):
            placed.add_hooks(embedding.register_forward_pre_hook(_enter_embedding))
            placed.add_hooks(embedding.register_forward_hook(_leave_embedding))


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


def _enter_embedding(embedding: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return None if (batch := split_batch()) is None else (batch.gather(args[0]), *args[1:])


def _leave_embedding(embedding: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    return None if (batch := split_batch()) is None else batch.split(output)


def _enter_pooler(pooler: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    if (call := current_call()) is None or (batch := split_batch()) is None:
        return None
    if len(args) != 1 or args[0].ndim != 3 or args[0].shape[1] != batch.sharding.local_length:
        return None  # it is given chosen tokens, and its output is refused
    call.pooled = True
    return batch.gather(args[0])


@torch.compiler.disable
def _enter_counting(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """An attention that numbers its tokens runs on tensors that report the whole length."""
    call = current_call()
    batch = kwargs.get(KEYWORD) or (None if call is None else call.batch)  # a recomputation has either
    if batch is None:
        return None
    if batch.flattened:
        raise NotImplementedError(
            f"{type(attention).__name__} would number the tokens of all rows together; pack each row alike, or pass "
            "one row"
        )
    if call is not None:
        gather_for_custom_functions(call.parallelism)
    grid, local = batch.sharding.grid, batch.sharding.local_length
    runs = sorted((start, stop, rank) for rank, held in enumerate(batch.layout) for start, stop in held)
    ownership = from_spans(grid, [(rank, stop - start) for start, stop, rank in runs])
    domain = Domain(grid, batch.options, training=torch.is_grad_enabled())  # a reentrant checkpoint turns it off

    def wrap(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(wrap, x))
        is_local = isinstance(x, Tensor) and x.shape[:2] in ((1, local), (batch.rows, local))
        return shard(x, 1, ownership, domain) if is_local else x

    return wrap(args), {name: wrap(value) for name, value in kwargs.items()}


def _leave_counting(attention: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return tree_map_only(ShardedTensor, lambda x: x.local, output)
