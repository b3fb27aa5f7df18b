"""The whole distributed forward as one `torch.library` op, the backward as another, and the gradient that joins them.

Plans are made inside the ops, from CPU tensors, so the compiler sees one node and no length. An eager call that
nothing intercepts runs the ops' bodies without the dispatcher, and keeps one program for both.

The ops are marked as having side effects, or the compiler would drop them on a rank that has no tokens.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cp_kernels.parallel.runner import Inputs, Results
from cp_kernels.runtime import call, compat
from cp_kernels.runtime.library import define_autograd_kernel, define_gradient, define_op, refuse_tangent
from cp_kernels.runtime.programs import Program, program_of
from cp_kernels.runtime.spec import SCHEMA, Spec, flatten, unflatten

_T = TypeVar("_T")

_FORWARD, _BACKWARD = "attention_forward", "attention_backward"


def run(spec: Spec, program: Program | None = None) -> tuple[Tensor, Tensor]:
    """Return out, and lse as (batch, heads, queries). `program` is a new one for this spec, if the caller has a key."""
    if torch.compiler.is_compiling():
        out, lse, _ = forward_op(*flatten(spec))
    elif compat.needs_dispatcher(spec.inputs):
        out, lse, _ = _through_the_op(spec, spec.training)
    else:
        return run_program(program or program_of(spec), spec.inputs)
    return out, lse


def run_program(program: Program, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The same for an eager call that nothing intercepts."""
    if program.training:
        return _Attention.apply(program.spec(inputs), program, *inputs[:4])[:2]
    return (_named(_FORWARD, program.forward, inputs) if compat.is_profiling() else program.forward(inputs))[0][:2]


def needs_gradient(inputs: Inputs) -> bool:
    if not torch.is_grad_enabled():
        return False
    query, key, value, sinks, _, _ = inputs
    return (
        query.requires_grad or key.requires_grad or value.requires_grad or (sinks is not None and sinks.requires_grad)
    )


def _through_the_op(spec: Spec, training: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
    if not training:
        return compat.without_autograd(forward_op, *flatten(spec))
    out, lse, *saved, _ = _Attention.apply(spec, None, *spec.inputs[:4])
    return out, lse, saved


class _Attention(torch.autograd.Function):
    """The forward op's gradient. `register_autograd` would add 0.25 ms a call, to flatten the op's lists."""

    @staticmethod
    def forward(
        ctx: Any, spec: Spec, program: Program | None, *_differentiable: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if program is None:
            out, lse, saved = compat.without_autograd(forward_op, *flatten(spec))
        else:
            (out, lse, saved), ctx.number = _named(_FORWARD, program.forward, spec.inputs)
        # What backward reads from `saved` need not stay alive twice. The stand-in for `out` is an output as well,
        # which ties a second derivative to this node, and so to its refusal.
        stand_in, inputs = _shape_only(out) if saved else None, spec.inputs
        if spec.placement.ulysses_group:
            inputs = inputs._replace(
                **{name: _shape_only(getattr(inputs, name)) for name in ("query", "key", "value", "bias")}
            )
        ctx.save_for_backward(out if stand_in is None else stand_in, lse, *inputs, *saved)
        ctx.rest_of_spec, ctx.program = spec[1:], program
        ctx.mark_non_differentiable(lse, *saved)
        ctx.set_materialize_grads(False)
        return out, lse, *saved, stand_in

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        dout = _shape_only(out) if dout is None else dout  # the other ranks still need this one's part
        refuse_tangent("the upstream gradient", dout)
        inputs, saved = Inputs(*tensors[: len(Inputs._fields)]), tensors[len(Inputs._fields) :]
        results = Results(out, lse, saved)
        if ctx.program is not None and not torch.is_grad_enabled() and not compat.needs_dispatcher([dout]):
            return None, None, *_named(_BACKWARD, ctx.program.backward, inputs, results, dout, ctx.number)
        arguments = dout, *results, *flatten(Spec(inputs, *ctx.rest_of_spec))
        gradients = (
            backward_op(*arguments) if torch.is_grad_enabled() else compat.without_autograd(backward_op, *arguments)
        )
        return None, None, *gradients[:3], None if inputs.sinks is None else gradients[3]


def _named(name: str, body: Callable[..., _T], *arguments: Any) -> _T:
    """An op's body, which a profiler sees under the op's name."""
    if not compat.is_profiling():
        return body(*arguments)
    with torch.profiler.record_function(f"cp_kernels::{name}"):
        return body(*arguments)


def _forward_kernel(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    spec = unflatten(arguments)
    (out, lse, saved), _ = program_of(spec).forward(spec.inputs)
    return out, lse, saved


def _backward_kernel(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    spec = unflatten(arguments)
    return [x for x in program_of(spec).backward(spec.inputs, Results(out, lse, saved), dout) if x is not None]


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    out, lse, saved = call.empty_results(unflatten(arguments))
    return out, lse, saved


def _empty_gradients(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _autograd_kernel(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    spec = unflatten(arguments)
    return _through_the_op(spec, needs_gradient(spec.inputs))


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
