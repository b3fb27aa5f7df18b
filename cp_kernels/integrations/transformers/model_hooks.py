"""The hooks around a whole model, which decide what its head gets."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cp_kernels.integrations.broadcast import copy_from_first
from cp_kernels.integrations.call_check import end_forward
from cp_kernels.integrations.transformers import compat
from cp_kernels.integrations.transformers.architecture import by_name, parameter_names
from cp_kernels.integrations.transformers.call import Arguments, Caching, ModelCall
from cp_kernels.integrations.transformers.decoder_hooks import DecoderHooks
from cp_kernels.integrations.transformers.generation import caching
from cp_kernels.integrations.transformers.head.deferred import defer_head, restore_head
from cp_kernels.integrations.transformers.head.fused_heads import FusedHead, has_fused_head, is_liger
from cp_kernels.integrations.transformers.head.kept import keep_all
from cp_kernels.integrations.transformers.head.loss import causal_lm_loss
from cp_kernels.integrations.transformers.outputs import model_outputs


class ModelHooks:
    def __init__(self, inner: DecoderHooks, model: nn.Module) -> None:
        self.inner, self.names = inner, parameter_names(model)
        self.wants_logits = False
        self.generating = False
        self.follow_up = caching.FollowUp()

    def enter(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._restore_head(model)  # after an interrupt
        if not self.inner.parallelism.active and "cp_log_probs" not in kwargs:
            return None
        inputs = by_name(self.names, args, kwargs)
        labels, kept = inputs.get("labels"), inputs.get("logits_to_keep", 0)
        call = ModelCall(model, inputs, labels, is_root=True)
        id(model)  # makes the compiler trace each model anew, so that the constant method runs for it
        if inputs.pop("cp_log_probs", False):
            call.local_head = call.wants_log_probs = True
            del inputs["labels"]
        elif isinstance(kept, Tensor) or kept:
            if "logits_to_keep" in self.names and not inputs.get("fused_lm_head"):
                call.kept, inputs["logits_to_keep"] = kept, keep_all(kept)
        elif has_fused_head(model, inputs, self._is_liger()):
            call.local_head, call.fused = True, FusedHead(inputs)
            inputs |= call.fused.arguments()
        elif labels is not None and not self.wants_logits:
            call.local_head = compat.assigned_loss_function(model) is causal_lm_loss
        if self.inner.parallelism.active and not torch.compiler.is_compiling():
            self.follow_up.check(inputs, call)
        if self.inner.parallelism.active and self.inner.architecture.is_composite:
            inputs = self.inner.check(model, inputs, call)  # before the towers run
            if "use_cache" in self.names:
                inputs["use_cache"] = call.caching is Caching.KEPT
        # Compiled code keeps the head in its graph, where the compiler fuses the loss.
        if call.local_head and call.fused is None and not torch.compiler.is_compiling():
            defer_head(model)
        return (), {**inputs, "return_dict": True, "cp_call": call}

    def leave(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        call = kwargs.get("cp_call")
        if call is None:
            return None
        self._restore_head(model)
        fields = None  # if the forward raised
        try:
            if output is not None:
                fields = model_outputs(model, dict(output.items()), call)
                if self.generating and self.inner.parallelism.active:  # so that rounding cannot part the ranks' tokens
                    copy_from_first(fields["logits"], self.inner.parallelism.grid)
        finally:
            if not call.reached_decoder:
                end_forward(self.inner.parallelism.grid)
            self.inner.join(call, fields)  # only now, since `log_probs` has run the head, whose adapter may draw
        return None if fields is None else self.inner.finish(type(output), fields, call)

    @torch.compiler.assume_constant_result
    def _is_liger(self) -> bool:
        """Trainer patches the forward only when training starts."""
        model = self.inner.model()
        return model is not None and is_liger(model)

    def _restore_head(self, model: nn.Module) -> None:
        if not torch.compiler.is_compiling():
            restore_head(model)
