"""The whole batch's language-modelling loss, from each rank's own logits."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.runtime.adjoints import sum_ranks


class LossRequest:
    """One forward's notes. It is the model's keyword `cp_call`, which the model hands to its decoder and its loss.

    Not a dataclass, since FSDP copies those.
    """

    def __init__(self, labels: Tensor | None, local_head: bool, as_tuple: bool) -> None:
        self.labels = labels
        self.local_head = local_head  # the head gets only this rank's tokens
        self.as_tuple = as_tuple
        self.batch: Batch | None = None
        self.reached_decoder = False
        self.reached_loss = False
        self.forked = False  # the generators are on this rank's stream


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    cp_call: LossRequest | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' loss, for whole logits and for this rank's alike."""
    if cp_call is None or cp_call.batch is None or not cp_call.local_head:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    batch, cp_call.reached_loss = cp_call.batch, True
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)  # a run's last label is on another rank
    if num_items_in_batch is None:
        num_items_in_batch = (shift_labels != ignore_index).sum()
    local_labels = batch.split(shift_labels.reshape(batch.rows, batch.length))
    share = ForCausalLMLoss(logits, None, vocab_size, num_items_in_batch, ignore_index, local_labels, **kwargs)
    return batch.output(sum_ranks(share, batch.sharding.grid))
