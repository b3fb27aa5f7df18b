"""TRL's and Liger's forwards, which go from the decoder's output to a loss without the model's head.

Both take labels that are already shifted, so they can be given this rank's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.runtime.adjoints import sum_ranks

IGNORED = -100

_TRL_TOKEN_IDS = ("support_ids", "score_ids")  # (rows, tokens, ids), aligned with the labels and padded with -1
_LIGER_EXTRAS = ("return_token_accuracy", "return_predicted_tokens")


def is_liger(model: nn.Module) -> bool:
    return (getattr(model.forward, "__module__", None) or "").startswith("liger_kernel.")


def has_fused_head(model: nn.Module, inputs: dict[str, Any], liger: bool) -> bool:
    """Whether this call takes a fused head."""
    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        return False
    if liger and not inputs.get("fused_lm_head"):
        return model.training if inputs.get("skip_logits") is None else bool(inputs["skip_logits"])
    return bool(inputs.get("fused_lm_head"))


class FusedHead:
    """One call's arguments for the head. They are passed empty, and filled when the decoder has split the batch."""

    def __init__(self, inputs: dict[str, Any], liger: bool) -> None:
        self._is_ligers = liger and not inputs.get("fused_lm_head")
        for name in _LIGER_EXTRAS:
            if inputs.get(name):
                raise NotImplementedError(f"{name} would cover only this rank's tokens; leave it out")
        self._has_labels = inputs.get("labels") is not None
        self.shifted_here = inputs.get("shift_labels") is None
        labels = _shift(inputs["labels"], IGNORED) if self.shifted_here else inputs["shift_labels"]
        self.whole = {"shift_labels": labels}
        for name in _TRL_TOKEN_IDS:
            if inputs.get(name) is not None:
                self.whole[name] = _shift(inputs[name], -1) if self.shifted_here else inputs[name]
        self.local = {name: x.new_empty(0) for name, x in self.whole.items()}
        count = inputs.get("num_items_in_batch")
        count = (labels != IGNORED).sum().clamp(min=1) if count is None else count
        self.count = torch.as_tensor(count, device=labels.device).to(torch.float32, copy=True)

    def arguments(self) -> dict[str, Any]:
        # Liger prefers shift_labels. Its models look at labels only to decide on the loss, and on the routers' term.
        labels = self.local["shift_labels"] if self._is_ligers and self._has_labels else None
        return {**self.local, "labels": labels, "num_items_in_batch": self.count}

    @torch.compiler.disable
    def fill(self, batch: Batch | None) -> None:
        for name, whole in self.whole.items():
            local = whole if batch is None else batch.split(whole)
            self.local[name].resize_(local.shape).copy_(local)
        if batch is not None:
            # The loss is then the mean of the ranks', which counts the routers' balancing loss once.
            self.count.div_(batch.sharding.grid.world)

    def whole_outputs(self, fields: dict[str, Any], batch: Batch | None) -> dict[str, Any]:
        fields = dict(fields)
        if batch is not None:
            grid = batch.sharding.grid
            fields["loss"] = sum_ranks(fields["loss"], grid) / grid.world
        for name, x in fields.items():
            if isinstance(x, Tensor) and x.ndim >= 2:  # one value, or a few, for each token
                x = x if batch is None else batch.gather(x.to(torch.uint8) if x.dtype == torch.bool else x).to(x.dtype)
                fields[name] = x[:, :-1].clone() if self.shifted_here else x
        return fields


def _shift(x: Tensor, fill: int) -> Tensor:
    return pad(x[:, 1:], (0, 0) * (x.ndim - 2) + (0, 1), value=fill)
