"""`map_logits`: a user's function of each token's logits, without the sequence's logits.

Wrappers such as FSDP hold a head's weights only during its model's call, and start their backward from that call's
output. So each model's call waits at its head while the next model runs, and the result leaves through all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cp_kernels.compat import uncompiled
from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.head.chunks import Projection
from cp_kernels.integrations.transformers.head.log_probs import causal_model, tokens_of
from cp_kernels.integrations.transformers.head.token_function import chunked_map
from cp_kernels.model.state import Parallelism
from cp_kernels.runtime.adjoints import scale_gradient


class _Head(NamedTuple):
    logits: Tensor  # of this rank's tokens, and perhaps deferred
    batch: Batch | None  # None if the call was not split


def map_logits(function: Callable[..., Tensor], *models: nn.Module, **inputs: Any) -> Tensor:
    """Apply a function to each token's logits, under one or more causal language models. Every rank calls this.

    Each rank takes its own tokens, a chunk at a time, and backward calls the function again.

    Args:
        function: Gets each model's (tokens, vocabulary) chunk, and returns (tokens,). It must treat each token alone.
        models: Parallelized models of transformers, or wrappers around them. Freeze those that need no gradient.
        inputs: The whole inputs, for each model.

    Returns:
        The function's values, as (batch, tokens), whole on every rank and with gradients. Position t has the value for
        the logits that predict token t + 1.

    Raises:
        TypeError: There is no model, or one is not a causal language model.
        ValueError: The models are not parallelized alike, `inputs` has labels, or the function's result is not as
            described.
    """
    if not callable(function) or not models:
        raise TypeError("map_logits takes a function, then one or more models, then their inputs as keywords")
    states = [causal_model(model, "map_logits") for model in models]
    _check_alike(states)
    for name in ("labels", "shift_labels", "logits_to_keep"):
        if inputs.get(name) is not None:
            raise ValueError(f"map_logits got {name}; it maps every token, so leave that out and mask the result")
    if (tokens := tokens_of(inputs)) is None:
        raise ValueError("map_logits needs input_ids or inputs_embeds")

    def call(heads: Sequence[_Head]) -> Tensor:
        """Return the result, as the output of the next model's call."""

        def at_head(logits: Tensor, labels: None, batch: Batch | None) -> Tensor:
            reached = [*heads, _Head(logits, batch)]
            if len(reached) == len(models):
                return uncompiled(_apply)(function, reached)
            result = uncompiled(call)(reached)
            is_summed = states[0].grad_reduction == "sum" and states[0].active and result.requires_grad
            return scale_gradient(result, states[0].grid.world) if is_summed else result  # each call would divide it

        options = {"labels": None, "return_dict": True, "cp_score": at_head}
        return models[len(heads)](**{"use_cache": False} | inputs | options)["logits"]

    return call(())[:, -tokens.shape[1] :]  # past a PEFT prompt's tokens


def _check_alike(states: list[Parallelism]) -> None:
    first = states[0]
    for other in states[1:]:
        spans_all = first.grid.world == other.grid.world == (dist.get_world_size() if dist.is_initialized() else 1)
        same_mode = (other.active, other.grad_reduction) == (first.active, first.grad_reduction)
        if not (same_mode and (spans_all or other.grid.is_same_mesh(first.grid))):
            raise ValueError(
                "map_logits got models that are split over other ranks, or in other ways; parallelize them with one "
                "mesh and one grad_reduction, and use cp_kernels.unsharded for all or none"
            )


def _apply(function: Callable[..., Tensor], heads: Sequence[_Head]) -> Tensor:
    from cp_kernels.integrations.transformers.head.deferred import with_projection  # imports DTensor

    batch = heads[0].batch

    def collect(projections: list[Projection], hidden: list[Tensor]) -> Tensor:
        if len(projections) == len(heads):
            return chunked_map(function, projections, hidden)
        logits, own = heads[len(projections)]
        return with_projection(logits, lambda each, x: collect([*projections, each], [*hidden, _moved(x, own, batch)]))

    values = collect([], [])
    if batch is None:
        return values
    return batch.gather(values.to(torch.uint8)).bool() if values.dtype == torch.bool else batch.gather(values)


def _moved(x: Tensor, source: Batch | None, target: Batch | None) -> Tensor:
    """Return the rows that `target` gives this rank. Models with other masks or meshes place their tokens otherwise."""
    if source is None or target is None:
        assert source is target, "the models have as many tokens and ranks"
        return x
    if (source.rows, source.length) != (target.rows, target.length):
        raise ValueError(f"map_logits' models have {target.length} and {source.length} tokens; give them one prompt")
    is_same = source.flattened == target.flattened and source.layout == target.layout
    return x if is_same and source.sharding.grid.rank == target.sharding.grid.rank else target.split(source.gather(x))
