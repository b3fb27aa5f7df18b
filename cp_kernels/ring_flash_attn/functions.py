"""The ring, zigzag and stripe families, and what all families do with flash-attn's arguments.

Of W ranks, rank r holds the r-th of W chunks in a ring, the r-th and the r-th last of 2W chunks in a zigzag, and tokens
r, r + W, ... in a stripe. The varlen functions do so for each document, and take the whole `cu_seqlens` divided by W.
No result depends on `max_seqlen`. `ring_flash_attn_func` and `zigzag_ring_flash_attn_func` compile whole.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.api.validation import describe, share_refusal
from cp_kernels.compat import uncompiled
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.expression import Documents
from cp_kernels.ring_flash_attn.layouts import Boundaries, MakeSharding, grid_of, on_host

Function = Callable[..., Any]
Family = tuple[Function, Function, Function]  # with q, k and v; with q and kv; with qkv


def batch_family(name: str, layout: MakeSharding) -> Family:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> Any:
        """Attention on this rank's (batch, tokens, heads, head_dim). `window_size` counts in the whole sequence.

        Returns the output, or with `return_attn_probs` (output, lse as (batch, heads, tokens), None).
        """
        grid = grid_of(group)
        with refusing_together(grid):
            check_dims(4, q, k, v)
            options = read_options(q, k, dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic)
            queries = layout((0, q.shape[1] * grid.world), grid)
            keys = queries if k.shape[1] == q.shape[1] else layout((0, k.shape[1] * grid.world), grid)
        result = attention(q, k, v, sharding=queries, kv_sharding=keys, return_lse=return_attn_probs, **options)
        return (result[0], result[1].mT.contiguous(), None) if return_attn_probs else result

    return with_packed_forms(name, function)


def varlen_family(name: str, layout: MakeSharding) -> Family:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> Any:
        """Attention on this rank's (tokens, heads, head_dim). `cu_seqlens` bounds its parts of the documents.

        Returns the output, or with `return_attn_probs` (output, lse as (heads, tokens), None).
        """
        grid = grid_of(group)
        with refusing_together(grid):
            check_dims(3, q, k, v)
            options = read_options(q, k, dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic)
            sharding, documents = uncompiled(_place)(cu_seqlens, q.shape[0], layout, grid)
        return attend_documents(q, k, v, sharding, documents, return_attn_probs, options)

    return with_packed_forms(name, function)


def _place(cu_seqlens: Tensor, tokens: int, layout: MakeSharding, grid: Grid) -> tuple[Sharding, Tensor]:
    local = Documents(on_host(cu_seqlens)).boundaries
    if local[:1] + local[-1:] != (0, tokens):
        raise ValueError(
            f"cu_seqlens is {list(local)!s:.200}; it must run from 0 to this rank's {tokens} tokens. Divide the whole "
            f"sequence's by the number of ranks, {grid.world}"
        )
    documents = tuple(end * grid.world for end in local)
    return layout(documents, grid), as_tensor(documents)


def as_tensor(documents: Boundaries) -> Tensor:
    return torch.tensor(documents, device="cpu")


def attend_documents(
    q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, documents: Tensor, return_lse: bool, options: dict[str, Any]
) -> Any:
    """`attention` on tensors with no batch dim, with flash-attn's results."""
    result: Any = attention(
        q[None], k[None], v[None], sharding=sharding, cu_seqlens=documents, return_lse=return_lse, **options
    )
    return (result[0].squeeze(0), result[1][0].mT.contiguous(), None) if return_lse else result.squeeze(0)


def read_options(
    q: Tensor,
    k: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> dict[str, Any]:
    """Return flash-attn's arguments as those of `attention`."""
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes is not supported; call cp_kernels.attention with ALiBi as its bias")
    if q.shape[-3] != k.shape[-3] and (causal or tuple(window_size) != (-1, -1)):
        raise ValueError(
            f"causal and window_size need as many keys as queries, but this rank has {k.shape[-3]} and {q.shape[-3]}; "
            "call cp_kernels.attention with a kv_sharding"
        )
    # On a CPU every kernel is deterministic, and torch's switch makes the others so.
    needs_triton = deterministic and not q.is_cpu and not torch.are_deterministic_algorithms_enabled()
    options = {"dropout": dropout_p, "scale": softmax_scale, "causal": causal, "window": window_size}
    return options | {"block": "triton" if needs_triton else None}


def check_dims(dims: int, *tensors: Tensor) -> None:
    for name, x in zip("qkv", tensors, strict=True):
        if x.ndim != dims:
            raise ValueError(f"{name} is {describe(x)}; it must be ({'batch, ' * (dims - 3)}tokens, heads, head_dim)")


@contextmanager
def refusing_together(grid: Grid) -> Iterator[None]:
    """An error inside makes the other ranks' call raise too."""
    try:
        yield
    except Exception as error:
        share_refusal(grid, error)
        raise


def with_packed_forms(name: str, function: Function) -> Family:
    """Name a function of q, k and v, and derive the two that take them stacked before the heads."""

    def kv_packed(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(q, *_unpacked("kv", kv), *args, **kwargs)

    def qkv_packed(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(*_unpacked("qkv", qkv), *args, **kwargs)

    signature = inspect.signature(function)
    q, _, _, *others = signature.parameters.values()
    forms = (function, "", "q k v"), (kv_packed, "_kvpacked", "q kv"), (qkv_packed, "_qkvpacked", "qkv")
    for form, suffix, tensors in forms:
        form.__name__ = form.__qualname__ = f"{name}{suffix}_func"
        form.__module__, form.__doc__ = __package__, function.__doc__
        parameters = [*(q.replace(name=tensor) for tensor in tensors.split()), *others]
        vars(form)["__signature__"] = signature.replace(parameters=parameters)
    return function, kv_packed, qkv_packed


def _unpacked(name: str, x: Tensor) -> tuple[Tensor, ...]:
    if x.ndim < 4 or x.shape[-3] != len(name):
        raise ValueError(f"{name} is {describe(x)}; it must end with (tokens, {len(name)}, heads, head_dim)")
    return x.unbind(-3)
