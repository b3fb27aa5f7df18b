"""One call of a language model. The decoder splits its inputs and gathers its outputs, so any head is exact.

The exceptions are the language-modelling loss and log-probabilities: there the head runs on this rank's tokens.
What comes before the decoder, such as a vision tower, runs whole on every rank.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.integrations.transformers import compat, decoder
from cp_kernels.integrations.transformers.architecture import by_name
from cp_kernels.integrations.transformers.generation.cache import WITHHELD, cache_in, length_of
from cp_kernels.integrations.transformers.generation.caching import caching_of
from cp_kernels.integrations.transformers.head.deferred import defer_head
from cp_kernels.integrations.transformers.head.fused_heads import FusedHead, has_fused_head
from cp_kernels.integrations.transformers.head.kept import keep_all
from cp_kernels.integrations.transformers.head.loss import causal_lm_loss
from cp_kernels.integrations.transformers.outputs import model_outputs
from cp_kernels.integrations.transformers.state import Caching, CallState
from cp_kernels.model.broadcast import copy_from_first
from cp_kernels.model.call import Arguments
from cp_kernels.model.state import parallelism_of


class ModelCall(CallState):
    def __init__(self, adapter: Any, root: Any, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(adapter, root, sharded)
        self.starts_outside, is_model = not adapter.is_decoder(root), parallelism_of(root) is not None
        self._names = adapter.names_of(root)
        self._is_stock = not sharded and "cp_score" not in kwargs
        if self._is_stock:
            return
        inputs = by_name(self._names, args, kwargs)
        self._as_tuple = not (root.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"])
        self.caching = caching_of(root, inputs, is_root=is_model)
        if is_model and self.starts_outside:
            self._choose_head(root, inputs)

    def _choose_head(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        self.labels, kept = inputs.get("labels"), inputs.get("logits_to_keep", 0)
        if inputs.get("cp_score"):
            self.local_head, self.score = True, inputs["cp_score"]
        elif isinstance(kept, Tensor) or kept:
            if "logits_to_keep" in self._names and not inputs.get("fused_lm_head"):
                self.kept = kept
        elif has_fused_head(model, inputs, is_liger := self.adapter.is_liger()):
            self.local_head, self.fused = True, FusedHead(inputs, is_liger)
        elif self.labels is not None and not self.adapter.wants_logits:
            self.local_head = compat.assigned_loss_function(model) is causal_lm_loss

    def compared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        inputs = by_name(self._names, args, kwargs)
        return {
            **inputs,
            "whether the loss is computed on shards": self.local_head,
            "whether a cache is kept": self.caching is Caching.KEPT,
            "the cache's length": 0 if cache_in(inputs) is None else length_of(cache_in(inputs)),
        }

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self.adapter.is_decoder(module):
            self.reached_decoder = True
            return decoder.enter(self, module, args, kwargs) if self.sharded else (args, kwargs)
        if self._is_stock or module is not self.root:
            return args, kwargs
        inputs = by_name(self._names, args, kwargs)
        self.given_tokens = inputs.get("input_ids"), inputs.get("inputs_embeds")
        if self.score is not None:
            inputs = {name: x for name, x in inputs.items() if name not in ("cp_score", "labels")}
        elif self.kept is not None:
            inputs["logits_to_keep"] = keep_all(self.kept)
        elif self.fused is not None:
            inputs |= self.fused.arguments()
        if self.sharded and not torch.compiler.is_compiling():
            self.adapter.follow_up.check(inputs, self)
        if self.sharded and self.adapter.architecture.is_composite and "use_cache" in self._names:
            inputs["use_cache"] = self.caching is Caching.KEPT
        # Compiled code keeps the head in its graph, where the compiler fuses the loss.
        if self.local_head and self.fused is None and not torch.compiler.is_compiling():
            self.deferred = defer_head(module)
        return (), {**inputs, "return_dict": True}

    def leave(self, module: nn.Module, output: Any) -> Any:
        if self.adapter.is_decoder(module):
            return decoder.leave(self, module, output) if self.sharded else output
        if self._is_stock or module is not self.root:
            return output
        self.close()  # `score` calls the head itself
        fields = model_outputs(module, dict(output.items()), self)
        if self.sharded and self.adapter.generating:  # so that rounding cannot part the ranks' tokens
            copy_from_first(fields["logits"], self.parallelism.grid)
        return type(output)(**fields)

    def finish(self, output: Any) -> Any:
        if self._is_stock:
            return super().finish(output)
        fields = super().finish(dict(output.items()))
        if self.sharded and self.caching is Caching.WITHHELD and self.adapter.cache_name is not None:
            fields = {**fields, self.adapter.cache_name: WITHHELD}
        output = type(output)(**fields)
        return output.to_tuple() if self._as_tuple else output

    def close(self) -> None:
        decoder.close(self)
        if self.deferred is not None:
            self.deferred.undo()
            self.deferred = None
