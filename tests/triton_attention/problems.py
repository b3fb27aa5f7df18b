"""Attention problems given as blocks, solved by the Triton passes and checked against one softmax over all keys."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import torch

from cp_kernels.blocks.contract import Keys, Merged, Scoring
from cp_kernels.blocks.triton.configs import DEFAULT, AttentionConfigs, KernelConfig
from cp_kernels.blocks.triton.passes import TritonBackward, TritonForward
from cp_kernels.diagnostics.reference import error_ratios
from cp_kernels.ops import select_ops
from cp_kernels.plan.block import tight
from cp_kernels.plan.runs import consecutive
from cp_kernels.plan.schedule import Schedule, Step

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAR = 1 << 30


def band(q_start, q_stop, k_start, k_stop, lower=-FAR, upper=FAR):
    return tight(q_start, q_stop, k_start, k_stop, lower, upper)


def documents(*boundaries, upper=0):
    return [band(start, stop, start, stop, upper=upper) for start, stop in pairwise(boundaries)]


def schedule_of(queries, *steps):
    """Each step is (the number of keys, blocks). The keys of those with blocks are numbered end to end."""
    positions = consecutive(keys if blocks else 0 for keys, blocks in steps)
    steps = (
        Step(tuple(blocks), ((start, start + keys),))
        for (keys, blocks), (start, _) in zip(steps, positions, strict=True)
    )
    return Schedule(queries, tuple(steps), ((0, queries),))


# Documents inside and across tiles, a step without blocks, blocks that share rows and blocks that share columns, keys
# that nobody sees, rows that only the first step touches or only the last, and a whole tile that none does.
RING = schedule_of(
    400,
    (141, documents(0, 5, 11, 12, 70, 141)),
    (10, []),
    (90, [band(66, 150, 3, 40), band(100, 190, 40, 90, -90, -35), band(390, 400, 10, 30)]),
    (75, [band(128, 140, 9, 20), band(140, 200, 1, 13)]),
)
SMALL = schedule_of(70, (70, documents(0, 9, 70)), (21, [band(30, 70, 0, 21)]))
DESCRIPTORS = AttentionConfigs(
    KernelConfig(64, 32, 4, 2, True), KernelConfig(128, 32, 4, 2, True), KernelConfig(32, 64, 4, 2, True)
)


def visible(queries, step):
    pairs = torch.zeros(queries, step.keys, dtype=torch.bool)
    for block in step.blocks:
        offset = torch.arange(block.k_start, block.k_stop) - torch.arange(block.q_start, block.q_stop)[:, None]
        inside = (offset >= block.lower) & (offset <= block.upper)
        pairs[block.q_start : block.q_stop, block.k_start : block.k_stop] |= inside
    return pairs


@dataclass
class Problem:
    schedule: Schedule
    query: torch.Tensor
    keys: list[Keys]
    dout: torch.Tensor
    scoring: Scoring
    sinks: torch.Tensor | None = None

    @classmethod
    def random(
        cls, schedule, dtype=torch.float32, batch=1, heads=1, kv_heads=None, dim=16, value_dim=None,
        mask=None, bias=None, sinks=False, scale=None, softcap=None, dropout=None, sparsity=None,
        device=DEVICE,
    ):  # fmt: skip
        """`mask` and `bias` are dtypes. A third of what they cover is hidden."""
        generator = torch.Generator().manual_seed(0)
        kv_heads, value_dim, queries = kv_heads or heads, value_dim or dim, schedule.queries

        def normal(*shape, dtype=dtype):
            return torch.randn(shape, generator=generator).to(device, dtype)

        def term(dtype, *shape):
            values = normal(*shape, dtype=torch.float32)
            return values > -0.4 if dtype == torch.bool else values.masked_fill(values < -0.4, -math.inf).to(dtype)

        keys = [
            Keys(
                normal(batch, step.keys, kv_heads, dim),
                normal(batch, step.keys, kv_heads, value_dim),
                mask and term(mask, batch, 1 if mask == torch.bool else heads, step.keys),
                bias and term(bias, 1, heads, queries, step.keys),
            )
            for step in schedule.steps
        ]
        query, dout = normal(batch, queries, heads, dim), normal(batch, queries, heads, value_dim)
        scoring = Scoring(dim**-0.5 if scale is None else scale, softcap, dropout, sparsity)
        return cls(schedule, query, keys, dout, scoring, normal(heads, dtype=torch.float32) if sinks else None)

    @property
    def steps(self):
        return [(index, keys) for index, keys in enumerate(self.keys) if self.schedule.steps[index].blocks]

    def forward(self, configs=None, variant=DEFAULT):
        options = self.scoring, select_ops("torch", self.query.device), configs, variant
        forward = TritonForward(self.schedule, self.query, self.dout.shape[3], self.sinks, *options)
        for index, keys in self.steps:
            forward.step(index, keys)
        return forward.finish()

    def solve(self, configs=None, variant=DEFAULT):
        out, lse = self.forward(configs, variant)
        options = self.scoring, select_ops("torch", self.query.device), configs, variant
        backward = TritonBackward(self.schedule, self.query, Merged(out, self.dout, lse), *options)
        dkeys, dvalues = zip(*(backward.step(index, keys) for index, keys in self.steps), strict=True)
        return {"out": out, "lse": lse, "dq": backward.finish(), "dk": torch.cat(dkeys, 1), "dv": torch.cat(dvalues, 1)}

    def check(self, configs=None, variant=DEFAULT):
        """Solve it in fenced memory, and hold the results to the project's rule against the unsharded fp64 ones."""
        with fenced_memory():
            results = self.solve(configs, variant)
        assert all(result.is_contiguous() for result in results.values())
        assert {result.dtype for name, result in results.items() if name != "lse"} == {self.query.dtype}
        key, value, mask, bias = zip(*(keys for _, keys in self.steps), strict=True)
        seen = torch.cat([visible(self.schedule.queries, self.schedule.steps[index]) for index, _ in self.steps], 1)
        ratios = error_ratios(
            results | {"lse": results["lse"].mT},
            *(self.query, torch.cat(key, 1), torch.cat(value, 1), self.dout),
            key_mask=None if mask[0] is None else torch.cat(mask, 2),
            bias=torch.where(seen.to(self.query.device), 0.0 if bias[0] is None else torch.cat(bias, 3), -math.inf),
            sinks=self.sinks,
            scale=self.scoring.scale,
            softcap=self.scoring.softcap,
            **({"dropout": dropout.rate, "dropout_seed": dropout.seed} if (dropout := self.scoring.dropout) else {}),
        )
        assert all(ratio <= 1 for ratio in ratios.values()), ratios
        return results


@contextmanager
def fenced_memory(fence=1 << 12):
    """New tensors hold NaN and lie between fences of it, so a missed write, a stray read and a stray write all show."""
    buffers = []

    def new_empty(tensor, *shape, **options):
        if shape == (0,):  # the interpreter's, for a view of an argument
            return tensor.new_zeros(0, **options)
        shape = shape if isinstance(shape[0], int) else shape[0]
        dtype = options.get("dtype", tensor.dtype)
        with_nan = torch.float32 if dtype == torch.int32 else dtype
        buffers.append(tensor.new_full((math.prod(shape) + 2 * fence,), math.nan, dtype=with_nan))
        return buffers[-1][fence:-fence].view(dtype).view(shape)

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield
    assert buffers and all(buffer[:fence].isnan().all() and buffer[-fence:].isnan().all() for buffer in buffers)
