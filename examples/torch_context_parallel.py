"""A script for torch's own context parallelism (torch 2.10 or newer), with one line added.

    torchrun --standalone --nproc-per-node 2 examples/torch_context_parallel.py

With a GPU for each rank it forces cuDNN, whose backward needs `out` and its gradient to have equal strides. The
gradient from `out.sum()` has strides of 0. Without GPUs it runs torch's CPU kernel.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.experimental._attention import (
    _context_parallel_shard,
    _ContextParallel,
    _HeadTailLoadBalancer,
)
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel

import cp_kernels


class Attention(torch.nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def run(module: torch.nn.Module, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = module(*leaves)
    out.sum().backward()
    return [out.detach(), *(x.grad for x in leaves)]


def errors(mesh: DeviceMesh, device: torch.device, backend: SDPBackend) -> dict[str, tuple[float, float]]:
    """For each result, the largest error against fp32 of the sharded run and of the unsharded one, both in bf16."""
    cp_kernels.set_attention_backend("cp_triton")  # the added line

    torch.manual_seed(0)
    whole = [torch.randn(2, 8, 2048, 32, device=device, dtype=torch.bfloat16) for _ in range(3)]
    balancer = _HeadTailLoadBalancer(2048, mesh.size(), device)

    def shard(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return _context_parallel_shard(mesh, tensors, [2] * len(tensors), load_balancer=balancer)

    style = _ContextParallel(seq_dim=2, attention_type=_ContextParallel.AttentionType.SDPA)
    module = parallelize_module(Attention(), mesh, style)
    with sdpa_kernel(backend):
        sharded = run(module, shard(whole))

    plain, exact = shard(run(Attention(), whole)), shard(run(Attention(), [x.float() for x in whole]))
    return {
        name: ((ours - right).abs().max().item(), (theirs - right).abs().max().item())
        for name, ours, theirs, right in zip(("out", "dq", "dk", "dv"), sharded, plain, exact, strict=True)
    }


def main() -> None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SystemExit("error: start this with torchrun, as the top of the file shows")
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if use_gpus else torch.device("cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    backend = SDPBackend.CUDNN_ATTENTION if use_gpus else SDPBackend.FLASH_ATTENTION
    for name, (sharded, unsharded) in errors(mesh, device, backend).items():
        if dist.get_rank() == 0:
            print(f"{name}: error {sharded:.1e} sharded, {unsharded:.1e} on one device")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
