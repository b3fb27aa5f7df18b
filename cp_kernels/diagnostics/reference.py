"""Unsharded attention, written for clarity: the right value for `cp-kernels check`, the tests and the benchmarks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    cu_seqlens: Sequence[int] | None = None,
    visible: Tensor | None = None,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """out and lse, with all arithmetic in query's dtype. It shares no code with the planner or the kernels.

    `visible` is a bool (queries, keys) matrix, which stands for a `Mask`.
    """
    batch, queries, heads, head_dim = query.shape
    keys = key.shape[1]
    key, value = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * (head_dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)

    by_position = visible_pairs(queries, keys, causal, window, cu_seqlens).to(query.device)
    visible = by_position if visible is None else by_position & visible.to(query.device)
    if key_mask is not None:
        key_mask = key_mask[:, None, None] if key_mask.ndim == 2 else key_mask[:, :, None]
    for mask in (key_mask, bias):
        if mask is not None and mask.dtype == torch.bool:
            visible = visible & mask
        elif mask is not None:
            shown = mask.float() > -1e30
            visible, scores = visible & shown, scores + mask.where(shown, 0).to(scores.dtype)
    scores = scores.masked_fill(~visible, -torch.inf)

    # One more column: the sink, or else a stand-in that keeps an empty row's softmax finite.
    empty = (scores == -torch.inf).all(dim=-1, keepdim=True)
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    sink = sink[:, None, None].expand(batch, heads, queries, 1)
    lse = torch.cat([scores, sink], dim=-1).detach().logsumexp(dim=-1)
    weights = torch.cat([scores, sink.masked_fill(empty, 0)], dim=-1).softmax(dim=-1)[..., :keys]
    if dropout:
        kept = kept_weights(dropout, dropout_seed, batch, heads, queries, keys).to(query.device)
        weights = weights * kept / (1 - dropout) if dropout < 1 else weights * 0
    return torch.einsum("bhqk,bkhd->bqhd", weights, value), lse.mT


def kept_weights(rate: float, seed: int, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    """bool (batch, heads, queries, keys), by the definition in `blocks/dropout.py`."""

    def mix(x: np.ndarray) -> np.ndarray:
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    low, high = (np.array([half], dtype=np.uint32) for half in (seed % 2**32, seed % 2**63 >> 32))
    row, head, query, key = np.indices((batch, heads, queries, keys), dtype=np.uint32, sparse=True)
    rows = mix(mix(mix(mix(low) + row) + head) + query)
    columns = mix(mix(mix(high ^ np.uint32(0x9E3779B9)) + key) + low)
    return torch.from_numpy(mix(rows ^ columns).astype(np.int64) >= round(rate * 2**32))


def visible_pairs(
    queries: int,
    keys: int,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    cu_seqlens: Sequence[int] | None = None,
) -> Tensor:
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    visible = torch.ones(queries, keys, dtype=torch.bool)
    left, right = window or (None, None)
    if causal:
        visible &= key <= query
    if left is not None:
        visible &= key >= query - left
    if right is not None:
        visible &= key <= query + right
    if cu_seqlens is not None:
        boundaries = torch.as_tensor(cu_seqlens)
        visible &= torch.bucketize(query, boundaries, right=True) == torch.bucketize(key, boundaries, right=True)
    return visible


def reference_results(
    query: Tensor, key: Tensor, value: Tensor, dout: Tensor, dtype: torch.dtype, **options: Any
) -> dict[str, Tensor]:
    """out, lse and every gradient, computed in `dtype`."""
    inputs = {"dq": query, "dk": key, "dv": value, "dsinks": options.get("sinks")}
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items() if x is not None}
    out, lse = reference_attention(
        leaves["dq"], leaves["dk"], leaves["dv"], **{**options, "sinks": leaves.get("dsinks")}
    )
    gradients = torch.autograd.grad(out, list(leaves.values()), dout.to(dtype))
    return {"out": out.detach(), "lse": lse, **dict(zip(leaves, gradients, strict=True))}


def error_ratios(
    results: dict[str, Tensor], query: Tensor, key: Tensor, value: Tensor, dout: Tensor, **options: Any
) -> dict[str, float]:
    """Each result's largest error against fp64, over what is allowed. Above 1, or NaN, fails.

    The rule is flash-attention's: twice the error of plain torch in the same dtype, and three times for gradients.
    Plain torch can be exact by luck on small inputs, so the rounding of the result itself is allowed on top: one unit
    in the last place of its largest value in 16 bits, and in fp32, where sums in another order show, sixteen.
    """
    exact = reference_results(query, key, value, dout, torch.float64, **options)
    plain = reference_results(query, key, value, dout, query.dtype, **options)
    rounding = torch.finfo(query.dtype).eps * (16 if query.dtype == torch.float32 else 1)
    ratios = {}
    for name, result in results.items():
        right = exact[name]
        if result.shape != right.shape:
            raise ValueError(f"{name} has shape {tuple(result.shape)}, not {tuple(right.shape)}")
        size = max(_largest(right.nan_to_num(neginf=0.0)), 1.0)
        allowed = (3 if name.startswith("d") else 2) * _distance(plain[name], right) + rounding * size
        ratios[name] = _distance(result, right) / allowed
    return ratios


def _distance(x: Tensor, right: Tensor) -> float:
    return _largest((x.double() - right).where(x != right, 0))  # -inf is right where -inf is due


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0
