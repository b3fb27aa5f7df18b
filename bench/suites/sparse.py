"""Blocks that each head chooses on the device, at a density of 12.5%, beside FlexAttention and dense attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cp_kernels
from bench import cold_cache, contenders
from bench.problem import BACKWARD, FORWARD, Problem, Shape
from bench.race import Contender, Trial, Unavailable, race
from bench.results import Row, Table
from bench.settings import Settings, dtype_name

_SIZES = (64, 128)
_ONE_IN = 8
_FLEX, _DENSE = "FlexAttention", "dense SDPA"
_NOTES = [
    f"Each block of queries, in each head, sees a random 1/{_ONE_IN} of the blocks of keys. Only those count as work.",
    f"Ours starts from the matrix of blocks in every call. {_FLEX}'s BlockMask is made beforehand, except in the row "
    "that says so. On a GPU it is autotuned for blocks of 64, which its default tiles do not divide.",
    cold_cache.NOTE,
]


class _Chosen(Problem):
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, size: int):
        super().__init__(shape, dtype, device)
        self.size, count = size, shape.keys // size
        scores = torch.rand(1, shape.heads, count, count, generator=torch.Generator().manual_seed(0))
        self.matrix = (scores.argsort(dim=-1) < count // _ONE_IN).to(device)
        self.pairs //= _ONE_IN

    def visible(self, queries: slice = slice(None), kv_head: int = 0) -> Tensor:
        block = torch.arange(self.shape.keys, device=self.device) // self.size
        return self.matrix[0, kv_head][block[queries]][:, block]

    def block_mask(self) -> Any:
        """All its blocks are full ones, in which FlexAttention evaluates no function."""
        from torch.nn.attention.flex_attention import BlockMask

        counts = self.matrix.sum(dim=-1, dtype=torch.int32)
        indices = self.matrix.to(torch.uint8).argsort(dim=-1, descending=True, stable=True).int()
        return BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(indices), counts, indices, self.size)


def run(settings: Settings) -> Iterator[Table]:
    tokens = settings.tokens or (32768 if settings.on_gpu else 4096)
    heads = settings.heads or (16 if settings.on_gpu else 4)
    if tokens % (unit := _ONE_IN * max(_SIZES)):
        raise Unavailable(f"it needs a multiple of {unit:,} tokens")
    dtype = settings.attention_dtype
    dense = Problem(Shape(tokens, tokens, heads, heads), dtype, settings.device)
    problems = [_Chosen(dense.shape, dtype, settings.device, size) for size in _SIZES]
    for direction in (FORWARD, BACKWARD):
        rows = [row for problem in problems for row in _rows(problem, dense, direction, settings)]
        title = f"Chosen blocks, {direction}: {tokens:,} tokens, {heads} heads of 128, {dtype_name(dtype)}"
        yield Table(f"sparse-{direction}", title, rows, _NOTES, plotted="TFLOP/s")


def _rows(problem: _Chosen, dense: Problem, direction: str, settings: Settings) -> Iterator[Row]:
    entries: dict[str, Contender] = {
        "block=auto": partial(_ours, problem, direction),
        _FLEX: partial(_flex, problem, direction, remakes_mask=False),
        _DENSE: partial(contenders.sdpa, dense, direction),
    }
    if direction == FORWARD:
        entries[f"{_FLEX}, making its mask"] = partial(_flex, problem, direction, remakes_mask=True)
    case = f"blocks of {problem.size}"
    outcomes = race(f"{case}, {direction}", entries, settings, cold=True)
    for name, outcome in outcomes.items():
        derived = {
            "TFLOP/s": (dense if name == _DENSE else problem).flop(direction) / outcome.seconds / 1e12,
            "time / Flex": outcome.time_over(outcomes[_FLEX]),
            "time / dense": outcome.time_over(outcomes[_DENSE]),
        }
        yield outcome.row(case, name, derived)


def _ours(problem: _Chosen, direction: str) -> Trial:
    def attend(*inputs: Tensor) -> Tensor:
        return cp_kernels.attention(*inputs, mask=cp_kernels.Mask.blocks(problem.matrix, problem.size))

    return problem.trial(attend, direction)


def _flex(problem: _Chosen, direction: str, remakes_mask: bool) -> Trial:
    made, autotunes = problem.block_mask(), problem.device.type == "cuda" and problem.size < 128
    return contenders.flex_under(problem, direction, problem.block_mask if remakes_mask else lambda: made, autotunes)
