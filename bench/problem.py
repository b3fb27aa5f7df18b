"""Attention problems: random inputs, the work in them, and the right result. Nothing here uses the planner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bench import masks
from bench.race import Trial
from cp_kernels.diagnostics.problem import norm_tolerance

MASKS = ("full", "padding", "causal", "window", "documents", "prefix", "video")  # window and documents: causal too
FORWARD, BACKWARD, STEP = "forward", "backward", "forward+backward"
PRODUCTS = {FORWARD: 2, BACKWARD: 5, STEP: 7}  # matrix products credited to a visible pair, as flash-attention does

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_RESULTS = ("out", "dq", "dk", "dv")
_DOCUMENTS = 12
_PADDED = 50  # one key in this many, at the end
_SCORES_CHECKED = {"cuda": 1 << 33, "cpu": 1 << 25}  # beyond these, the reference takes a sample of the heads
_SCORES_AT_ONCE = {"cuda": 1 << 28, "cpu": 1 << 22}


class Inexact(AssertionError):
    """A result is too far from the right one."""


@dataclass(frozen=True)
class Shape:
    """One sequence."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    mask: str = "full"
    head_dim: int = 128

    @property
    def options(self) -> dict[str, Any]:
        """The mask, as `cp_kernels.attention` takes it. Padding needs `Problem.key_mask` too."""
        options: dict[str, Any] = {"causal": self.mask in ("causal", "window", "documents")}
        if self.mask in ("prefix", "video"):
            options["mask"] = masks.prefix(self.keys) if self.mask == "prefix" else masks.video(self.keys)
        if self.mask == "window":
            options["window"] = (self.keys // 4, 0)
        if self.mask == "documents":
            options["cu_seqlens"] = masks.long_tailed_documents(self.keys, _DOCUMENTS)
        return options

    def share(self, parts: int, device: torch.device) -> "Shape":
        """A single call with 1/parts of the arithmetic of this whole sequence.

        A part of a causal triangle is no triangle. So it is another length and head count with the same number of
        pairs, apart from a sliver on the diagonal. It has the shape that the device runs fastest: a GPU needs many
        heads to fill it, and a CPU a long sequence, since its kernel computes wide tiles across the diagonal.
        Documents stay as they are, with fewer heads, so their share is exact only where the heads divide.
        """
        if self.mask == "documents":
            kv_heads = max(self.kv_heads // parts, 1)
            return replace(self, heads=max(self.heads // parts // kv_heads, 1) * kv_heads, kv_heads=kv_heads)
        tokens = self.queries // parts
        if self.mask == "full":
            return replace(self, queries=tokens)
        longest = parts if device.type == "cpu" else math.isqrt(parts)
        longer = max(n for n in range(1, longest + 1) if self.kv_heads * parts % n**2 == 0)
        heads, kv_heads = (count * parts // longer**2 for count in (self.heads, self.kv_heads))
        return replace(self, queries=tokens * longer, keys=tokens * longer, heads=heads, kv_heads=kv_heads)


class Problem:
    """The same values on every rank. `positions` are the queries' own, where they are only some of the sequence."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, positions: Tensor | None = None):
        self.shape, self.dtype, self.device = shape, dtype, device
        generator = torch.Generator(device).manual_seed(0)
        self.query, self.dout, self.key, self.value = (
            torch.randn((1, tokens, heads, shape.head_dim), generator=generator, dtype=dtype, device=device)
            for tokens, heads in [(shape.queries, shape.heads)] * 2 + [(shape.keys, shape.kv_heads)] * 2
        )
        positions = torch.arange(shape.queries) if positions is None else positions
        options = {name: option for name, option in shape.options.items() if name != "mask"}
        first, last = masks.visible_keys(positions, shape.keys, **options)
        if shape.mask == "prefix":
            last = positions.clamp(min=int(shape.keys * masks.PREFIX_SHARE) - 1)
        self.key_mask = None
        if shape.mask == "padding":
            valid = shape.keys - shape.keys // _PADDED
            self.key_mask, last = torch.arange(shape.keys, device=device)[None] < valid, last.clamp(max=valid - 1)
        self.pairs = int((last - first + 1).sum())
        self.first_key, self.last_key = first.to(device), last.to(device)
        self.blocks = None  # of a block-sparse mask: (queries, key blocks)
        if shape.mask == "video":
            blocks = masks.video_blocks(-(-shape.keys // masks.BLOCK))[positions // masks.BLOCK]
            self.pairs = int((blocks * torch.bincount(torch.arange(shape.keys) // masks.BLOCK)).sum())
            self.blocks = blocks.to(device)

    def flop(self, direction: str) -> int:
        return 2 * PRODUCTS[direction] * self.pairs * self.shape.heads * self.shape.head_dim

    def visible(self, queries: slice = slice(None), kv_head: int = 0) -> Tensor:
        """(queries, keys). These masks are the same for every head."""
        keys = torch.arange(self.shape.keys, device=self.device)
        if self.blocks is not None:
            return self.blocks[queries][:, keys // masks.BLOCK]
        return (self.first_key[queries, None] <= keys) & (keys <= self.last_key[queries, None])

    def trial(self, attend: Attend, direction: str, rows: Tensor | None = None) -> Trial:
        """`attend` on the whole problem, or on one rank's `rows` of it."""
        tensors = (self.query, self.key, self.value, self.dout)
        run = runner(attend, direction, *(x if rows is None else x[:, rows] for x in tensors))
        return Trial(run, lambda: self.check(run(), rows))

    def check(self, results: Sequence[Tensor], rows: Tensor | None = None) -> float:
        """The largest relative error of out and, if given, dq, dk and dv."""
        errors = []
        for name, result, right in zip(_RESULTS, results, self._right, strict=False):
            kv_heads = result.detach().unflatten(2, (self.shape.kv_heads, -1))[0][:, self._checked_kv_heads]
            errors.append(require_close(name, kv_heads, right if rows is None else right[rows], self.dtype))
        return max(errors)

    @cached_property
    def _checked_kv_heads(self) -> list[int]:
        shape = self.shape
        affordable = _SCORES_CHECKED[self.device.type] * shape.kv_heads // (shape.queries * shape.keys * shape.heads)
        return torch.linspace(0, shape.kv_heads - 1, min(max(affordable, 2), shape.kv_heads)).round().int().tolist()

    @cached_property
    def _right(self) -> list[Tensor]:
        """out, dq, dk and dv in fp32, as (tokens, checked K/V heads, heads that share each, head_dim)."""
        heads = [self._right_for(kv_head) for kv_head in self._checked_kv_heads]
        return [torch.stack(results, dim=1) for results in zip(*heads, strict=True)]

    @torch.enable_grad()
    def _right_for(self, kv_head: int) -> list[Tensor]:
        query, key, value, dout = (
            x[0].unflatten(1, (self.shape.kv_heads, -1))[:, kv_head].to(torch.float32, copy=True).requires_grad_()
            for x in (self.query, self.key, self.value, self.dout)
        )
        outs = []
        chunk = max(_SCORES_AT_ONCE[self.device.type] // (query.shape[1] * self.shape.keys), 1)
        for start in range(0, self.shape.queries, chunk):
            rows = slice(start, start + chunk)
            scores = query[rows] * self.shape.head_dim**-0.5 @ key[:, 0].T
            out = scores.where(self.visible(rows, kv_head)[:, None], -torch.inf).softmax(dim=-1) @ value[:, 0]
            out.backward(dout[rows].detach())
            outs.append(out.detach())
        return [torch.cat(outs), *(x.grad for x in (query, key, value) if x.grad is not None)]


def runner(
    attend: Attend, direction: str, query: Tensor, key: Tensor, value: Tensor, dout: Tensor
) -> Callable[[], Sequence[Tensor]]:
    """A call that returns out and, unless it is forward only, dq, dk and dv."""
    if direction == FORWARD:
        return lambda: [attend(query, key, value)]
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    kept = attend(*leaves) if direction == BACKWARD else None

    def run() -> Sequence[Tensor]:
        out = attend(*leaves) if kept is None else kept
        return [out, *torch.autograd.grad(out, leaves, dout, retain_graph=kept is not None)]

    return run


def require_close(name: str, result: Tensor, right: Tensor, dtype: torch.dtype) -> float:
    """The error's norm over the right value's. `dtype` is what the result was computed in."""
    if result.shape != right.shape:
        raise AssertionError(f"{name} has shape {tuple(result.shape)}, not {tuple(right.shape)}")
    error = ((result.float() - right).norm() / right.float().norm()).item()
    allowed = norm_tolerance(dtype)
    if not error <= allowed:
        raise Inexact(f"{name} has a relative error of {error:.2g}, and {allowed:.2g} is allowed")
    return error
