"""Train a small QwenImage as Ulysses and as a ring under both schedules, and compare each with the unsharded model.

    torchrun --standalone --nproc-per-node 4 examples/demo.py

On a ring of two, the schedules are the same. With a GPU for each rank it uses NCCL, and otherwise gloo on the CPU.
With --share-gpu it uses NCCL although the ranks share a GPU, over loopback.
On GPUs the image is large enough for `auto` to choose as it does for a real one: a vendor's kernel, with a mask only
around the text's padding. To run the Triton kernels on a CPU, set TRITON_INTERPRET=1 CP_KERNELS_OPS=triton.
"""

import argparse
import faulthandler
import logging
import os
import sys

import diffusers
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, QwenImageTransformer2DModel

from cp_kernels.diagnostics import shared_gpu

PATCHES = {"cuda": (32, 64), "cpu": (16, 16)}  # of an image; each is a token
SHARED_GPU_SECONDS = 300
RUNS = [("ulysses", "ulysses_degree", "auto"), ("ring", "ring_degree", "ring"), ("staged", "ring_degree", "staged")]
# flash-attention's rule: against a precise reference, at most this many times the error of plain torch in bf16.
OUTPUT_LIMIT, GRADIENT_LIMIT = 2, 3


class KernelLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: set[str] = set()
        self.schedules: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "block"):
            self.kernels.add(f"block={record.block} ops={vars(record)['ops']}")
            self.schedules.add(vars(record)["schedule"])


def build_model(device: torch.device, dtype: torch.dtype) -> QwenImageTransformer2DModel:
    torch.manual_seed(0)
    model = QwenImageTransformer2DModel(
        num_layers=2, num_attention_heads=4, attention_head_dim=32, joint_attention_dim=3584, axes_dims_rope=(8, 12, 12)
    )
    return model.bfloat16().to(device, dtype)  # the same values in either dtype


def step(model: QwenImageTransformer2DModel) -> tuple[float, torch.Tensor]:
    """Forward and backward on one batch: two images, each with 32 text tokens of which some are padding."""
    torch.manual_seed(1)
    height, width = PATCHES[model.device.type]
    shapes = (height * width, 64), (height * width, 64), (32, 3584)
    image, target, text = (torch.randn(2, *shape).bfloat16().to(model.device, model.dtype) for shape in shapes)
    model.zero_grad()
    output = model(
        hidden_states=image,
        encoder_hidden_states=text,
        encoder_hidden_states_mask=(torch.arange(32) < torch.tensor([[9], [27]])).to(model.device),
        timestep=torch.tensor([2**-10, 2**-9], device=model.device),  # early ones, whose embedding bf16 can hold
        img_shapes=[[(1, height, width)]] * 2,
    ).sample
    loss = torch.nn.functional.mse_loss(output.float(), target.float())
    loss.backward()
    return loss.item(), output.detach()


class Unsharded:
    """One step on one device: in fp32 for the right values, and in bf16 for the error that is to be expected."""

    def __init__(self, device: torch.device) -> None:
        self.exact, plain = build_model(device, torch.float32), build_model(device, torch.bfloat16)
        _, self.output = step(self.exact)
        self.plain_errors = self.errors(plain, step(plain)[1])
        print(f"unsharded  output {self.plain_errors[0]:.2e}  gradients {self.plain_errors[1:].max():.2e}")

    def errors(self, model: torch.nn.Module, output: torch.Tensor) -> torch.Tensor:
        """The largest error in the output, then in each parameter's gradient."""
        pairs = zip(model.parameters(), self.exact.parameters(), strict=True)
        compared = [(output, self.output), *((p.grad, q.grad) for p, q in pairs if q.grad is not None)]
        return torch.stack([(x - y).abs().max() for x, y in compared])

    def matches(self, name: str, model: torch.nn.Module, output: torch.Tensor) -> bool:
        """Print the errors of a model after its first step, and return whether they are within the limits."""
        found = self.errors(model, output)
        ratios = found / self.plain_errors.clamp(min=torch.finfo(torch.float32).tiny)
        ok = bool(ratios[0] <= OUTPUT_LIMIT and ratios[1:].max() <= GRADIENT_LIMIT)
        print(f"{name:<9}  output {found[0]:.2e}  gradients {found[1:].max():.2e}  {'ok' if ok else 'TOO LARGE'}")
        print(f"           output {ratios[0]:.2f}x the unsharded error (limit {OUTPUT_LIMIT}x),", end=" ")
        print(f"worst gradient {ratios[1:].max():.2f}x (limit {GRADIENT_LIMIT}x)")
        return ok


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--share-gpu", action="store_true", help="use NCCL even with fewer GPUs than ranks")
    parser.add_argument("--steps", type=int, default=3, help="of each run; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.share_gpu and (reason := shared_gpu.why_not()):
        parser.exit(2, f"{parser.prog}: error: --share-gpu cannot run NCCL here: {reason}\n")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.exit(2, "error: start this with torchrun, as --help shows\n")
    return arguments


def join_ranks(share_gpu: bool) -> torch.device:
    gpus = torch.cuda.device_count()
    if share_gpu:
        shared_gpu.pose_as_host(int(os.environ["RANK"]))
        faulthandler.dump_traceback_later(SHARED_GPU_SECONDS, exit=True)  # NCCL's start is outside the group's timeout
    elif gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=shared_gpu.TIMEOUT if share_gpu else None)
    return device


def main() -> int:
    arguments = parse_arguments()
    device = join_ranks(arguments.share_gpu)
    world = dist.get_world_size()
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    diffusers.logging.set_verbosity_error()
    log, logger = KernelLog(), logging.getLogger("cp_kernels")
    logger.addHandler(log)
    logger.setLevel(logging.DEBUG)

    say(f"QwenImage in bf16 on {world} ranks ({dist.get_backend()}, {device.type}); largest errors against fp32")
    unsharded = Unsharded(device) if dist.get_rank() == 0 else None

    passed = True
    for name, degree, schedule in RUNS:
        os.environ["CP_KERNELS_SCHEDULE"] = schedule  # cp_kernels.parallelize takes it as an argument
        log.kernels.clear()
        log.schedules.clear()
        model = build_model(device, torch.bfloat16)
        model.set_attention_backend("cp_triton")
        model.enable_parallelism(config=ContextParallelConfig(**{degree: world}))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        losses = []
        for index in range(arguments.steps):
            loss, output = step(model)
            if unsharded and index == 0:
                passed &= unsharded.matches(name, model, output)
            optimizer.step()
            losses.append(f"{loss:.4f}")
        say(f"           schedule: {', '.join(sorted(log.schedules))}")
        say(f"           kernels: {', '.join(sorted(log.kernels))}; loss {' -> '.join(losses)}")
    dist.destroy_process_group()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
