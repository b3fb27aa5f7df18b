"""`attention`: check the arguments, make sure that the ranks agree, and run the op."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from cp_kernels.api import validation
from cp_kernels.api.sharding import Sharding
from cp_kernels.parallel import agreement, transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.ulysses import head_groups
from cp_kernels.plan.balance import in_rank_order
from cp_kernels.runtime import attention_op, layouts
from cp_kernels.runtime.call import Arguments, choose_kernels
from cp_kernels.runtime.library import grid_fields


@overload
def attention(query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[False] = ..., **_: Any) -> Tensor: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[True], **_: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mesh: DeviceMesh | Grid | None = None,
    sharding: Sharding | None = None,
    kv_sharding: Sharding | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    block: str | None = None,
    ops: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention over a sequence that is split across the ranks of a mesh. Every rank must make the call.

    Args:
        query, key, value: This rank's tokens, (batch, tokens, heads, head_dim), of any strides. K/V may have fewer
            heads, and value another head size.
        mesh: Has dims "ring" and/or "ulysses"; any other 1-D mesh is a ring. Default: the sharding's, else one device.
        sharding: Which positions each rank holds. Default: consecutive runs in rank order, whose lengths are asked of
            the ranks, at the cost of a small collective and a host sync.
        kv_sharding: The same for keys and values. Default: `sharding`.
        causal: A query sees the keys at or before its position.
        window: (left, right): a query sees the keys from `left` before it to `right` after it. None is no bound.
        cu_seqlens: The global boundaries of packed documents, from 0 to the whole length, for the whole batch.
        key_mask: (batch, local keys) or (batch, heads, local keys); bool (True attends) or additive.
        bias: Additive, (batch or 1, heads or 1, local queries, all keys in global order). It has no gradient.
        scale: Default: 1 / sqrt(head_dim).
        softcap: Scaled scores become softcap * tanh(score / softcap), before masks are added.
        sinks: (heads,) logits that join each softmax. Like any parameter's, their gradient is this rank's share.
        return_lse: Also return the log-sum-exp: (batch, tokens, heads), fp32, with no gradient.
        block: The kernel for the blocks: "auto", "cudnn", "flash", "native" or "triton". Default: CP_KERNELS_BLOCK.
        ops: Who merges, packs and accumulates: "auto", "triton", "cuda", "cpp" or "torch". Default: CP_KERNELS_OPS.

    Returns:
        The output, contiguous and in query's dtype. A query that sees no key gives zeros, and an lse of -inf.
    """
    given = kv_sharding if sharding is None else sharding
    grid = given.grid if mesh is None and isinstance(given, Sharding) else Grid.of(mesh)
    kv_sharding = sharding if kv_sharding is None else kv_sharding
    request = _Request(
        query, key, value, grid, sharding, kv_sharding, causal, window, cu_seqlens, key_mask, bias, scale, softcap,
        sinks, return_lse, block, ops,
    )  # fmt: skip
    if (validation.always_check_agreement() or sharding is None) and grid.world > 1:
        args = (torch.compiler.disable(_read_together) if torch.compiler.is_compiling() else _read_together)(request)
    else:
        args = _placed(_read_local(request), grid, sharding, kv_sharding)
    out, lse, _ = attention_op.run(args)
    return (out, lse.mT.contiguous()) if return_lse else out


class _Request(NamedTuple):
    """The arguments of `attention`, unchecked."""

    query: Tensor
    key: Tensor
    value: Tensor
    grid: Grid
    sharding: Sharding | None
    kv_sharding: Sharding | None
    causal: bool
    window: tuple[int | None, int | None] | None
    cu_seqlens: Sequence[int] | Tensor | None
    key_mask: Tensor | None
    bias: Tensor | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    return_lse: bool
    block: str | None
    ops: str | None


def _read_together(request: _Request) -> Arguments:
    """A fault on one rank, or a difference between ranks, is raised on all of them."""
    query, key, _, grid, sharding, kv_sharding, *_ = request
    on_device = transport.current_device(query.device if isinstance(query, Tensor) else torch.device("cpu"))
    try:
        args = _read_local(request)
        choose_kernels(args)
    except Exception as error:
        with on_device:
            agreement.report_failure(grid, error)
        raise
    facts = _shared_facts(args, grid, sharding, kv_sharding)
    remedy = "Every rank must call attention with the same shapes (tokens aside) and options."
    with on_device:
        lengths = agreement.require_agreement(grid, facts, remedy, (query.shape[1], key.shape[1]))
    sharding = sharding or Sharding._from_layout(in_rank_order([queries for queries, _ in lengths]), grid)
    kv_sharding = kv_sharding or Sharding._from_layout(in_rank_order([keys for _, keys in lengths]), grid)
    return _placed(args, grid, sharding, kv_sharding)


def _read_local(request: _Request) -> Arguments:
    """All that can be checked without knowing the other ranks' tokens."""
    query, key, value = validation.read_query_key_value(request.query, request.key, request.value)
    _check_fit("sharding", request.sharding, "query", query, request.grid)
    _check_fit("kv_sharding", request.kv_sharding, "key", key, request.grid)
    sinks = validation.read_sinks(request.sinks, query)
    left, right = validation.read_window(request.window, request.causal)
    return Arguments(
        query,
        key,
        value,
        sinks,
        validation.read_key_mask(request.key_mask, query, key.shape[1]),
        validation.read_bias(request.bias, query),
        None,
        None,
        validation.read_documents(request.cu_seqlens),
        [query.shape[1], key.shape[1]],
        left,
        right,
        validation.read_positive("scale", request.scale),
        validation.read_positive("softcap", request.softcap),
        1,
        validation.read_block(request.block),
        validation.read_ops(request.ops),
        attention_op.needs_gradient(query, key, value, sinks),
        bool(request.return_lse),
        *grid_fields(request.grid),
    )


def _placed(args: Arguments, grid: Grid, sharding: Sharding | None, kv_sharding: Sharding | None) -> Arguments:
    """The arguments with their shardings. Only one device may have none."""
    batch, queries, heads, head_dim = args.query.shape
    keys = args.key.shape[1]
    all_queries, all_keys = sharding.length if sharding else queries, kv_sharding.length if kv_sharding else keys
    if args.bias is not None and args.bias.shape[3] != all_keys:
        raise ValueError(f"bias is {validation.describe(args.bias)}; its last size must be all keys, {all_keys}")
    if args.documents is not None and all_queries != all_keys:
        raise ValueError(f"cu_seqlens needs as many keys as queries, but there are {all_keys} and {all_queries}")
    if sharding is None and kv_sharding is None:
        return args
    may_lose_a_rank = torch.compiler.is_compiling() and args.training and grid.world > 1
    if may_lose_a_rank and any(given and given._shortest_length == 0 for given in (sharding, kv_sharding)):
        raise ValueError(
            "the sharding leaves a rank without tokens, whose backward the compiler would drop while the others wait; "
            "run sequences shorter than the number of ranks without torch.compile"
        )
    return args._replace(
        query_table=sharding._encoded if sharding else None,
        key_table=kv_sharding._encoded if kv_sharding else None,
        gathered=[
            sharding._gathered_length if sharding else queries,
            kv_sharding._gathered_length if kv_sharding else keys,
        ],
        head_groups=head_groups(batch * (all_queries // grid.world) * heads * head_dim, grid.ulysses),
    )


def _check_fit(name: str, sharding: Sharding | None, tensor_name: str, tensor: Tensor, grid: Grid) -> None:
    if sharding is None:
        return
    if not isinstance(sharding, Sharding):
        raise TypeError(f"{name} is a {type(sharding).__name__}; it must be a cp_kernels.Sharding")
    if sharding.grid is not grid and grid_fields(sharding.grid) != grid_fields(grid):
        raise ValueError(f"{name} was built on another mesh than this call's; build it on the same one")
    if tensor.shape[1] != sharding.local_length:
        raise ValueError(
            f"{tensor_name} has {tensor.shape[1]} tokens, but {name} gives this rank {sharding.local_length} "
            f"of {sharding.length}; pass {name}.split of the whole tensor, and a kv_sharding for keys of other lengths"
        )


def _shared_facts(
    args: Arguments, grid: Grid, sharding: Sharding | None, kv_sharding: Sharding | None
) -> dict[str, object]:
    query, mask, bias = args.query, args.key_mask, args.bias
    return {
        "batch": query.shape[0],
        "heads": query.shape[2],
        "K/V heads": args.key.shape[2],
        "head_dim": query.shape[3],
        "value's head_dim": args.value.shape[3],
        "dtype": query.dtype,
        "device": query.device.type,
        "sharding": sharding and layouts.layout_of(sharding._encoded, grid.world),
        "kv_sharding": kv_sharding and layouts.layout_of(kv_sharding._encoded, grid.world),
        "causal or window": [side if side < validation.UNBOUNDED else None for side in (args.left, args.right)],
        "cu_seqlens": None if args.documents is None else args.documents.tolist(),
        "key_mask (dtype, heads)": None if mask is None else (mask.dtype, mask.shape[1]),
        "bias (dtype, batch, heads, keys)": None if bias is None else (bias.dtype, *bias.shape[:2], bias.shape[3]),
        "scale": args.scale,
        "softcap": args.softcap,
        "sinks": args.sinks is not None,
        "return_lse": args.with_lse,
        "block": args.block,
        "ops": args.ops,
        "whether gradients are needed": args.training,
    }
