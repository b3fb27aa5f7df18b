"""Search for better configurations of the Triton attention kernels on this GPU, or time the present ones.

    python -m bench.tune_triton search --head-size 64 128
    python -m bench.tune_triton compare --head-size 128 --kv-heads 1

`search` compiles and checks the candidates on every core, then times the sound ones alone. Copy the best that do not
spill into `cp_kernels/blocks/triton/configs.py`. `compare` times every variant of the kernel.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
import triton
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from cp_kernels.blocks.contract import Keys, Merged, Scoring
from cp_kernels.blocks.triton import passes
from cp_kernels.blocks.triton.configs import DEFAULT, AttentionConfigs, KernelConfig, Variant
from cp_kernels.blocks.triton.kernel import VARIANTS
from cp_kernels.ops import select_ops
from cp_kernels.plan.block import Block
from cp_kernels.plan.schedule import Schedule, Step

WORKERS = min(os.cpu_count() or 1, 16)  # each holds a CUDA context
MASKS = ("full", "causal", "documents")
# The matrix products that each kernel computes for a visible pair. A backward pass is credited with five, as is usual.
PRODUCTS = {"forward": 2, "query_gradient": 3, "key_gradients": 4, "backward": 5}


@dataclass(frozen=True)
class Shape:
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    term: str | None  # "key_mask" or "bias"


class Workload:
    """Random inputs under one of `MASKS`, as a ring of one step."""

    def __init__(self, shape: Shape, mask: str) -> None:
        (self.query, self.dout), (key, value) = (
            torch.randn(2, 1, shape.tokens, heads, shape.head_size, device="cuda", dtype=shape.dtype)
            for heads in (shape.heads, shape.kv_heads)
        )
        bias = key.new_empty(1, 1, shape.tokens, shape.tokens).normal_() if shape.term == "bias" else None
        keep = torch.rand(1, 1, shape.tokens, device="cuda") < 0.9 if shape.term == "key_mask" else None
        self.keys, self.scoring, self.causal = (
            Keys(key, value, keep, bias),
            Scoring(shape.head_size**-0.5),
            mask != "full",
        )
        cuts = random.Random(0).sample(range(1, shape.tokens), 11) if mask == "documents" else []
        boundaries = [0, *sorted(cuts), shape.tokens]
        blocks = tuple(
            Block(start, stop, start, stop, start + 1 - stop, 0 if self.causal else stop - 1 - start)
            for start, stop in itertools.pairwise(boundaries)
        )
        self.schedule = Schedule(shape.tokens, (Step(blocks, ((0, shape.tokens),)),))
        document = torch.bucketize(torch.arange(shape.tokens), torch.tensor(boundaries), right=True).cuda()
        self.sees: Callable[..., Tensor] = {  # as FlexAttention takes it
            "full": lambda batch, head, query, key: key >= 0,
            "causal": lambda batch, head, query, key: key <= query,
            "documents": lambda batch, head, query, key: (key <= query) & (document[query] == document[key]),
        }[mask]
        self.product_flops = 2 * sum(block.pairs for block in blocks) * shape.heads * shape.head_size
        self.ops = select_ops("auto", key.device)

    def forward(self, configs: AttentionConfigs | None = None, variant: Variant = DEFAULT) -> tuple[Tensor, Tensor]:
        size = self.query.shape[3]
        forward = passes.TritonForward(self.schedule, self.query, size, None, self.scoring, self.ops, configs, variant)
        forward.step(0, self.keys)
        return forward.finish()

    def start_backward(self, out: Tensor, lse: Tensor, variant: Variant = DEFAULT) -> passes.TritonBackward:
        merged = Merged(out, self.dout, lse)
        return passes.TritonBackward(self.schedule, self.query, merged, self.scoring, self.ops, variant=variant)

    def backward(self, out: Tensor, lse: Tensor, variant: Variant) -> None:
        self.start_backward(out, lse, variant).step(0, self.keys)

    def runner(self, kernel: str, config: KernelConfig) -> Callable[[], dict[str, Tensor]]:
        """A function that launches one kernel alone, and returns what it computed."""
        if kernel == "forward":
            return lambda: {"out": self.forward(AttentionConfigs(config, config, config))[0]}
        backward = self.start_backward(*self.forward())
        step = backward.prepare(0, self.keys)

        def query_gradient(config: KernelConfig) -> dict[str, Tensor]:
            backward.launch_query_gradient(step, config)
            return {"dq": backward.dquery}

        if kernel == "query_gradient":
            return partial(query_gradient, config)
        query_gradient(step.configs.query_gradient)  # for the statistics that it leaves
        return lambda: dict(zip(("dk", "dv"), backward.launch_key_gradients(step, config), strict=True))

    @cached_property
    def reference(self) -> dict[str, Tensor]:
        leaves = [tensor.cpu().double().requires_grad_() for tensor in (self.query, *self.keys[:2])]
        rows = torch.arange(self.query.shape[1], device="cuda")
        bias = 0.0 if self.keys.bias is None else self.keys.bias
        keep = True if self.keys.mask is None else self.keys.mask
        mask = torch.where(self.sees(0, 0, rows[:, None], rows[None]) & keep, bias, -math.inf).cpu().double()
        query, key, value = (leaf.transpose(1, 2) for leaf in leaves)
        out = scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
        gradients = torch.autograd.grad(out, leaves, self.dout.cpu().double())
        return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=True))

    def rate(self, kernel: str, run: Callable[[], object], repeats: int) -> float:
        """TFLOP/s over the visible pairs, from the median time."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:
            run()
            event.record()
        torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(stop) for start, stop in itertools.pairwise(events))
        return PRODUCTS[kernel] * self.product_flops / milliseconds / 1e9


Runs = tuple[Callable[[], object], Callable[[], object]]  # forward and backward

workload = cache(Workload)


def candidates(kernel: str, shape: Shape, descriptors: bool) -> Iterator[KernelConfig]:
    """The configurations whose fp32 accumulators and scores leave a thread neither idle nor out of registers."""
    for rows, columns, warps, stages in itertools.product((32, 64, 128, 256), (16, 32, 64, 128), (4, 8), (2, 3, 4)):
        accumulators, scores = {"forward": (1, 1), "query_gradient": (1, 2), "key_gradients": (2, 2)}[kernel]
        registers = rows * (accumulators * shape.head_size + scores * columns) // (32 * warps)
        block_m, block_n = (columns, rows) if kernel == "key_gradients" else (rows, columns)
        wide = shape.dtype.itemsize == 2 and shape.head_size <= 128
        if 48 <= registers <= 200 + 96 * (not wide) and (not wide or (rows >= 16 * warps and columns >= 32)):
            yield KernelConfig(block_m, block_n, warps, stages, descriptors)
            if kernel == "forward":
                yield KernelConfig(block_m, block_n, warps, stages, descriptors, look_ahead=True)
            if registers <= 96:  # with a limit that fits two programs of 8 warps, or three of 4
                yield KernelConfig(block_m, block_n, warps, stages, descriptors, 128 if warps == 8 else 168)


def prove(shape: Shape, kernel: str, config: KernelConfig) -> int:
    """Compile a candidate into Triton's disk cache and check it. Returns the registers that it spills."""
    torch.set_num_threads(1)
    in_memory = getattr(passes, f"attention_{kernel}").device_caches
    for mask in MASKS:
        small = workload(Shape(601, 2, 2, shape.head_size, shape.dtype, shape.term), mask)
        expected = small.reference
        run = small.runner(kernel, config)
        in_memory.clear()
        for name, result in run().items():
            error = (result.cpu() - expected[name]).norm() / expected[name].norm()
            if not error < max(torch.finfo(shape.dtype).eps, 1e-5):
                raise ArithmeticError(f"{name} is off by {error:.1e} with a {mask} mask")
    [compiled] = in_memory[torch.cuda.current_device()][0].values()
    return int(compiled.n_spills)


def search(shapes: list[Shape], kernels: list[str], descriptors: bool) -> None:
    jobs = [
        (shape, kernel, config)
        for shape in shapes
        for kernel in kernels
        for config in candidates(kernel, shape, descriptors)
    ]
    with ProcessPoolExecutor(WORKERS, mp_context=multiprocessing.get_context("spawn")) as pool:
        proofs = {job: pool.submit(prove, *job) for job in jobs}
    for (shape, kernel), group in itertools.groupby(jobs, key=lambda job: job[:2]):
        print(f"\n{kernel}, {shape}: TFLOP/s for {', '.join(MASKS)}; spilled registers")
        lines = []
        for job in group:
            if error := proofs[job].exception():
                lines.append((0.0, f"{job[2]} failed: {str(error)[:80]}"))
                continue
            loads = [workload(shape, mask) for mask in MASKS]
            rates = [load.rate(kernel, load.runner(kernel, job[2]), 3) for load in loads]
            figures = " ".join(f"{rate:4.0f}" for rate in rates)
            lines.append((statistics.geometric_mean(rates), f"{job[2]} {figures} {proofs[job].result():4}"))
        print("\n".join(line for _, line in sorted(lines, reverse=True)), flush=True)


def compare(shape: Shape) -> None:
    print(f"\n{shape} on {torch.cuda.get_device_name()}, Triton {triton.__version__}: TFLOP/s forward and backward")
    functorch_config.donated_buffer = False  # or a backward pass could run only once
    flex = torch.compile(flex_attention, dynamic=False)
    grouped = shape.kv_heads < shape.heads
    for mask in MASKS:
        load = workload(shape, mask)
        runs: dict[str, Runs] = {
            kernel.name: (
                partial(load.forward, variant=kernel.variant),
                partial(load.backward, *load.forward(), kernel.variant),
            )
            for kernel in VARIANTS
        }
        blocks = create_block_mask(load.sees, 1, 1, shape.tokens, shape.tokens, device="cuda")
        runs["flex"] = _both_ways(load, partial(flex, block_mask=blocks, enable_gqa=grouped))
        if mask != "documents":
            cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(scaled_dot_product_attention)
            runs["cudnn"] = _both_ways(load, partial(cudnn, is_causal=load.causal, enable_gqa=grouped))
        for name, (forward, backward) in runs.items():
            rates = load.rate("forward", forward, 30), load.rate("backward", backward, 30)
            print(f"{mask:10} {name:22} {rates[0]:4.0f} {rates[1]:4.0f}", flush=True)


def _both_ways(load: Workload, attend: Callable[..., Tensor]) -> Runs:
    leaves = [tensor.transpose(1, 2).requires_grad_() for tensor in (load.query, *load.keys[:2])]
    out = attend(*leaves)
    return lambda: attend(*leaves), lambda: torch.autograd.grad(
        out, leaves, load.dout.transpose(1, 2), retain_graph=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("search", "compare"))
    parser.add_argument("--head-size", type=int, nargs="+", default=[128])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--kv-heads", type=int, help="default: as many as --heads")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--term", choices=("key_mask", "bias"), help="search with this added to the scores")
    parser.add_argument("--kernel", choices=AttentionConfigs._fields, nargs="+", default=AttentionConfigs._fields)
    parser.add_argument("--pointers", action="store_true", help="search without tensor descriptors, as before sm_90")
    options = parser.parse_args()
    dtype, kv_heads = getattr(torch, options.dtype), options.heads if options.kv_heads is None else options.kv_heads
    if kv_heads < 1 or options.heads % kv_heads:
        parser.error(f"--kv-heads must divide --heads, and {kv_heads} does not divide {options.heads}")
    shapes = [Shape(options.tokens, options.heads, kv_heads, size, dtype, options.term) for size in options.head_size]
    if options.action == "search":
        search(shapes, options.kernel, not options.pointers)
    else:
        for shape in shapes:
            compare(shape)


if __name__ == "__main__":
    main()
