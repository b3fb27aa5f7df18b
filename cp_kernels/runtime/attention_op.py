"""The whole distributed forward as one `torch.library` op, the backward as another, and the gradient that joins them.

Plans are made inside the ops, from CPU tensors, so the compiler sees one node and no length. An eager call that
nothing observes runs the ops' bodies without the dispatcher, and plans once for both.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cp_kernels.runtime import call
from cp_kernels.runtime.call import Arguments, Results, Runner
from cp_kernels.runtime.library import (
    GRID_SCHEMA,
    define_autograd_kernel,
    define_gradient,
    define_op,
    needs_dispatcher,
    refuse_tangent,
    without_autograd,
)

_T = TypeVar("_T")

_TENSORS = Arguments._fields.index("gathered")
_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? key_mask, Tensor? bias, "
    "Tensor? query_table, Tensor? key_table, Tensor? documents, SymInt[] gathered, SymInt left, SymInt right, "
    f"float? scale, float? softcap, int head_groups, str block, str ops, bool training, bool with_lse, {GRID_SCHEMA}"
)


def run(args: Arguments) -> Results:
    if torch.compiler.is_compiling():
        return forward_op(*args)
    given = args.query, args.key, args.value, args.sinks, args.key_mask, args.bias
    runner = None if needs_dispatcher(given) or not args.query.shape[0] else call.prepare(args)
    return _with_gradient(args, runner, args.training)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _with_gradient(args: Arguments, runner: Runner | None, training: bool) -> Results:
    if not training:
        return _forward(args, runner)
    out, lse, *saved, _ = _Attention.apply(args, runner, *args[:4])
    return out, lse, saved


def _forward(args: Arguments, runner: Runner | None) -> Results:
    return without_autograd(forward_op, *args) if runner is None else _as_kernel(call.forward, runner, args)


class _Attention(torch.autograd.Function):
    """The forward op's gradient. `register_autograd` would add 0.25 ms a call, to flatten the op's lists."""

    @staticmethod
    def forward(
        ctx: Any, args: Arguments, runner: Runner | None, *_differentiable: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        out, lse, saved = _forward(args, runner)
        # What backward reads from `saved` need not stay alive twice. The stand-in for `out` is an output as well,
        # which ties a second derivative to this node, and so to its refusal.
        stand_in = _shape_only(out) if saved else None
        if args.ulysses_group:
            args = args._replace(
                **{name: _shape_only(getattr(args, name)) for name in ("query", "key", "value", "bias")}
            )
        ctx.save_for_backward(out if stand_in is None else stand_in, lse, *args[:_TENSORS], *saved)
        ctx.settings, ctx.runner = args[_TENSORS:], runner
        ctx.mark_non_differentiable(lse, *saved)
        ctx.set_materialize_grads(False)
        return out, lse, *saved, stand_in

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        dout = _shape_only(out) if dout is None else dout  # the other ranks still need this one's part
        refuse_tangent("the upstream gradient", dout)
        args, results = Arguments(*tensors[:_TENSORS], *ctx.settings), (dout, out, lse, tensors[_TENSORS:])
        if torch.is_grad_enabled():
            gradients = backward_op(*results, *args)
        elif ctx.runner is None or needs_dispatcher([dout]):
            gradients = without_autograd(backward_op, *results, *args)
        else:
            gradients = _as_kernel(call.backward, ctx.runner, args, *results)
        return None, None, *gradients[:3], None if args.sinks is None else gradients[3]


def _as_kernel(body: Callable[..., _T], runner: Runner, args: Arguments, *more: Any) -> _T:
    """Autograd keeps no record of the views inside, and autocast does not round the fp32 arithmetic."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if not torch._C._is_any_autocast_enabled():
            return body(runner, args, *more)
        with torch.autocast(args.query.device.type, enabled=False):
            return body(runner, args, *more)


def _forward_kernel(*arguments: Any) -> Results:
    args = Arguments(*arguments)
    if args.query.shape[0] == 0:
        return call.empty_results(args)
    return _as_kernel(call.forward, call.prepare(args), args)


def _backward_kernel(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    args = Arguments(*arguments)
    if args.query.shape[0] == 0:
        return [x.zero_() for x in _empty_gradients(dout, out, lse, saved, *arguments)]
    return _as_kernel(call.backward, call.prepare(args), args, dout, out, lse, saved)


def _empty_gradients(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _shape_only(x: Any) -> Any:
    return None if x is None else x.new_zeros(()).expand(x.shape)


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise RuntimeError(
        "cp_kernels.attention has no second derivative; compute such terms, a gradient penalty say, "
        "with scaled_dot_product_attention's math backend on unsharded tensors"
    )


forward_op = define_op(
    f"attention_forward({_SCHEMA}) -> (Tensor, Tensor, Tensor[])",
    _forward_kernel,
    lambda *arguments: call.empty_results(Arguments(*arguments)),
    communicates=True,
)
backward_op = define_op(
    f"attention_backward(Tensor dout, Tensor out, Tensor lse, Tensor[] saved, {_SCHEMA}) -> Tensor[]",
    _backward_kernel,
    _empty_gradients,
    communicates=True,
)
define_autograd_kernel(forward_op, lambda *args: _with_gradient(Arguments(*args), None, needs_gradient(*args[:4])))
define_gradient(backward_op, _refuse_second_derivative)
