"""The whole distributed forward as one `torch.library` op, and the backward as another.

Plans are made inside the ops, from CPU tensors, so the compiler sees one node and no length.
"""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Call, Kernel, Keys, Merged, Scoring
from cp_kernels.blocks.select import choose
from cp_kernels.blocks.tile import hide_lowest
from cp_kernels.ops import FusedOps, select_ops
from cp_kernels.parallel import tables
from cp_kernels.parallel.comm import Group
from cp_kernels.parallel.grid import Grid
from cp_kernels.parallel.library import (
    GRID_SCHEMA,
    define_autograd_kernel,
    define_gradient,
    define_op,
    grid_from,
    refuse_tangent,
    without_autograd,
)
from cp_kernels.parallel.records import Tokens
from cp_kernels.parallel.ring import Ring
from cp_kernels.parallel.ulysses import Ulysses, results_like, saved_like
from cp_kernels.plan.heads import deal_heads
from cp_kernels.plan.mask import UNBOUNDED, Mask
from cp_kernels.plan.ring import RingPlan, plan_ring
from cp_kernels.plan.runs import Layout, count, ring_layout

_logger = logging.getLogger("cp_kernels")


class Arguments(NamedTuple):
    """The forward op's arguments, already checked. The backward op takes them too."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    key_mask: Tensor | None  # (batch, 1 or heads, keys)
    bias: Tensor | None
    query_table: Tensor | None  # None: one device, in order
    key_table: Tensor | None
    documents: Tensor | None
    gathered: list[int]  # the queries and the keys of this rank's Ulysses group
    left: int
    right: int
    scale: float | None
    softcap: float | None
    head_groups: int
    block: str
    ops: str
    training: bool
    with_lse: bool
    place: list[int]
    ring_group: str
    ulysses_group: str

    @property
    def grid(self) -> Grid:
        return grid_from(self.place, self.ring_group, self.ulysses_group)


_TENSORS = Arguments._fields.index("gathered")
_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? key_mask, Tensor? bias, "
    "Tensor? query_table, Tensor? key_table, Tensor? documents, SymInt[] gathered, SymInt left, SymInt right, "
    f"float? scale, float? softcap, int head_groups, str block, str ops, bool training, bool with_lse, {GRID_SCHEMA}"
)


def choose_kernels(args: Arguments) -> tuple[Kernel, FusedOps]:
    """Raises if a kernel that was asked for by name cannot take the call."""
    query, mask = args.query, args.key_mask
    call = Call(
        query.device,
        query.dtype,
        query.shape[3],
        args.value.shape[3],
        causal=args.right < UNBOUNDED,
        window=args.left < UNBOUNDED,
        documents=args.documents is not None,
        key_mask=None if mask is None else "bool" if mask.dtype == torch.bool else "additive",
        key_mask_per_head=mask is not None and mask.shape[1] > 1,
        bias=args.bias is not None,
        softcap=args.softcap is not None,
        training=args.training,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    (kernel, passed_over), ops = choose(args.block, call), select_ops(args.ops, query.device)
    if _logger.isEnabledFor(logging.DEBUG):
        chosen = {"block": kernel.name, "ops": ops.name, "passed_over": passed_over}
        _logger.debug("block: %(block)s, ops: %(ops)s, passed over: %(passed_over)s", chosen, extra=chosen)
    return kernel, ops


def _plan(args: Arguments) -> Ring | Ulysses:
    """Everything that can refuse comes before the first message."""
    grid, (_, queries, heads, head_dim), (_, keys, kv_heads, _) = args.grid, args.query.shape, args.key.shape
    query_layout, key_layout = _layout(args.query_table, queries, grid), _layout(args.key_table, keys, grid)
    length = 0 if args.documents is None else sum(map(count, query_layout))
    mask = tables.mask_of(args.left, args.right, args.documents, length)
    plan, tokens = _plan_tokens(query_layout, key_layout, mask, grid)
    kernel, ops = choose_kernels(args)

    device = args.query.device
    scoring = Scoring(head_dim**-0.5 if args.scale is None else args.scale, args.softcap)
    ring = Ring(plan, Group(grid.ring_group, device) if grid.ring > 1 else None, kernel, scoring, ops)
    if grid.ulysses == 1:
        return ring
    deal = deal_heads(heads, kv_heads, grid.ulysses, args.head_groups)
    return Ulysses(ring, Group(grid.ulysses_group, device), tokens, deal, heads // kv_heads)


@lru_cache(maxsize=64)
def _plan_tokens(queries: Layout, keys: Layout, mask: Mask, grid: Grid) -> tuple[RingPlan, Tokens]:
    plan = plan_ring(ring_layout(queries, grid.ulysses), ring_layout(keys, grid.ulysses), mask, grid.ring_rank)
    return plan, Tokens(*(tuple(count(layout[peer]) for peer in grid.ulysses_peers) for layout in (queries, keys)))


def _layout(table: Tensor | None, tokens: int, grid: Grid) -> Layout:
    return (((0, tokens),),) if table is None else tables.layout_of(table, grid.world)


def _keys(args: Arguments) -> Keys:
    mask = args.key_mask
    return Keys(
        args.key, args.value, mask if mask is None or mask.dtype == torch.bool else hide_lowest(mask), args.bias
    )


def _own_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast would round the fp32 arithmetic inside."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    """out, lse as (batch, heads, queries), and what Ulysses keeps for backward."""
    args = Arguments(*arguments)
    if args.query.shape[0] == 0:
        return _fake_forward(*arguments)
    with _own_precision(args.query.device):
        runner = _plan(args)
        if isinstance(runner, Ring):
            return *runner.forward(args.query, _keys(args), args.sinks), []
        out, lse, saved = runner.forward(args.query, _keys(args), args.sinks, args.with_lse, args.training)
        return out, lse if args.with_lse else lse.zero_(), saved


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    args = Arguments(*arguments)
    query, saves = args.query, args.training and args.grid.ulysses > 1
    saved = saved_like(query, _keys(args), args.gathered, args.head_groups, args.grid) if saves else []
    return *results_like(query, args.value, query.shape[1], query.shape[2]), saved


def _backward(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    """dq, dk, dv and, with sinks, their gradient from this rank's queries."""
    args = Arguments(*arguments)
    if args.query.shape[0] == 0:
        return [x.zero_() for x in _fake_backward(dout, out, lse, saved, *arguments)]
    with _own_precision(args.query.device):
        runner = _plan(args)
        if isinstance(runner, Ring):
            gradients = list(runner.backward(args.query, _keys(args), Merged(out, dout, lse)))
        else:
            gradients = runner.backward(args.query, _keys(args), dout, saved)
        if args.sinks is not None:
            weights = (args.sinks[:, None] - lse).exp_().masked_fill_(lse == -torch.inf, 0.0)
            gradients.append(-(weights.mT * (out.float() * dout).sum(dim=3)).sum(dim=(0, 1)))
        return gradients


def _fake_backward(dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


class _Attention(torch.autograd.Function):
    """The forward op's gradient. `register_autograd` would add 0.25 ms a call, to flatten the op's lists."""

    @staticmethod
    def forward(ctx: Any, args: Arguments, *_differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, saved = without_autograd(forward_op, *args)
        kept_out = out
        if args.ulysses_group:
            # Backward works from `saved`, so these need not stay alive.
            args = args._replace(
                **{name: _shape_only(getattr(args, name)) for name in ("query", "key", "value", "bias")}
            )
            kept_out = _shape_only(out) if args.sinks is None else out
        ctx.save_for_backward(kept_out, lse, *args[:_TENSORS], *saved)
        ctx.settings = args[_TENSORS:]
        ctx.mark_non_differentiable(lse, *saved)
        ctx.set_materialize_grads(False)
        return out, lse, *saved, None if kept_out is out else kept_out

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        dout = _shape_only(out) if dout is None else dout  # the other ranks still need this one's part
        refuse_tangent("the upstream gradient", dout)
        arguments = (dout, out, lse, tensors[_TENSORS:], *tensors[:_TENSORS], *ctx.settings)
        dq, dk, dv, *dsinks = (
            backward_op(*arguments) if torch.is_grad_enabled() else without_autograd(backward_op, *arguments)
        )
        return None, dq, dk, dv, dsinks[0] if dsinks else None


def run_forward(args: Arguments) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The forward op, entered at its autograd kernel, which saves eager calls a trip through the dispatcher."""
    inputs = args.query, args.key, args.value, args.sinks
    if not needs_gradient(*inputs):
        return without_autograd(forward_op, *args)
    out, lse, *saved, _ = _Attention.apply(args, *inputs)
    return out, lse, saved


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _shape_only(x: Any) -> Any:
    return None if x is None else x.new_zeros(()).expand(x.shape)


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise RuntimeError(
        "cp_kernels.attention has no second derivative; compute such terms, a gradient penalty say, "
        "with scaled_dot_product_attention's math backend on unsharded tensors"
    )


forward_op = define_op(
    f"attention_forward({_SCHEMA}) -> (Tensor, Tensor, Tensor[])", _forward, _fake_forward, communicates=True
)
backward_op = define_op(
    f"attention_backward(Tensor dout, Tensor out, Tensor lse, Tensor[] saved, {_SCHEMA}) -> Tensor[]",
    _backward,
    _fake_backward,
    communicates=True,
)
define_autograd_kernel(forward_op, lambda *arguments: run_forward(Arguments(*arguments)))
define_gradient(backward_op, _refuse_second_derivative)
