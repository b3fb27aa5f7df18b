"""The whole batch's language-modelling loss and log-probabilities, from each rank's own logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.head.deferred import cross_entropy
from cp_kernels.integrations.transformers.head.fused_heads import IGNORED
from cp_kernels.integrations.transformers.state import current_call
from cp_kernels.runtime.adjoints import sum_ranks


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' loss, for whole logits and for this rank's alike."""
    call = current_call()
    if call is None or call.batch is None or not call.local_head or call.fused is not None:  # also for sharded tensors
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    batch, call.reached_loss = call.batch, True
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)  # a run's last label is on another rank
    count = (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    local_labels = batch.split(shift_labels.reshape(batch.rows, batch.length))
    total = cross_entropy(logits, local_labels, ignore_index=ignore_index, summed=True)
    count = count.to(total.device) if isinstance(count, Tensor) else total.new_full((), count)
    # With no label the stock loss is 0 / 0, and its gradients are zero.
    mean = total / count.where(count != 0, 1) + torch.where(count == 0, torch.nan, 0.0)
    return sum_ranks(mean, batch.sharding.grid)


def label_log_probs(logits: Tensor, labels: Tensor, batch: Batch | None) -> Tensor:
    """(rows, tokens - 1), whole, from this rank's logits."""
    shifted = pad(labels[:, 1:], (0, 1), value=IGNORED)
    losses = cross_entropy(
        logits, shifted if batch is None else batch.split(shifted), ignore_index=IGNORED, summed=False
    )
    return 0 - losses[:, :-1] if batch is None else 0 - batch.gather(losses)[:, :-1]
