"""The hooks that split a causal language model's tokens over the ranks.

The decoder's hooks split its inputs and gather its outputs, so any head on top computes what it would unsharded.
The exceptions are the language-modelling loss and log-probabilities: there the head runs on this rank's tokens.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.call_check import check_forward, end_forward
from cp_kernels.integrations.fsdp import reduce_the_same_parameters
from cp_kernels.integrations.generators import join_generators
from cp_kernels.integrations.gradients import model_output, warn_if_averaged
from cp_kernels.integrations.parallelize import unsharded
from cp_kernels.integrations.state import BACKEND, Parallelism, attach, parallelism_of
from cp_kernels.integrations.transformers import compat, support
from cp_kernels.integrations.transformers.batch import shard_inputs
from cp_kernels.integrations.transformers.deferred import defer_head, restore_head
from cp_kernels.integrations.transformers.fused_heads import FusedHead, has_fused_head, is_liger
from cp_kernels.integrations.transformers.guard import Guard
from cp_kernels.integrations.transformers.kept import gather_kept, keep_all
from cp_kernels.integrations.transformers.loss import LossRequest, causal_lm_loss, label_log_probs
from cp_kernels.integrations.transformers.options import share_options
from cp_kernels.integrations.turns import Turns
from cp_kernels.integrations.weights import synchronize_weights

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install(model: PreTrainedModel, parallelism: Parallelism) -> None:
    if existing := parallelism_of(model):
        vars(existing).update(vars(parallelism))  # the hooks are in place, and read it at each call
        share_options(model, existing)
        return
    decoder = support.decoder_of(model)
    if any(parallelism_of(module) for module in model.modules()) or hasattr(decoder, "_cp_hooks"):
        raise ValueError("this model shares its decoder with one that is parallelized; parallelize only one of them")
    support.check_model(model)
    model.set_attn_implementation(BACKEND)
    attach(model, parallelism)
    share_options(model, parallelism)

    hooks = decoder._cp_hooks = _Hooks(parallelism, model, decoder)
    turns = Turns()
    with turns.around(decoder):
        decoder.register_forward_pre_hook(hooks.enter_decoder, with_kwargs=True)
        decoder.register_forward_hook(hooks.leave_decoder, always_call=True)
    for rotary in support.rotary_embeddings(decoder, in_layers=False):
        rotary.register_forward_pre_hook(hooks.enter_rotary, with_kwargs=True)
        rotary.register_forward_hook(hooks.leave_rotary)
    if model is not decoder:
        with turns.around(model):
            model.register_forward_pre_hook(hooks.enter_model, with_kwargs=True)
            # Before FSDP's hook, which must see the outputs that backward will start from.
            model.register_forward_hook(hooks.leave_model, with_kwargs=True, always_call=True, prepend=True)
    if isinstance(model, GenerationMixin):
        compat.wrap_generate(model, _generate)
        if model.loss_function is ForCausalLMLoss:
            model.loss_function = causal_lm_loss


@contextmanager
def returning_logits(model: nn.Module) -> Iterator[None]:
    """Inside, a call with labels returns whole logits too, as the unsharded model does."""
    found = [(hooks, hooks.wants_logits) for module in model.modules() if (hooks := vars(module).get("_cp_hooks"))]
    try:
        for hooks, _ in found:
            hooks.wants_logits = True
        yield
    finally:
        for hooks, wanted in found:
            hooks.wants_logits = wanted


class _WeakModule:
    """In a model's deep copy it refers to the copy."""

    def __init__(self, module: nn.Module | None) -> None:
        self._reference = None if module is None else weakref.ref(module)

    def __call__(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeakModule, (self(),)


class _Hooks:
    """Keeps no module alive, and a deep copy of the model gets hooks that serve the copy."""

    def __init__(self, parallelism: Parallelism, model: nn.Module, decoder: nn.Module) -> None:
        self.parallelism = parallelism
        self.model_names, self.decoder_names = _parameter_names(model), _parameter_names(decoder)
        self.model, self.decoder = _WeakModule(model), _WeakModule(decoder)
        self.guard = Guard()
        self.guard.place(decoder)
        # Set only while the decoder runs. No layer reads it, since a layer may be recomputed later.
        self.call: LossRequest | None = None
        self.outermost = False
        self.wants_logits = False

    def enter_model(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._restore_head(model)  # after an interrupt
        if not self.parallelism.active and "cp_log_probs" not in kwargs:
            return None
        inputs = _by_name(self.model_names, args, kwargs)
        labels, kept = inputs.get("labels"), inputs.get("logits_to_keep", 0)
        call = LossRequest(labels, local_head=False, as_tuple=_wants_tuple(model, inputs))
        id(model)  # as for the decoder, below
        if inputs.pop("cp_log_probs", False):
            call.local_head = call.wants_log_probs = True
            del inputs["labels"]
        elif isinstance(kept, Tensor) or kept:
            if "logits_to_keep" in self.model_names and not inputs.get("fused_lm_head"):
                call.kept, inputs["logits_to_keep"] = kept, keep_all(kept)
        elif has_fused_head(model, inputs, self._is_liger()):
            call.local_head, call.fused = True, FusedHead(inputs)
            inputs |= call.fused.arguments()
        elif labels is not None and not self.wants_logits:
            call.local_head = compat.assigned_loss_function(model) is causal_lm_loss
        # Compiled code keeps the head in its graph, where the compiler fuses the loss.
        if call.local_head and call.fused is None and not torch.compiler.is_compiling():
            defer_head(model)
        return (), {**inputs, "return_dict": True, "cp_call": call}

    @torch.compiler.assume_constant_result
    def _is_liger(self) -> bool:
        """Trainer patches the forward only when training starts."""
        model = self.model()
        return model is not None and is_liger(model)

    def _restore_head(self, model: nn.Module) -> None:
        if not torch.compiler.is_compiling():
            restore_head(model)

    def enter_decoder(
        self, decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        self.call, self.guard.sharded = None, False
        if not self.parallelism.active:
            if (call := kwargs.get("cp_call")) is None:
                return None
            call.reached_decoder = True  # for `log_probs`
            return args, {name: value for name, value in kwargs.items() if name != "cp_call"}
        inputs = _by_name(self.decoder_names, args, kwargs)
        call = inputs.pop("cp_call", None)
        self.outermost = call is None
        if call is None:
            support.check_direct_call(decoder, self.parallelism)
            call = LossRequest(None, local_head=False, as_tuple=_wants_tuple(decoder, inputs))
        self._join(call, ())  # in case the model calls its decoder twice
        id(decoder)  # makes the compiler trace each model anew, so that the constant method runs for it
        self._prepare()
        # First, so that what follows refuses on every rank or on none.
        compared = {**inputs, "labels": call.labels, "whether the loss is computed on shards": call.local_head}
        compared |= {"logits_to_keep": call.kept, "whether log_probs is called": call.wants_log_probs}
        compared |= {} if call.fused is None else call.fused.whole
        zero, identity = check_forward(self.parallelism, "transformers", decoder, compared)
        support.check_call(decoder, inputs)
        warn_if_averaged(decoder, self.parallelism)
        call.batch, inputs = shard_inputs(inputs, zero, identity, self.parallelism, decoder)
        if call.fused is not None:
            call.fused.fill(call.batch)
        call.reached_decoder = True
        call.forked = self.guard.sharded = call.batch is not None
        self.guard.keys.take()  # left by a call that raised
        self.call = call
        return (), {**inputs, "return_dict": True}

    @torch.compiler.assume_constant_result
    def _prepare(self) -> None:
        """The compiler runs this on the real model, rather than tracing it."""
        model, decoder = self.model(), self.decoder()
        assert decoder is not None, "it is running"
        model = decoder if model is None else model  # a user may keep only the decoder
        if self.parallelism.grid.world > 1:
            synchronize_weights(model, self.parallelism)
            reduce_the_same_parameters(model)
            self.guard.place(decoder)

    def enter_rotary(self, rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Dynamic scaling depends on the largest position, so the tables are made for all positions, then split."""
        if self.call is None or self.call.batch is None:
            return None
        gather = self.call.batch.sharding.gather
        if "position_ids" in kwargs:
            return args, {**kwargs, "position_ids": gather(kwargs["position_ids"], dim=-1)}
        return (args[0], gather(args[1], dim=-1), *args[2:]), kwargs

    def leave_rotary(self, rotary: nn.Module, args: tuple[Any, ...], tables: Any) -> Any:
        if self.call is None or self.call.batch is None:
            return None
        sharding = self.call.batch.sharding
        return tree_map_only(Tensor, lambda table: sharding.split(table, dim=-2), tables)

    def leave_decoder(self, decoder: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call, self.call = self.call, None
        self.guard.sharded = False
        if self.parallelism.active and (call is None or call.batch is None or output is None):
            end_forward(self.parallelism.grid)  # there is no join to do it
        if call is not None and not call.local_head:  # a head on all tokens must draw alike on all ranks
            self._join(call, output)
        if call is None or output is None:  # unsharded, or the forward raised
            return None
        fields = dict(output.items())
        fields = {name: _gather(name, value, call) for name, value in fields.items()}
        return self._finish(type(output), fields, call) if self.outermost else type(output)(**fields)

    def leave_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        call = kwargs.get("cp_call")
        if call is None:
            return None
        self._restore_head(model)
        fields = None  # if the forward raised
        try:
            if output is not None:
                fields = _whole_outputs(model, dict(output.items()), call)
        finally:
            self._join(call, fields)  # only now, since `log_probs` has run the head, whose adapter may draw
        return None if fields is None else self._finish(type(output), fields, call)

    def _join(self, call: LossRequest, output: Any) -> None:
        if call.forked:
            call.forked = False
            join_generators(self.parallelism, dict(output.items()) if isinstance(output, dict) else output)

    def _finish(self, output_type: Any, fields: dict[str, Any], call: LossRequest) -> Any:
        if self.parallelism.active:
            fields = tree_map_only(Tensor, lambda x: model_output(x, self.parallelism), fields)
        output = output_type(**fields)
        return output.to_tuple() if call.as_tuple else output


def _whole_outputs(model: nn.Module, fields: dict[str, Any], call: LossRequest) -> dict[str, Any]:
    if call.reached_decoder and call.wants_log_probs:
        assert call.labels is not None
        return {"logits": label_log_probs(fields["logits"], call.labels, call.batch)}
    if call.reached_decoder and call.fused is not None and "loss" in fields:
        return call.fused.whole_outputs({name: x for name, x in fields.items() if name != "logits"}, call.batch)
    if not call.reached_decoder or (call.local_head and call.batch is not None and not call.reached_loss):
        raise NotImplementedError(
            f"{type(model).__name__} does not hand its keyword arguments to its decoder and to loss_function, as "
            "happens with a patched forward or a fused loss other than TRL's or Liger's; use the stock forward"
        )
    return {name: value for name, value in fields.items() if not (name == "logits" and call.local_head)}


def _gather(name: str, value: Any, call: LossRequest) -> Any:
    batch = call.batch
    if name == "last_hidden_state" and call.kept is not None:
        return gather_kept(value, call.kept, batch)
    if batch is None:
        return value
    if name == "last_hidden_state":
        return value if call.local_head else batch.output(batch.gather(value))
    if name in ("hidden_states", "router_logits"):  # with whole router logits, the balancing loss is exact too
        return tree_map_only(Tensor, lambda x: batch.gather_flat(x) if x.ndim == 2 else batch.gather(x), value)
    if isinstance(value, tuple) and not value:
        return value
    raise NotImplementedError(
        f"the model's {name} would cover only this rank's tokens; use cp_kernels.unsharded(model)"
    )


def _generate(model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with unsharded(model):
        return generate(*args, **kwargs)


def _parameter_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}


def _wants_tuple(module: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    return not (module.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"])
