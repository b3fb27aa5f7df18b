"""`attention`: find the program of an earlier call like this one, or check the arguments and make one."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from cp_kernels.api import validation
from cp_kernels.api.mask import Mask, MaskLike, read_mask
from cp_kernels.api.sharding import Sharding
from cp_kernels.ops.graphs import refuse_capture
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid, MeshLike
from cp_kernels.parallel.runner import Inputs
from cp_kernels.peers import agreement
from cp_kernels.plan.balance import in_rank_order
from cp_kernels.runtime import attention_op, capture, compat, facts, programs
from cp_kernels.runtime.kernel_choice import choose_kernels
from cp_kernels.runtime.library import grid_fields
from cp_kernels.runtime.options import Options, read_options
from cp_kernels.runtime.padding import PaddedMask
from cp_kernels.runtime.programs import Program
from cp_kernels.runtime.spec import MaskSpec, Placement, Spec

# All that can be checked without knowing the other ranks' tokens. The last is whether gradients are needed.
_LocalSpec = tuple[Inputs, MaskSpec, Options, bool]


class _Keywords(TypedDict, total=False):
    """Those of `attention` that its overloads share. A test holds them equal to its signature."""

    mesh: MeshLike
    sharding: Sharding | None
    kv_sharding: Sharding | None
    causal: bool
    window: tuple[int | None, int | None] | None
    cu_seqlens: Sequence[int] | Tensor | None
    mask: MaskLike | None
    key_mask: Tensor | None
    bias: Tensor | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    dropout: float
    dropout_seed: int | None
    block: str | None
    ops: str | None
    schedule: str | None


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[False] = ..., **keywords: Unpack[_Keywords]
) -> Tensor: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: bool, **keywords: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mesh: MeshLike = None,
    sharding: Sharding | None = None,
    kv_sharding: Sharding | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    mask: MaskLike | None = None,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: int | None = None,
    return_lse: bool = False,
    block: str | None = None,
    ops: str | None = None,
    schedule: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention over a sequence that is split across the ranks of a mesh. Every rank must make the call.

    Args:
        query, key, value: This rank's tokens, (batch, tokens, heads, head_dim), of any strides. K/V may have fewer
            heads, and value another head size.
        mesh: Has dims "ring" and/or "ulysses"; a dim "cp", any other 1-D mesh, or a process group is a ring.
            Default: the sharding's, else one device.
        sharding: Which positions each rank holds. Default: consecutive runs in rank order, whose lengths are asked of
            the ranks, which breaks a compiled graph.
        kv_sharding: The same for keys and values. Default: `sharding`.
        causal: A query sees the keys at or before its position.
        window: (left, right): a query sees the keys from `left` before it to `right` after it. None or -1: no bound.
        cu_seqlens: The global boundaries of packed documents, from 0 to the whole length, for the whole batch.
        mask: Any other pattern: a `Mask`, or FlexAttention's `BlockMask` for the whole sequence. With `causal`,
            `window` or `cu_seqlens`, a pair must pass all of them.
        key_mask: (batch, local keys) or (batch, heads, local keys); bool or integer (nonzero attends), or additive.
            It may be on the CPU, where the call can read it and masks only the keys near the padding.
        bias: Additive or bool; it broadcasts to (batch, heads, local queries, all keys in order). It has no gradient.
        scale: Default: 1 / sqrt(head_dim).
        softcap: Scaled scores become softcap * tanh(score / softcap), before masks are added.
        sinks: (heads,) logits that join each softmax. Like any parameter's, their gradient is this rank's share.
        dropout: The probability of dropping an attention weight. It applies whenever it is not 0, as in SDPA.
        dropout_seed: The same on all ranks. With it, every mesh, schedule and kernel drops the same weights.
            Default: each rank draws one from torch's CPU generator, and all use the first rank's.
        return_lse: Also return the log-sum-exp: (batch, tokens, heads), fp32, with no gradient.
        block: The kernel for the blocks: "auto", "cudnn", "flash", "native" or "triton"; the inexact "sage" or
            "flash-fp8"; or a name from `register_block`. Default: CP_KERNELS_BLOCK.
        ops: Who merges, packs and accumulates: "auto", "triton", "cuda", "cpp" or "torch". Default: CP_KERNELS_OPS.
        schedule: How a ring takes its peers: "ring" (one at a time, for the least memory), "staged" (several, for the
            fewest kernel calls) or "auto" (by a cost model, within a memory budget). Default: CP_KERNELS_SCHEDULE.

    Returns:
        The output, contiguous and in query's dtype. A query that sees no key gives zeros, and an lse of -inf.
        With `return_lse`, the output and the log-sum-exp.

    Raises:
        TypeError, ValueError: An argument is not as described, a kernel that was named cannot take the call, or the
            ranks' arguments differ. Nothing has been sent, and the group stays usable.
        RuntimeError: The `ops` that were named cannot run on this device.
    """
    given = kv_sharding if sharding is None else sharding
    grid = given.grid if mesh is None and isinstance(given, Sharding) else Grid.of(mesh)
    kv_sharding = sharding if kv_sharding is None else kv_sharding
    key_states = None
    if isinstance(key_mask, PaddedMask):
        key_mask, key_states = key_mask
    tensors, name, program = Inputs(query, key, value, sinks, key_mask, bias), None, None
    if not torch.compiler.is_compiling() and (mask is None or (isinstance(mask, Mask) and mask._states is None)):
        others = key_states, scale, softcap, dropout, dropout_seed, return_lse, block, ops, schedule
        name, program = _look_up(tensors, grid, sharding, kv_sharding, (causal, window, cu_seqlens, mask), others)
    if program is not None:
        inputs = tensors if program.takes_as_given else validation.read_inputs(*tensors)
        out, lse = attention_op.run_program(program, inputs)
        return (out, lse.mT.contiguous()) if return_lse else out

    def read() -> _LocalSpec:
        inputs = validation.read_inputs(*tensors)
        _check_fit("sharding", sharding, "query", inputs.query, grid)
        _check_fit("kv_sharding", kv_sharding, "key", inputs.key, grid)
        options = read_options(
            scale=scale,
            softcap=softcap,
            dropout=dropout,
            dropout_seed=dropout_seed,
            return_lse=return_lse,
            block=block,
            ops=ops,
            schedule=schedule,
        )
        visible = read_mask(causal, window, cu_seqlens, mask, inputs.query, grid.ring)
        return inputs, visible, options, attention_op.needs_gradient(inputs)

    if grid.world > 1 and sharding is None:
        read_together = torch.compiler.disable(_read_together) if torch.compiler.is_compiling() else _read_together
        spec = read_together(read, query, grid, kv_sharding)
    else:
        try:
            spec = _placed(read(), grid, sharding, kv_sharding)
        except Exception as error:
            validation.share_refusal(grid, error)
            raise
    spec = spec if key_states is None else spec._replace(key_states=key_states)
    if name is not None:
        program = Program(spec, name, takes_as_given=all(map(operator.is_, tensors, spec.inputs)))
    if torch.compiler.is_compiling() and capture.suits_a_graph(spec) and _has_parts(grid, sharding, kv_sharding):
        out, lse = capture.run(spec, *[() if each is None else each._parts for each in (sharding, kv_sharding)])
    else:
        out, lse = attention_op.run(spec, program)
    return (out, lse.mT.contiguous()) if return_lse else out


def _look_up(
    tensors: Inputs,
    grid: Grid,
    sharding: Sharding | None,
    kv_sharding: Sharding | None,
    mask: tuple[Any, ...],
    others: tuple[Any, ...],
) -> tuple[Hashable | None, Program | None]:
    """Return the key of a call's arguments as they were given, and the program of an earlier call that had it."""
    try:
        if (sharding is None and (grid.ring_group or grid.ulysses_group)) or compat.needs_dispatcher(tensors):
            return None, None
        for each in (sharding,) if kv_sharding is sharding else (sharding, kv_sharding):
            others += (None,) if each is None else (each._encoded, *vars(each.grid).values())
        key = programs.key_of(tensors, grid, *read_mask(*mask), *others)
        return key, programs.find(key)
    except Exception:  # validation says what is wrong, and tells the other ranks
        return None, None


def _has_parts(grid: Grid, sharding: Sharding | None, kv_sharding: Sharding | None) -> bool:
    if sharding is None or kv_sharding is None:
        return grid.world == 1 and kv_sharding is None
    return len(sharding._parts) > 0 and len(kv_sharding._parts) > 0


def _read_together(read: Callable[[], _LocalSpec], query: Tensor, grid: Grid, kv_sharding: Sharding | None) -> Spec:
    """Ask the ranks for their lengths. A fault on one rank, or a difference between ranks, is raised on all of them."""
    refuse_capture("the exchange of the ranks' lengths", "pass a sharding")
    if isinstance(query, Tensor):
        transport.use_gpu(grid, query.device)
    try:
        local = read()
        choose_kernels(*local)
    except Exception as error:
        agreement.report_failure(grid, error)
        raise
    inputs, key_layout = local[0], None if kv_sharding is None else kv_sharding._encoded
    shared = facts.attention_facts("forward", *local) | facts.sharding_facts(grid, None, key_layout)
    lengths = agreement.require_agreement(grid, shared, facts.REMEDY, (inputs.query.shape[1], inputs.key.shape[1]))
    sharding = Sharding._from_layout(in_rank_order([queries for queries, _ in lengths]), grid)
    kv_sharding = kv_sharding or Sharding._from_layout(in_rank_order([keys for _, keys in lengths]), grid)
    return _placed(local, grid, sharding, kv_sharding)


def _placed(local: _LocalSpec, grid: Grid, sharding: Sharding | None, kv_sharding: Sharding | None) -> Spec:
    """The spec, with its shardings. Only one device may have none."""
    inputs, mask, options, training = local
    queries, keys = inputs.query.shape[1], inputs.key.shape[1]
    all_queries, all_keys = sharding.length if sharding else queries, kv_sharding.length if kv_sharding else keys
    if inputs.bias is not None and inputs.bias.shape[3] != all_keys:
        raise ValueError(f"bias is {validation.describe(inputs.bias)}; its last size must be all keys, {all_keys}")
    if mask.documents is not None and all_queries != all_keys:
        raise ValueError(f"cu_seqlens needs as many keys as queries, but there are {all_keys} and {all_queries}")
    may_lose_a_rank = training and torch.compiler.is_compiling() and grid.world > 1
    if may_lose_a_rank and any(given and given._shortest_length == 0 for given in (sharding, kv_sharding)):
        raise ValueError(
            "the sharding leaves a rank without tokens, whose backward the compiler would drop while the others wait; "
            "run sequences shorter than the number of ranks without torch.compile"
        )
    place, ring_group, ulysses_group = grid_fields(grid)
    placement = Placement(
        query_layout=sharding._encoded if sharding else None,
        key_layout=kv_sharding._encoded if kv_sharding else None,
        gathered_queries=sharding._gathered_length if sharding else queries,
        gathered_keys=kv_sharding._gathered_length if kv_sharding else keys,
        place=place,
        ring_group=ring_group,
        ulysses_group=ulysses_group,
    )
    seed = torch.randint(2**63 - 1, (), device="cpu") if options.dropout and options.dropout_seed is None else None
    return Spec(inputs=inputs, mask=mask, options=options, placement=placement, training=training, drawn_seed=seed)


def _check_fit(name: str, sharding: Sharding | None, tensor_name: str, tensor: Tensor, grid: Grid) -> None:
    if sharding is None:
        return
    if not isinstance(sharding, Sharding):
        raise TypeError(f"{name} is a {type(sharding).__name__}; it must be a cp_kernels.Sharding")
    if not sharding.grid.is_same_mesh(grid):
        raise ValueError(f"{name} was built on another mesh than this call's; build it on the same one")
    if tensor.shape[1] != sharding.local_length:
        raise ValueError(
            f"{tensor_name} has {tensor.shape[1]} tokens, but {name} gives this rank {sharding.local_length} "
            f"of {sharding.length}; pass {name}.split of the whole tensor, and a kv_sharding for keys of other lengths"
        )
