"""Code inside the decoder that reads the number of tokens, and so must not see this rank's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers import architecture, compat
from cp_kernels.integrations.transformers.batch import KEYWORD, Batch
from cp_kernels.integrations.transformers.call import Arguments, ModelCall
from cp_kernels.integrations.transformers.guard import guard_of
from cp_kernels.sharded_tensor.ownership import Domain, from_spans
from cp_kernels.sharded_tensor.tensor import ShardedTensor, shard

# The owners of hooks that treat each token alike. Any other, such as NEFTune's, may scale by the length.
_BLIND_TO_LENGTH = ("torch.", "transformers.modeling_utils", "peft.", "cp_kernels.")


class WholeLength:
    """Hooks on the rotary tables, the token embedding and the pooler. They run once a call, outside the layers."""

    def __init__(self) -> None:
        self.call: ModelCall | None = None  # while the decoder runs
        self._foreign: list[int] = []  # the ids of the embedding's other hooks
        self._handles: list[RemovableHandle] = []

    def place(self, decoder: Any, splits_at_layers: bool) -> None:
        if not splits_at_layers:
            for rotary in architecture.rotary_embeddings(decoder, in_layers=False):
                rotary.register_forward_pre_hook(self._enter_rotary, with_kwargs=True)
                rotary.register_forward_hook(self._leave_rotary)
        for attention in filter(architecture.counts_tokens, architecture.attentions(decoder)):
            attention.register_forward_pre_hook(_enter_counting, with_kwargs=True)
            attention.register_forward_hook(_leave_counting)
        if getattr(decoder, "pooler", None) is not None:
            decoder.pooler.register_forward_pre_hook(self._enter_pooler)

    def follow_embedding_hooks(self, decoder: Any) -> None:
        """While the embedding has hooks that may read the length, it runs on all tokens, and ours run last."""
        for embedding in architecture.token_embeddings(decoder):
            hooks = compat.hooks_on(embedding)
            foreign = [id(hook) for hook in hooks if not compat.module_of(hook).startswith(_BLIND_TO_LENGTH)]
            if foreign != self._foreign:
                self._foreign = foreign
                while self._handles:
                    self._handles.pop().remove()
                if foreign:
                    self._handles.append(embedding.register_forward_pre_hook(self._enter_embedding))
                    self._handles.append(embedding.register_forward_hook(self._leave_embedding))

    @property
    def _batch(self) -> Batch | None:
        return None if self.call is None else self.call.batch

    def _enter_rotary(self, rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Dynamic scaling depends on the largest position, so the tables are made for all positions, then split."""
        if (batch := self._batch) is None:
            return None
        if "position_ids" in kwargs:
            return args, {**kwargs, "position_ids": batch.sharding.gather(kwargs["position_ids"], dim=-1)}
        return (args[0], batch.sharding.gather(args[1], dim=-1), *args[2:]), kwargs

    def _leave_rotary(self, rotary: nn.Module, args: tuple[Any, ...], tables: Any) -> Any:
        if (batch := self._batch) is None:
            return None
        return tree_map_only(Tensor, lambda table: batch.sharding.split(table, dim=-2), tables)

    def _enter_embedding(self, embedding: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return None if (batch := self._batch) is None else (batch.gather(args[0]), *args[1:])

    def _leave_embedding(self, embedding: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        return None if (batch := self._batch) is None else batch.split(output)

    def _enter_pooler(self, pooler: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
        if self.call is None or (batch := self._batch) is None:
            return None
        if len(args) != 1 or args[0].ndim != 3 or args[0].shape[1] != batch.sharding.local_length:
            return None  # it is given chosen tokens, and its output is refused
        self.call.pooled = True
        return batch.gather(args[0])


@torch.compiler.disable
def _enter_counting(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """An attention that numbers its tokens runs on tensors that report the whole length."""
    if (batch := kwargs.get(KEYWORD)) is None:
        if (guard := guard_of(attention)) is not None and guard.sharded:
            raise NotImplementedError(
                f"{type(attention).__name__} would number only this rank's tokens, since its layer does not hand it "
                "the model's keyword arguments; run the model without parallelize"
            )
        return None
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
