"""One call of a language model. The decoder splits its inputs and gathers its outputs, so any head is exact.

The exceptions are the language-modelling loss and log-probabilities: there the head runs on this rank's tokens.
A vision tower runs on sharded tensors, and so do a decoder and a head that have unknown code.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from cp_kernels.integrations.transformers import compat, decoder
from cp_kernels.integrations.transformers.architecture import by_name
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES, WITHHELD, cache_in, length_of
from cp_kernels.integrations.transformers.generation.caching import caching_of
from cp_kernels.integrations.transformers.generation.prefix import Prefix
from cp_kernels.integrations.transformers.head.deferred import defer_head
from cp_kernels.integrations.transformers.head.fused_heads import FusedHead, has_fused_head
from cp_kernels.integrations.transformers.head.kept import keep_all
from cp_kernels.integrations.transformers.head.loss import causal_lm_loss
from cp_kernels.integrations.transformers.lazy_logits import FUSED, lazy_logits
from cp_kernels.integrations.transformers.outputs import model_outputs
from cp_kernels.integrations.transformers.state import Caching, CallState
from cp_kernels.model.broadcast import copy_from_first
from cp_kernels.model.call import Arguments
from cp_kernels.model.state import parallelism_of
from cp_kernels.sharded_tensor.steps import to_whole


class ModelCall(CallState):
    def __init__(self, adapter: Any, root: Any, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(adapter, root, sharded)
        self.starts_outside, is_model = not adapter.is_decoder(root), parallelism_of(root) is not None
        self._names, self._is_stock = adapter.names_of(root), not sharded and "cp_score" not in kwargs
        self.tracked, self.knows_head, self._knows_root = adapter.verdicts(type(root))
        self.knows_head |= not self.starts_outside
        if self._is_stock:
            return
        inputs = by_name(self._names, args, kwargs)
        self._as_tuple = not (root.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"])
        self.read_cache_options(root, inputs)
        if is_model and self.starts_outside:
            self._choose_head(root, inputs)

    @property
    def has_shards(self) -> bool:
        return self.tracked or self.adapter.has_towers

    def read_cache_options(self, module: Any, inputs: dict[str, Any]) -> None:
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = getattr(self.adapter.decoder_config, "use_cache", False)
        use_cache = bool(use_cache) and not self.adapter.drops_its_cache()
        # A sharded cache has no backward. In eval mode a caller who names the cache is taken to decode.
        names_cache = inputs.get("use_cache") or any([name in inputs for name in CACHE_NAMES])  # noqa: C419
        may_train = module.training or not (names_cache or self.adapter.architecture.is_composite)
        self.caching = caching_of(inputs, use_cache, may_train and torch.is_grad_enabled())
        self.may_jump = use_cache or self.adapter.is_flash

    def _choose_head(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        self.labels, kept = inputs.get("labels"), inputs.get("logits_to_keep", 0)
        if inputs.get("cp_score"):
            self.local_head, self.score = self.knows_head, inputs["cp_score"]
        elif not self.knows_head or isinstance(cache_in(inputs), Prefix):
            return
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
            "the cache's length": _length(cache_in(inputs)),
        }

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self.adapter.is_decoder(module):
            self.reached_decoder = True
            return decoder.enter(self, module, args, kwargs) if self.sharded else (args, kwargs)
        if self._is_stock or module is not self.root:
            return args, kwargs
        inputs = by_name(self._names, args, kwargs)
        self.given_tokens = inputs.get("input_ids"), inputs.get("inputs_embeds")
        if not (self._knows_root or self.score is not None):
            return args, kwargs
        if self.score is not None:
            inputs = {name: x for name, x in inputs.items() if name not in ("cp_score", "labels")}
        elif self.kept is not None:
            inputs["logits_to_keep"] = keep_all(self.kept)
        elif self.fused is not None:
            inputs |= self.fused.arguments()
        if self.sharded and self.adapter.architecture.is_composite and "use_cache" in self._names:
            inputs["use_cache"] = self.caching is Caching.KEPT
        # Compiled code keeps the head in its graph, where the compiler fuses the loss.
        if self.local_head and self.fused is None and not torch.compiler.is_compiling():
            self.deferred = defer_head(module)
        return (), {**inputs, "return_dict": True}

    def leave(self, module: nn.Module, output: Any) -> Any:
        if self.adapter.is_decoder(module):
            return decoder.leave(self, module, output) if self.sharded else output
        if self._is_stock or module is not self.root or not (self._knows_root or self.score is not None):
            return output
        self.close()  # `score` calls the head itself
        fields = model_outputs(module, dict(output.items()), self)
        return type(output)(**fields)

    def finish(self, output: Any) -> Any:
        if self._is_stock or not isinstance(output, ModelOutput):
            return super().finish(output)
        fields = dict(output.items())
        unread = self._unread(fields.pop("logits")) if "logits" in fields and self._has_its_loss(fields) else {}
        if self.sharded and self.adapter.generating and "logits" in fields:
            fields["logits"] = to_whole(fields["logits"])
            copy_from_first(fields["logits"], self.parallelism.grid)  # so that rounding cannot part the ranks' tokens
        fields = {**super().finish(fields), **unread}
        if self.sharded and self.caching is Caching.WITHHELD and hasattr(output, f"{self.adapter.cache_name}"):
            fields = {**fields, self.adapter.cache_name: WITHHELD if self.prefix is None else self.prefix}
        if self._knows_root:
            output = type(output)(**fields)
            return output.to_tuple() if self._as_tuple else output
        for name, value in fields.items():  # a subclass may have added fields of its own
            output[name] = value
        return output

    def _has_its_loss(self, fields: dict[str, Any]) -> bool:
        """Return whether the logits have served for the loss, and so may never be read."""
        if self.score is not None or self.batch is None:
            return self.local_head and self.score is None
        return self.local_head or (not self.knows_head and "loss" in fields and not torch.compiler.is_compiling())

    def _unread(self, logits: Tensor) -> dict[str, Any]:
        """Return them as a field that sends nothing until it is read. Compiled code has fused them with the loss."""
        if not self.local_head:
            return {"logits": logits}
        if torch.compiler.is_compiling():
            return {"logits": FUSED}
        return {"logits": lazy_logits(logits, self.batch, self.domain)}

    def close(self) -> None:
        decoder.close(self)
        if self.deferred is not None:
            self.deferred.undo()
            self.deferred = None


def _length(cache: Any) -> int:
    return 0 if cache is None else cache.get_seq_length() if isinstance(cache, Prefix) else length_of(cache)
