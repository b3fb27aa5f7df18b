"""Context-parallel attention on a mesh: ours, and other libraries' own loops, called from their installed packages.

diffusers' and torch's loops take the block kernel as an argument. They get aten's CPU flash kernel or cuDNN, which
are what `block="auto"` uses too, so the comparison is of the loops.
"""

import importlib
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import cp_kernels
from bench.contenders import as_peer
from bench.problem import Attend, Problem
from bench.race import Trial, Unavailable
from bench.settings import Settings
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.plan.choice import SCHEDULES

aten = torch.ops.aten

_DIFFUSERS = "diffusers.models.attention_dispatch"
_TORCH = "torch.distributed.tensor.experimental." + (
    "_context_parallel._attention" if torch.__version__ >= "2.10" else "_attention"
)


def modules(settings: Settings) -> list[str]:
    """Those that are slow to import."""
    return [module for name, module in (("diffusers", _DIFFUSERS), ("torch", _TORCH)) if not settings.skips(name)]


def make_mesh(ring: int, ulysses: int, device: torch.device) -> DeviceMesh:
    mesh = build_mesh(ring, ulysses)  # as `parallelize` does; the other libraries are timed on the same groups
    if device.type == "cuda" and mesh.device_type != "cuda":
        raise RuntimeError("timing on GPUs needs NCCL in the default process group")
    return mesh


def ours(problem: Problem, direction: str, mesh: DeviceMesh, schedule: str = "auto") -> Trial:
    shard = cp_kernels.Sharding.contiguous if problem.shape.mask == "full" else cp_kernels.Sharding.balanced
    sharding = shard(problem.shape.keys, mesh)
    attend = partial(cp_kernels.attention, sharding=sharding, schedule=schedule, **problem.shape.options)
    return problem.trial(attend, direction, sharding.positions(problem.device))


def _diffusers(problem: Problem, mesh: DeviceMesh) -> Attend:
    shape, grid = problem.shape, Grid.of(mesh)
    dispatch, diffusers = _installed(_DIFFUSERS), _installed("diffusers")
    if shape.mask != "full" or shape.kv_heads < shape.heads:
        raise Unavailable("its loops take neither a causal mask nor grouped K/V heads")
    if grid.ring > 1 and Version(diffusers.__version__) < Version("0.43"):
        raise Unavailable("its ring is called as in diffusers 0.43; upgrade it")
    _require_even_heads(problem, grid)
    warnings.filterwarnings("ignore", category=FutureWarning, module="diffusers")  # every rank would repeat them
    config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(grid.ring, grid.ulysses))
    config.setup(dist.get_rank(), grid.world, problem.device, mesh=mesh)
    loop = dispatch._templated_context_parallel_attention
    return partial(loop, forward_op=_diffusers_forward, backward_op=_diffusers_backward, _parallel_config=config)


def _diffusers_forward(ctx: Any, *arguments: Any, _save_ctx: bool, _parallel_config: Any) -> Any:
    inputs, return_lse = arguments[:3], arguments[-1]
    query, key, value = _transposed(*inputs)
    out, lse = _transposed(*_kernel_forward(query, key, value, is_causal=False))
    if _save_ctx:
        # The ring, which asks for lse, hands the merged out and lse to backward itself.
        ctx.save_for_backward(*inputs, *(() if return_lse else (out, lse)))
    return (out, lse) if return_lse else out


def _diffusers_backward(ctx: Any, dout: Tensor, **given: Tensor) -> list[Tensor]:
    tensors = [given[name] for name in ("query", "key", "value", "out", "lse")] if given else ctx.saved_tensors
    dout, query, key, value, out, lse = _transposed(dout, *tensors)
    return _transposed(*_kernel_backward(dout, query, key, value, out, lse, is_causal=False))


def _torch(problem: Problem, mesh: DeviceMesh) -> Attend:
    _require_ring(mesh)
    loops, group, causal = _installed(_TORCH), mesh.get_group("ring"), problem.shape.mask == "causal"

    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            loops._cp_options.enable_load_balance = causal
            out, lse = loops._templated_ring_attention(group, 2, _kernel_forward, *inputs, is_causal=causal)
            ctx.save_for_backward(*inputs, out, lse)
            return out

        @staticmethod
        def backward(ctx: Any, dout: Tensor) -> Any:
            loop = loops._templated_ring_attention_backward
            return loop(group, 2, _kernel_backward, dout, "dout", *ctx.saved_tensors, causal)

    return lambda *inputs: Ring.apply(*_transposed(*inputs)).transpose(1, 2)


def _ring_flash_attn(problem: Problem, mesh: DeviceMesh) -> Attend:
    _require_ring(mesh)
    package, causal = _on_flash_attn("ring_flash_attn", problem), problem.shape.mask == "causal"
    loop = package.zigzag_ring_flash_attn_func if causal else package.ring_flash_attn_func
    return partial(loop, causal=causal, group=mesh.get_group("ring"))


def _yunchang(problem: Problem, mesh: DeviceMesh) -> Attend:
    package, causal, grid = _on_flash_attn("yunchang", problem), problem.shape.mask == "causal", Grid.of(mesh)
    _require_even_heads(problem, grid)
    package.set_seq_parallel_pg(grid.ulysses, grid.ring, dist.get_rank(), grid.world)
    return partial(package.LongContextAttention(ring_impl_type="zigzag" if causal else "basic"), causal=causal)


def _peer(load: Callable[[Problem, DeviceMesh], Attend], problem: Problem, direction: str, mesh: DeviceMesh) -> Trial:
    """All of them want consecutive tokens or, under a causal mask, a piece from each end."""
    grid, length = Grid.of(mesh), problem.shape.keys
    if length % (2 * grid.world):
        raise Unavailable("it needs the same even number of tokens on every rank")
    positions = torch.arange(length, device=problem.device)
    if problem.shape.mask == "causal":
        pieces = positions.view(2 * grid.ring, -1)
        positions = torch.cat([pieces[: grid.ring], pieces[grid.ring :].flip(0)], dim=1).flatten()
    return as_peer(problem.trial(load(problem, mesh), direction, positions.chunk(grid.world)[grid.rank]))


OURS = "cp_kernels"
LIBRARIES: dict[str, Callable[[Problem, str, DeviceMesh], Trial]] = {
    OURS: ours,
    "diffusers": partial(_peer, _diffusers),
    "torch": partial(_peer, _torch),
    "ring-flash-attn": partial(_peer, _ring_flash_attn),
    "yunchang": partial(_peer, _yunchang),
}


def contenders_on(mesh: DeviceMesh, libraries: Iterable[str] = LIBRARIES) -> dict[str, Callable[[Problem, str], Trial]]:
    """The libraries, and after ours with "auto", ours with each schedule that differs on this mesh."""
    found: dict[str, Callable[..., Trial]] = {OURS: ours}
    for schedule in SCHEDULES[: Grid.of(mesh).ring - 1]:  # on a ring of two, "staged" is "ring"
        found[f"{OURS}, schedule={schedule}"] = partial(ours, schedule=schedule)
    found |= {name: LIBRARIES[name] for name in libraries}
    return {name: partial(enter, mesh=mesh) for name, enter in found.items()}


def _installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"it does not import ({error})") from None


def _on_flash_attn(module: str, problem: Problem) -> Any:
    if problem.device.type != "cuda" or problem.dtype == torch.float32:
        raise Unavailable("it trains only through flash-attn, which needs a GPU and 16-bit inputs")
    _installed("flash_attn")
    return _installed(module)


def _require_ring(mesh: DeviceMesh) -> None:
    if Grid.of(mesh).ulysses > 1:
        raise Unavailable("it has no Ulysses")


def _require_even_heads(problem: Problem, grid: Grid) -> None:
    if problem.shape.kv_heads % grid.ulysses:
        raise Unavailable("it needs the Ulysses degree to divide the heads")


def _transposed(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _kernel_forward(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Heads come before tokens, here and in backward."""
    if query.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal)
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, is_causal)
    return out, lse[..., 0]


def _kernel_backward(
    dout: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, is_causal: bool
) -> Any:
    if query.device.type == "cpu":
        tensors = (x.float() for x in (dout, query, key, value, out))  # as ours does: 16 bits are slower here
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, logsumexp, 0.0, is_causal)
        return tuple(x.to(query.dtype) for x in gradients)
    dout, out = _transposed(*(x.contiguous() for x in _transposed(dout, out)))  # cuDNN needs equal strides
    seed = query.new_empty((), dtype=torch.int64)  # read only for dropout
    lse, lengths = logsumexp.contiguous()[..., None], (query.shape[2], key.shape[2])
    return aten._scaled_dot_product_cudnn_attention_backward(
        dout, query, key, value, out, lse, seed, seed, None, None, None, *lengths, 0.0, is_causal
    )
