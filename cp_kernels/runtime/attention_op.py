"""The whole distributed forward as one `torch.library` op, the backward as another, and the gradient that joins them.

Plans are made inside the ops, from CPU tensors, so the compiler sees one node and no length. An eager call that
nothing intercepts runs the ops' bodies without the dispatcher, and plans once for both.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cp_kernels.parallel.runner import Inputs, Results, Runner
from cp_kernels.runtime import call, compat, padding
from cp_kernels.runtime.call_agreement import agreed
from cp_kernels.runtime.library import define_autograd_kernel, define_gradient, define_op, refuse_tangent
from cp_kernels.runtime.spec import SCHEMA, Spec, flatten, unflatten

_T = TypeVar("_T")

_FORWARD, _BACKWARD = "attention_forward", "attention_backward"


def run(spec: Spec) -> tuple[Tensor, Tensor]:
    """out, and lse as (batch, heads, queries)."""
    if torch.compiler.is_compiling():
        out, lse, _ = forward_op(*flatten(spec))
    elif not spec.inputs.query.shape[0] or compat.needs_dispatcher(spec.inputs):
        out, lse, _ = _with_gradient(spec, None, spec.training)
    else:
        with agreed(spec, "forward") as (number, seed, _):
            out, lse, _ = _with_gradient(spec, call.prepare(spec, seed), spec.training, number)
    return out, lse


def needs_gradient(inputs: Inputs) -> bool:
    if not torch.is_grad_enabled():
        return False
    query, key, value, sinks, _, _ = inputs
    return (
        query.requires_grad or key.requires_grad or value.requires_grad or (sinks is not None and sinks.requires_grad)
    )


def _with_gradient(
    spec: Spec, runner: Runner | None, training: bool, number: int = 0
) -> tuple[Tensor, Tensor, list[Tensor]]:
    if not training:
        return _forward(spec, runner)
    out, lse, *saved, _ = _Attention.apply(spec, runner, number, *spec.inputs[:4])
    return out, lse, saved


def _forward(spec: Spec, runner: Runner | None) -> tuple[Tensor, Tensor, list[Tensor]]:
    if runner is None:
        return compat.without_autograd(forward_op, *flatten(spec))
    return _directly(_FORWARD, call.forward, runner, spec.inputs)


class _Attention(torch.autograd.Function):
    """The forward op's gradient. `register_autograd` would add 0.25 ms a call, to flatten the op's lists."""

    @staticmethod
    def forward(
        ctx: Any, spec: Spec, runner: Runner | None, number: int, *_differentiable: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        out, lse, saved = _forward(spec, runner)
        # What backward reads from `saved` need not stay alive twice. The stand-in for `out` is an output as well,
        # which ties a second derivative to this node, and so to its refusal.
        stand_in, inputs = _shape_only(out) if saved else None, spec.inputs
        if spec.placement.ulysses_group:
            inputs = inputs._replace(
                **{name: _shape_only(getattr(inputs, name)) for name in ("query", "key", "value", "bias")}
            )
        ctx.save_for_backward(out if stand_in is None else stand_in, lse, *inputs, *saved)
        ctx.rest_of_spec, ctx.runner, ctx.number = spec[1:], runner, number
        ctx.mark_non_differentiable(lse, *saved)
        ctx.set_materialize_grads(False)
        return out, lse, *saved, stand_in

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        dout = _shape_only(out) if dout is None else dout  # the other ranks still need this one's part
        refuse_tangent("the upstream gradient", dout)
        inputs, saved = Inputs(*tensors[: len(Inputs._fields)]), tensors[len(Inputs._fields) :]
        spec, results = Spec(inputs, *ctx.rest_of_spec), Results(out, lse, saved)
        if ctx.runner is not None and not torch.is_grad_enabled() and not compat.needs_dispatcher([dout]):
            with agreed(spec, "backward", ctx.number):
                return None, None, None, *_directly(_BACKWARD, call.backward, ctx.runner, inputs, results, dout)
        arguments = dout, *results, *flatten(spec)
        gradients = (
            backward_op(*arguments) if torch.is_grad_enabled() else compat.without_autograd(backward_op, *arguments)
        )
        return None, None, None, *gradients[:3], None if inputs.sinks is None else gradients[3]


def _directly(name: str, body: Callable[..., _T], runner: Runner, inputs: Inputs, *more: Any) -> _T:
    """An op's body. A profiler sees it under the op's name."""
    if not compat.is_profiling():
        return compat.as_kernel(inputs.query, body, runner, inputs, *more)
    with torch.profiler.record_function(f"cp_kernels::{name}"):
        return compat.as_kernel(inputs.query, body, runner, inputs, *more)


def _forward_kernel(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    spec = unflatten(arguments)
    with agreed(spec, "forward") as (_, seed, _):
        if spec.inputs.query.shape[0] == 0:
            return _empty_results(*arguments)
        out, lse, saved = compat.as_kernel(spec.inputs.query, call.forward, call.prepare(spec, seed), spec.inputs)
    return out, lse, saved


def _backward_kernel(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    spec, results = unflatten(arguments), Results(out, lse, saved)
    with agreed(spec, "backward") as (_, seed, keeps_a_plan):
        if spec.inputs.query.shape[0] == 0:
            return [x.zero_() for x in _empty_gradients(dout, out, lse, saved, *arguments)]
        if keeps_a_plan and spec.key_states is None:  # that rank would not answer where its padding is
            spec = spec._replace(key_states=padding.unknown_states(1))
        runner = call.prepare(spec, seed)
        gradients = compat.as_kernel(spec.inputs.query, call.backward, runner, spec.inputs, results, dout)
    return [x for x in gradients if x is not None]


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    out, lse, saved = call.empty_results(unflatten(arguments))
    return out, lse, saved


def _empty_gradients(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _autograd_kernel(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    spec = unflatten(arguments)
    return _with_gradient(spec, None, needs_gradient(spec.inputs))


def _shape_only(x: Any) -> Any:
    return None if x is None else x.new_zeros(()).expand(x.shape)


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise RuntimeError(
        "cp_kernels.attention has no second derivative; compute such terms, a gradient penalty say, "
        "with scaled_dot_product_attention's math backend on unsharded tensors"
    )


forward_op = define_op(
    f"{_FORWARD}({SCHEMA}) -> (Tensor, Tensor, Tensor[])", _forward_kernel, _empty_results, communicates=True
)
backward_op = define_op(
    f"{_BACKWARD}(Tensor dout, Tensor out, Tensor lse, Tensor[] saved, {SCHEMA}) -> Tensor[]",
    _backward_kernel,
    _empty_gradients,
    communicates=True,
)
define_autograd_kernel(forward_op, _autograd_kernel)
define_gradient(backward_op, _refuse_second_derivative)
