"""The cache of a call that trains. It holds that call's inputs, and a call that continues it runs them again.

So a training step keeps no keys that it may never need, and a continuation is split and has the prefix's gradients.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.integrations.transformers.generation.cache import WithheldCache
from cp_kernels.integrations.transformers.inputs import tokens_in
from cp_kernels.model.compat import versions

_KEPT = ("input_ids", "inputs_embeds", "position_ids", "attention_mask")


class Prefix(WithheldCache):
    def __init__(self, inputs: dict[str, Any], weights: list[Tensor]) -> None:
        super().__init__()
        self._inputs = {name: _copy(inputs[name]) for name in _KEPT if inputs.get(name) is not None}
        self._writes = versions(weights)

    @staticmethod
    def can_hold(inputs: dict[str, Any]) -> bool:
        """Whether the decoder's `inputs` are only tokens, with (rows, tokens) positions and padding."""
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.ndim}
        is_plain = all(name in _KEPT and x.ndim == 2 + (name == "inputs_embeds") for name, x in tensors.items())
        return is_plain and not inputs.get("output_router_logits")

    def get_seq_length(self, layer_idx: int = 0) -> int:  # type: ignore[override]
        return tokens_in(self._inputs).shape[1]

    def extend(self, inputs: dict[str, Any], decoder: nn.Module, weights: list[Tensor]) -> dict[str, Any]:
        """Return the decoder's inputs for this prefix followed by `inputs`, and become that longer prefix."""
        own, new, before = self._inputs, tokens_in(inputs), self.get_seq_length()
        if versions(weights) != self._writes:
            raise RuntimeError(
                "this cache comes from a call that trained, and is computed again when it is used, but the weights "
                "have changed since. Fill it under torch.no_grad() to keep the old keys"
            )
        if not self.can_hold(inputs) or ("attention_mask" in own and inputs.get("attention_mask") is None):
            self.refuse()
        joined = {"attention_mask": inputs.get("attention_mask")}
        if joined["attention_mask"] is None:  # so that the positions mark no documents
            joined["attention_mask"] = new.new_ones(len(new), before + new.shape[1], dtype=torch.long)
        if "input_ids" in own and inputs.get("input_ids") is not None:
            joined["input_ids"] = torch.cat([own["input_ids"], new], 1)
        else:
            embed: Any = decoder.get_input_embeddings()  # type: ignore[operator]
            parts = [x if x.is_floating_point() else embed(x) for x in (tokens_in(own), new)]
            joined |= {"input_ids": None, "inputs_embeds": torch.cat(parts, 1)}
        if "position_ids" in own or inputs.get("position_ids") is not None:
            counted = torch.arange(before + new.shape[1], device=new.device)[None].split([before, new.shape[1]], 1)
            given = own.get("position_ids"), inputs.get("position_ids")
            parts = [
                (default if x is None else x).expand(len(new), -1) for x, default in zip(given, counted, strict=True)
            ]
            joined["position_ids"] = torch.cat(parts, 1)
        self._inputs = {name: x for name, x in joined.items() if x is not None}
        if inputs.get("attention_mask") is None:
            del self._inputs["attention_mask"]
        return inputs | joined


def _copy(x: Tensor) -> Tensor:
    """A loader may reuse its buffers."""
    return x if x.is_floating_point() else x.clone()
