"""Generate a video with the whole pipeline split over the ranks: the transformer, guidance and the VAE.

    torchrun --standalone --nproc-per-node 2 examples/text_to_video.py [Wan-AI/Wan2.1-T2V-1.3B-Diffusers]

The model is a text-to-video pipeline's name or folder. Without one, a tiny random Wan is fed random prompt embeddings.
"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, DiffusionPipeline, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.utils import export_to_gif, export_to_video

import cp_kernels


def tiny_pipeline() -> WanPipeline:
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "ffn_dim": 32}
    return WanPipeline(
        tokenizer=None,
        text_encoder=None,
        transformer=WanTransformer3DModel(num_layers=2, **sizes),
        vae=AutoencoderKLWan(base_dim=4, num_res_blocks=1),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )


def why_not_saved(path: Path) -> str | None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        return "must end in .gif or .mp4"
    if path.suffix.lower() == ".mp4" and not (find_spec("imageio") and find_spec("imageio_ffmpeg")):
        return "needs the packages imageio and imageio-ffmpeg; install them, or save a .gif"
    if os.path.lexists(path):
        return "exists; name a new file, or remove it"
    return None if os.path.isdir(path.parent) and os.access(path.parent, os.W_OK) else "is not in a writable folder"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--prompt", default="a paper boat drifts down a rainy street")
    for name in ("height", "width", "num-frames", "num-inference-steps"):
        parser.add_argument(f"--{name}", type=int, help="default: the pipeline's")
    parser.add_argument("--guidance", type=int, choices=(1, 2), help="default: 2 on an even number of ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("video.gif"), help="a new .gif or .mp4; default: video.gif")
    args = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.exit(2, "error: run this under torchrun; see --help\n")
    if os.environ["RANK"] == "0" and (reason := why_not_saved(args.output)):
        parser.exit(2, f"error: --output {args.output} {reason}\n")
    return args


def main() -> None:
    args = parse_arguments()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(args.seed)

    if args.model:
        dtypes = {"default": torch.bfloat16, "vae": torch.float32}  # video VAEs lose detail in bf16
        pipe, inputs = DiffusionPipeline.from_pretrained(args.model, torch_dtype=dtypes), {"prompt": args.prompt}
    else:
        pipe, inputs = tiny_pipeline(), {"height": 48, "width": 32, "num_frames": 5, "num_inference_steps": 4}
        inputs["prompt_embeds"], inputs["negative_prompt_embeds"] = torch.randn(2, 1, 7, 32).to(device)
    sizes = ("height", "width", "num_frames", "num_inference_steps")
    inputs |= {name: value for name in sizes if (value := getattr(args, name)) is not None}

    cp_kernels.parallelize(pipe.to(device), guidance=args.guidance or 2 - world % 2)
    pipe.set_progress_bar_config(disable=rank != 0)
    frames = pipe(**inputs, output_type="pil").frames[0]  # the same on every rank

    if rank == 0:
        export = export_to_gif if args.output.suffix.lower() == ".gif" else export_to_video
        export(frames, str(args.output), fps=16)
        print(f"saved {len(frames)} frames of {frames[0].width}x{frames[0].height} from {world} ranks in {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
