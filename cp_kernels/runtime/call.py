"""From a call's checked arguments to its plan and kernels, and running those forward and backward."""

import logging
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from cp_kernels.blocks import registry
from cp_kernels.blocks.contract import Kernel, KernelRequest, Keys, Merged, Scoring
from cp_kernels.blocks.inputs import hide_lowest
from cp_kernels.ops import FusedOps, select_ops
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.records import TokenCounts
from cp_kernels.parallel.ring import Ring, sink_gradient
from cp_kernels.parallel.transport import Group
from cp_kernels.parallel.ulysses import Ulysses, results_like, saved_like
from cp_kernels.plan.heads import assign_heads
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.plan.ring import RingPlan, plan_ring
from cp_kernels.plan.runs import Layout, count, ring_layout
from cp_kernels.runtime import layouts
from cp_kernels.runtime.library import grid_from

Runner = Ring | Ulysses
Results = tuple[Tensor, Tensor, list[Tensor]]  # out, lse as (batch, heads, queries), and what else backward needs

_logger = logging.getLogger("cp_kernels")


class Arguments(NamedTuple):
    """In the order that the ops take them."""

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


def choose_kernels(args: Arguments) -> tuple[Kernel, FusedOps]:
    """Raises if a kernel that was asked for by name cannot take the call."""
    query, mask = args.query, args.key_mask
    call = KernelRequest(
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
    (kernel, passed_over), ops = registry.choose(args.block, call), select_ops(args.ops, call.device)
    if _logger.isEnabledFor(logging.DEBUG):
        chosen = {"block": kernel.name, "ops": ops.name, "passed_over": passed_over}
        _logger.debug("block: %(block)s, ops: %(ops)s, passed over: %(passed_over)s", chosen, extra=chosen)
    return kernel, ops


def prepare(args: Arguments) -> Runner:
    """Everything that can refuse comes before the first message."""
    (_, queries, heads, head_dim), (_, keys, kv_heads, _), device = args.query.shape, args.key.shape, args.query.device
    query_table = queries if args.query_table is None else layouts.as_bytes(args.query_table)
    if args.key_table is None:
        key_table: bytes | int = keys
    else:
        key_table = query_table if args.key_table is args.query_table else layouts.as_bytes(args.key_table)
    documents = None if args.documents is None else tuple(args.documents.tolist())
    plan, tokens = _plan(query_table, key_table, args.left, args.right, documents, *args.place)
    kernel, ops = choose_kernels(args)

    scoring = Scoring(head_dim**-0.5 if args.scale is None else args.scale, args.softcap)
    group = Group(args.ring_group, device) if args.ring_group else None
    ring = Ring(plan, group, kernel, scoring, ops, _out_dtype(args))
    if not args.ulysses_group:
        return ring
    assignment = assign_heads(heads, kv_heads, len(tokens.queries), args.head_groups)
    return Ulysses(ring, Group(args.ulysses_group, device), tokens, assignment, heads // kv_heads)


def forward(runner: Runner, args: Arguments) -> Results:
    query, keys = args.query, _keys(args)
    if isinstance(runner, Ulysses):
        return runner.forward(query, keys, args.sinks, args.with_lse, args.training)
    out, lse = runner.forward(query, keys, args.sinks)
    return (out, lse, []) if out.dtype == query.dtype else (out.to(query.dtype), lse, [out])


def backward(
    runner: Runner, args: Arguments, dout: Tensor, out: Tensor, lse: Tensor, saved: list[Tensor]
) -> list[Tensor]:
    """dq, dk, dv and, with sinks, this rank's share of their gradient."""
    if isinstance(runner, Ulysses):
        return runner.backward(args.query, _keys(args), args.sinks, dout, saved)
    merged = Merged(saved[0] if saved else out, dout, lse)
    gradients = list(runner.backward(args.query, _keys(args), merged))
    return gradients if args.sinks is None else [*gradients, sink_gradient(args.sinks, merged)]


def empty_results(args: Arguments) -> Results:
    """Like those of `forward`, from sizes that may be symbolic."""
    query, out_dtype, saved = args.query, _out_dtype(args), []
    out, lse = results_like(query, args.value, query.shape[1], query.shape[2])
    if args.training and args.ulysses_group:
        grid = grid_from(args.place, args.ring_group, args.ulysses_group)
        saved = saved_like(query, _keys(args), args.gathered, args.head_groups, grid, out_dtype)
    elif out_dtype != query.dtype:
        saved = [torch.empty_like(out, dtype=out_dtype)]
    return out, lse, saved


@lru_cache(maxsize=64)
def _plan(
    queries: bytes | int, keys: bytes | int, left: int, right: int, documents: tuple[int, ...] | None, *place: int
) -> tuple[RingPlan, TokenCounts]:
    """Tables come as bytes, which hash faster than layouts. One device may give a number of tokens instead."""
    grid = Grid(*place)  # type: ignore[arg-type]
    held = [_layout(table, grid.world) for table in (queries, keys)]
    mask = layouts.mask_of(left, right, documents, sum(map(count, held[0])))
    query_layout, key_layout = (ring_layout(layout, grid.ulysses) for layout in held)
    tokens = TokenCounts(*(tuple(count(layout[peer]) for peer in grid.ulysses_peers) for layout in held))
    return plan_ring(query_layout, key_layout, mask, grid.ring_rank), tokens


def _layout(table: bytes | int, world: int) -> Layout:
    return (((0, table),),) if isinstance(table, int) else layouts.decode(table, world)


def _out_dtype(args: Arguments) -> torch.dtype:
    query = args.query
    return torch.float32 if args.training and registry.trains_in_fp32(args.block, query.is_cpu) else query.dtype


def _keys(args: Arguments) -> Keys:
    mask = args.key_mask
    return Keys(
        args.key, args.value, mask if mask is None or mask.dtype == torch.bool else hide_lowest(mask), args.bias
    )
