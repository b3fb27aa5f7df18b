"""Train a LoRA for QwenImage under accelerate, with the sequence split over the ranks, and validate it with a pipeline.

    torchrun --standalone --nproc-per-node 2 examples/diffusers_lora.py [Qwen/Qwen-Image]

`accelerate launch` works too. The model is a pipeline's name or folder. Without one, it is a tiny random transformer.
The data is random: put your own latents and prompt embeddings in its place.
"""

import argparse
import os
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImagePipeline, QwenImageTransformer2DModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch.utils.data import DataLoader, TensorDataset

import cp_kernels


def load_model(name: str | None) -> QwenImageTransformer2DModel:
    if name:
        return QwenImageTransformer2DModel.from_pretrained(name, subfolder="transformer", torch_dtype=torch.bfloat16)
    return QwenImageTransformer2DModel(
        num_layers=2, num_attention_heads=3, attention_head_dim=16, joint_attention_dim=32, axes_dims_rope=(4, 6, 6)
    )


def validate(model: QwenImageTransformer2DModel, prompt: torch.Tensor, side: int) -> torch.Tensor:
    """The latents of one image. Give the pipeline its VAE to see it."""
    pipe = QwenImagePipeline(FlowMatchEulerDiscreteScheduler(), None, None, None, model)
    pipe.set_progress_bar_config(disable=True)
    return pipe(
        prompt_embeds=prompt,
        prompt_embeds_mask=prompt.new_ones(prompt.shape[:2]),
        true_cfg_scale=1.0,
        height=16 * side,
        width=16 * side,
        num_inference_steps=4,
        generator=torch.Generator().manual_seed(0),
        output_type="latent",
    ).images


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
    accelerator = Accelerator(cpu=not use_gpus, mixed_precision="bf16")
    torch.manual_seed(0)

    model = load_model(args.model).requires_grad_(False)
    model.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"]))
    cast_training_params(model, torch.float32)
    model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    prompts = torch.randn(args.steps, 7, model.config.joint_attention_dim)
    loader = DataLoader(TensorDataset(torch.randn(args.steps, args.side**2, model.config.in_channels), prompts))
    cp_kernels.parallelize(model, accelerator=accelerator)  # the ranks then share each batch and its noise
    trained, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for step, (latents, prompt) in enumerate(loader):
        noise, time = torch.randn_like(latents), torch.rand(1, device=accelerator.device)
        velocity = trained(
            hidden_states=torch.lerp(latents, noise, time),
            encoder_hidden_states=prompt,
            timestep=time,
            img_shapes=[[(1, args.side, args.side)]],
        ).sample
        loss = torch.nn.functional.mse_loss(velocity.float(), noise - latents)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(trained.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}: loss {loss.item():.4f}")

    # Every rank validates, so the image is split too. On the main process alone, use cp_kernels.unsharded(model).
    latents = validate(model.eval(), prompts[:1].to(accelerator.device), args.side)
    accelerator.print(f"validation: latents of shape {tuple(latents.shape)}, deviation {latents.std():.4f}")
    if args.output and accelerator.is_main_process:
        model.save_lora_adapter(args.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
