"""Attention of a given shape on random inputs: a call to time, and its errors against the unsharded reference."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.diagnostics.reference import error_ratios, reference_results
from cp_kernels.parallel.mesh import Grid
from cp_kernels.profile.records import Dtype, Shape

_MOST_PAIRS = {"cuda": 1 << 23, "cpu": 1 << 17}  # of a head, in the reference; beyond them it takes some queries
_RESULTS = ("out", "dq", "dk", "dv")
_LOW_LOGIT = -120.0


def half_dtype(device: torch.device) -> Dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bf16 else "float16"


def flop(shape: Shape) -> float:
    """About as many as a call takes, with its backward. A visible pair has two products forward, and five backward."""
    boundaries = document_boundaries(shape) or [0, shape.tokens]
    lengths = [stop - start for start, stop in pairwise(boundaries)]
    pairs = sum(n * min(n / 2 if shape.causal else n, shape.window or n) for n in lengths)
    return 2 * (7 if shape.training else 2) * pairs * shape.batch * shape.heads * shape.head_dim


def caller(shape: Shape, grid: Grid, device: torch.device) -> Callable[..., object]:
    """A call on this rank's part, with its backward. It takes `attention`'s options."""
    sharding = _sharding(shape, grid)
    *leaves, dout = (
        torch.randn(shape.batch, sharding.local_length, heads, shape.head_dim, dtype=_dtype(shape), device=device)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    leaves = [x.requires_grad_(shape.training) for x in leaves]
    valid = _valid_keys(shape, shape.tokens - max(shape.tokens // 50, 1), device)
    given = {"sharding": sharding, "key_mask": None if valid is None else sharding.split(valid), **_mask(shape)}

    def call(**options: Any) -> object:
        out = attention(leaves[0], leaves[1], leaves[2], **given, **options)
        return torch.autograd.grad(out, leaves, dout) if shape.training else out

    return call


def errors(
    shape: Shape,
    grid: Grid,
    device: torch.device,
    low_logits: bool = False,
    rule: Callable[..., dict[str, float]] = error_ratios,
    **options: Any,
) -> dict[str, float]:
    """The error in the output and in each gradient, over the limit that the rule gives. Above 1, or NaN, fails.

    A long call's reference is for a sample of the queries. Only those get an upstream gradient, so dK and dV can still
    be compared at every key. With `low_logits` all scores are near -120, where exp(-lse) overflows.
    """
    rows = _sampled_rows(shape.tokens, grid.world, device)
    whole = random_inputs(shape, device)
    query, key, value, dout = whole
    if len(rows) < shape.tokens:
        # Averages over so many keys are tiny, and the limit's allowance for rounding would pass anything.
        query *= 2
        dout.copy_(torch.zeros_like(dout).index_copy_(1, rows, 16 * dout[:, rows]))
    if low_logits:
        query[..., 0], key[..., 0] = 32, _LOW_LOGIT * shape.head_dim**0.5 / 32
    valid, sharding = _valid_keys(shape, shape.tokens // 3, device), _sharding(shape, grid)

    leaves = [sharding.split(x).requires_grad_(shape.training) for x in whole[:3]]
    key_mask = None if valid is None else sharding.split(valid)
    options |= {"sharding": sharding, "key_mask": key_mask, **_mask(shape)}
    local = [attention(leaves[0], leaves[1], leaves[2], **options)]
    if shape.training:
        upstream = sharding.split(dout).transpose(1, 2).contiguous().transpose(1, 2)  # not in out's strides
        local += torch.autograd.grad(local[0], leaves, upstream)
    results = {name: sharding.gather(x.detach()) for name, x in zip(_RESULTS, local, strict=False)}

    found = {name: [0.0 if x.isfinite().all() else torch.nan] for name, x in results.items()}  # sampled or not
    results |= {name: results[name][:, rows] for name in _RESULTS[:2] if name in results}
    whole, visible = [query[:, rows], key, value, dout[:, rows]], _visible(shape, rows)
    parts = shape.kv_heads if len(rows) < shape.tokens else 1  # one K/V head at a time bounds the reference's memory
    for part in range(parts):
        some = {name: x.chunk(parts, dim=2)[part] for name, x in results.items()}
        inputs = (x.chunk(parts, dim=2)[part] for x in whole)
        for name, ratio in rule(some, *inputs, visible=visible, key_mask=valid).items():
            found[name].append(ratio)
    return {name: torch.tensor(ratios).max().item() for name, ratios in found.items()}  # torch's max keeps a NaN


def random_inputs(shape: Shape, device: torch.device) -> list[Tensor]:
    """Whole q, k, v and dout, the same on every rank."""
    return [x.to(device, copy=True) for x in _drawn(shape.batch, shape.tokens, *shape[2:5], _dtype(shape))]


def norm_tolerance(dtype: torch.dtype) -> float:
    """The relative error of a result that may be timed, here and in the benchmarks: two roundings, or 1e-4."""
    return max(2 * torch.finfo(dtype).eps, 1e-4)


def norm_ratios(results: dict[str, Tensor], *inputs: Tensor, **options: Any) -> dict[str, float]:
    """Each result's relative error over `norm_tolerance`.

    It goes by norms, so it holds on any shape. `error_ratios` goes by the worst element, and suits only the
    check's shapes: in fp32 torch's own kernels miss it on some others.
    """
    query, key, value, dout = inputs
    exact = reference_results(query, key, value, dout, torch.float64, **options)
    allowed = norm_tolerance(query.dtype)
    return {
        name: ((x - exact[name]).norm() / exact[name].norm().clamp(min=1) / allowed).item()
        for name, x in results.items()
    }


def first_fault(ratios: dict[str, float]) -> str | None:
    wrong = (f"the error in {name} is {ratio:.3g} times its limit" for name, ratio in ratios.items() if not ratio <= 1)
    return next(wrong, None)


def _dtype(shape: Shape) -> torch.dtype:
    return getattr(torch, shape.dtype)


def document_boundaries(shape: Shape) -> list[int] | None:
    """The n-th document is 1/n as long as the first, which gives the long tail of real ones."""
    if shape.documents is None:
        return None
    ends = list(accumulate((1 / n for n in range(1, shape.documents + 1)), initial=0.0))
    return [round(end / ends[-1] * shape.tokens) for end in ends]


def _mask(shape: Shape) -> dict[str, Any]:
    window = None if shape.window is None else (shape.window, 0)
    return {"causal": shape.causal, "window": window, "cu_seqlens": document_boundaries(shape)}


def _sharding(shape: Shape, grid: Grid) -> Sharding:
    if not shape.causal:
        return Sharding.contiguous(shape.tokens, grid)
    mask = _mask(shape)
    return Sharding.balanced(shape.tokens, grid, window=mask["window"], cu_seqlens=mask["cu_seqlens"])


def _valid_keys(shape: Shape, last_length: int, device: torch.device) -> Tensor | None:
    """The batch's last sequence is padded on the right."""
    if not shape.padding:
        return None
    lengths = torch.tensor([shape.tokens] * (shape.batch - 1) + [max(last_length, 1)], device=device)
    return torch.arange(shape.tokens, device=device) < lengths[:, None]


@lru_cache(maxsize=8)
def _drawn(batch: int, tokens: int, heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> list[Tensor]:
    """q, k, v and dout. They are drawn on the CPU, since GPUs of different models draw different numbers."""
    generator = torch.Generator().manual_seed(0)
    counts = (heads, kv_heads, kv_heads, heads)
    return [torch.randn(batch, tokens, count, head_dim, generator=generator).to(dtype) for count in counts]


def _sampled_rows(tokens: int, world: int, device: torch.device) -> Tensor:
    """Evenly spread, so that every rank has some."""
    count = min(max(_MOST_PAIRS[device.type] // tokens, 4 * world), tokens)
    return torch.arange(count, device=device) * (tokens - 1) // max(count - 1, 1)


def _visible(shape: Shape, rows: Tensor) -> Tensor:
    """(rows, all keys)."""
    keys = torch.arange(shape.tokens, device=rows.device)
    behind = rows[:, None] - keys
    visible = (behind >= (0 if shape.causal else -shape.tokens)) & (behind <= (shape.window or shape.tokens))
    if boundaries := document_boundaries(shape):
        document = torch.bucketize(keys, torch.tensor(boundaries, device=rows.device), right=True)
        visible &= document[rows, None] == document
    return visible
