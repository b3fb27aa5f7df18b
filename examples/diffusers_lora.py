"""Train a LoRA for QwenImage with the sequence split over the ranks, under DDP and gradient checkpointing.

    torchrun --standalone --nproc-per-node 2 examples/diffusers_lora.py [Qwen/Qwen-Image]

The model is a pipeline's name or folder. Without one, it is a tiny random transformer. The data is one random sample:
put your own latents and prompt embeddings in its place, the same on every rank.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import QwenImageTransformer2DModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch.nn.parallel import DistributedDataParallel

import cp_kernels


def load_model(name: str | None) -> QwenImageTransformer2DModel:
    if name:
        return QwenImageTransformer2DModel.from_pretrained(name, subfolder="transformer", torch_dtype=torch.bfloat16)
    return QwenImageTransformer2DModel(
        num_layers=2, num_attention_heads=3, attention_head_dim=16, joint_attention_dim=32, axes_dims_rope=(4, 6, 6)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--side", type=int, default=9, help="the image's side, in tokens of 16 pixels")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="a folder to save the LoRA in")
    args = parser.parse_args()
    if args.output and os.environ.get("RANK", "0") == "0":
        nearest = next(path for path in (args.output, *args.output.absolute().parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            parser.exit(2, f"error: --output needs a folder to write in, and {nearest} is not one\n")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.exit(2, "error: start this with torchrun, as --help shows\n")

    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if use_gpus else torch.device("cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)  # the ranks share one sample, so they must draw the same noise

    model = load_model(args.model).to(device).requires_grad_(False)
    model.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"]))
    cast_training_params(model, torch.float32)
    model.enable_gradient_checkpointing()
    cp_kernels.parallelize(model)  # the mean of the ranks' gradients is the unsharded one, and DDP takes the mean
    trained = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    latents = torch.randn(1, args.side**2, model.config.in_channels, device=device)
    prompt = torch.randn(1, 7, model.config.joint_attention_dim, device=device)
    for step in range(args.steps):
        noise, time = torch.randn_like(latents), torch.rand(1, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            velocity = trained(
                hidden_states=torch.lerp(latents, noise, time),
                encoder_hidden_states=prompt,
                timestep=time,
                img_shapes=[[(1, args.side, args.side)]],
            ).sample
        loss = torch.nn.functional.mse_loss(velocity.float(), noise - latents)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if args.output and dist.get_rank() == 0:
        model.save_lora_adapter(args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
