"""The llama3 family: each rank holds one run of the packed sequence, wherever its documents end.

Its arguments describe only the documents that this rank's queries touch, and `attention` needs them all. So the ranks
tell each other theirs, on the host.
"""

from array import array
from bisect import bisect_left
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from cp_kernels.api.sharding import Sharding
from cp_kernels.compat import uncompiled
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.agreement import refusal, require_agreement
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of
from cp_kernels.plan.expression import Documents
from cp_kernels.ring_flash_attn.functions import (
    as_tensor,
    attend_documents,
    check_dims,
    read_options,
    refusing_together,
)
from cp_kernels.ring_flash_attn.layouts import Boundaries, grid_of, on_host

_REMEDY = "Every rank must pass what llama3_flash_attn_prepare_cu_seqlens gave it for one cu_seqlens and this `causal`"


class _Part(NamedTuple):
    """The documents that a rank's queries touch, in global positions."""

    queries: Boundaries  # cut to the rank's tokens
    keys: Boundaries  # whole, except that a causal call's end with the queries

    @staticmethod
    def of(documents: Boundaries, causal: bool, rank: int, world: int) -> "_Part":
        start, stop = (documents[-1] // world * r for r in (rank, rank + 1))
        first, last = bisect_left(documents, start), bisect_left(documents, stop)
        head, *inner, tail = documents[first - (documents[first] != start) : last + 1]
        return _Part((start, *inner, stop), (head, *inner, stop if causal else tail))


def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor, causal: bool, rank: int, world_size: int
) -> tuple[Tensor, Tensor, int, int, slice]:
    """From the whole sequence's boundaries, return a rank's arguments of the llama3 functions.

    They are cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k and local_k_slice.
    """
    part = _Part.of(evenly_split(cu_seqlens, world_size), causal, rank, world_size)
    cu_seqlens_q, cu_seqlens_k = (cu_seqlens.new_tensor([end - ends[0] for end in ends]) for ends in part)
    max_seqlen_q, max_seqlen_k = (max(stop - start for start, stop in pairwise(ends)) for ends in part)
    return cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, slice(part.keys[0], part.keys[-1])


def evenly_split(cu_seqlens: Tensor, world: int) -> Boundaries:
    """Return the boundaries, which must give every rank as many tokens."""
    documents = Documents(on_host(cu_seqlens)).boundaries
    if len(documents) < 2 or documents[0] != 0 or not documents[-1] or documents[-1] % world:
        raise ValueError(
            f"cu_seqlens is {list(documents)!s:.200}; it must run from 0 to a multiple of the number of ranks, "
            f"{world}. Pad the sequence, and make the padding a last document"
        )
    return documents


def check_heads_k_stride(heads_k_stride: int) -> None:
    """There it bounds the gathered K/V. A ring gathers none, and no result depends on it."""
    if not isinstance(heads_k_stride, int) or heads_k_stride < 1:
        raise ValueError(f"heads_k_stride is {heads_k_stride!r}; it must be a positive int")


def llama3_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    heads_k_stride: int,
    local_k_slice: slice,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Attention on this rank's (tokens, heads, head_dim), with the results of `llama3_flash_attn_prepare_cu_seqlens`.

    Returns the output, or with `return_attn_probs` (output, lse as (heads, tokens), None).
    """
    grid = grid_of(group)
    with refusing_together(grid):
        check_dims(3, q, k, v)
        check_heads_k_stride(heads_k_stride)
        options = read_options(q, k, dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic)
    documents = uncompiled(_exchange)(q, cu_seqlens_q, cu_seqlens_k, local_k_slice, bool(causal), grid)
    sharding = Sharding.contiguous(q.shape[0] * grid.world, grid)
    return attend_documents(q, k, v, sharding, documents, return_attn_probs, options)


def _exchange(q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, keys: slice, causal: bool, grid: Grid) -> Tensor:
    """Return the whole sequence's boundaries."""
    tokens = q.shape[0]
    transport.use_gpu(grid, q.device)
    with refusing_together(grid):
        pairs = zip(on_host(cu_seqlens_q), on_host(cu_seqlens_k), strict=True)
        own = array("q", [end for query, key in pairs for end in (query + grid.rank * tokens, key + (keys.start or 0))])
    facts = {CALL: "llama3_flash_attn_varlen_func", "the number of tokens": tokens, "causal": causal}
    sizes = [size for (size,) in require_agreement(grid, facts, _REMEDY, (len(own) * own.itemsize,))]
    padded = own.tobytes().ljust(max(sizes), b"\0")
    gathered = peers_of(grid).all_gather(padded, "tell their documents") if grid.world > 1 else [padded]
    documents = _joined(tuple(each[:size] for each, size in zip(gathered, sizes, strict=True)), tokens, causal)
    if documents is None:
        raise refusal(grid, f"the ranks' cu_seqlens_q, cu_seqlens_k and local_k_slice do not fit together. {_REMEDY}")
    return as_tensor(documents)


@lru_cache(maxsize=8)
def _joined(by_rank: tuple[bytes, ...], tokens: int, causal: bool) -> Boundaries | None:
    """Return the boundaries from which each rank's part follows, or None if there are none."""
    world, numbers = len(by_rank), [memoryview(each).cast("q") for each in by_rank]
    parts = [_Part(tuple(each[::2]), tuple(each[1::2])) for each in numbers]
    documents = tuple(sorted({0, tokens * world, *(start for part in parts for start in part.keys[:-1])}))
    if documents[0] < 0 or documents[-1] != tokens * world or not tokens:
        return None
    for rank, part in enumerate(parts):  # as sets, since an empty document repeats a boundary
        if list(map(set, part)) != list(map(set, _Part.of(documents, causal, rank, world))):
            return None
    return documents
