"""Generate an image with the transformer's sequence split over the ranks, and idle models offloaded to the CPU.

    torchrun --standalone --nproc-per-node 2 examples/diffusers_offload.py [black-forest-labs/FLUX.1-dev]

The model is a pipeline's name or folder. Without one, a tiny random Flux is fed random prompt embeddings.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import (
    AutoencoderKL,
    DiffusionPipeline,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)
from PIL import Image

import cp_kernels


def tiny_pipeline() -> FluxPipeline:
    transformer = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=3,
        attention_head_dim=16,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, latent_channels=4, shift_factor=0.0)
    return FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, transformer)


def output_problem(path: Path) -> str | None:
    if os.path.exists(path):
        return "exists; name a new file, or remove it"
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        return "is not in a writable folder"
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        return "does not end like an image's name, such as in .png"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--prompt", default="a lighthouse in a storm")
    parser.add_argument("--size", type=int, help="in pixels; default: the pipeline's, or 30 for the tiny one")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="a new file to save the image in, such as image.png")
    args = parser.parse_args()
    if args.output and os.environ.get("RANK", "0") == "0" and (problem := output_problem(args.output)):
        parser.exit(2, f"error: --output {args.output} {problem}\n")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.exit(2, "error: start this with torchrun, as --help shows\n")

    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if use_gpus else torch.device("cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)  # for the tiny pipeline's weights and embeddings; the noise is the first rank's anyway

    if args.model:
        pipe = DiffusionPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16)
        prompt, size = {"prompt": args.prompt}, args.size
    else:
        pipe, size = tiny_pipeline(), args.size or 30
        embeddings = torch.randn(1, 7, 32, device=device)
        prompt = {"prompt_embeds": embeddings, "pooled_prompt_embeds": embeddings.mean(1)}
    pipe.enable_model_cpu_offload(device=device)
    cp_kernels.parallelize(pipe)  # it picks the ring and Ulysses degrees

    pipe.set_progress_bar_config(disable=dist.get_rank() != 0)
    image = pipe(**prompt, height=size, width=size, num_inference_steps=args.steps).images[0]
    if dist.get_rank() == 0:
        print(f"generated a {image.width}x{image.height} image on {dist.get_world_size()} ranks")
        if args.output:
            image.save(args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
