"""Train a causal language model on very long sequences. docs/performance.md predicts how long they can be.

    torchrun --standalone --nproc-per-node 8 examples/train_long_context.py books.txt \\
        --model meta-llama/Llama-3.1-8B --length 786432

Each rank has a share of the tokens, of the weights and of the optimizer's state. For backward it keeps only each
layer's input. The MLPs run in tiles and the head in chunks, so neither one's activations grow with the length.
"""

import argparse
import os
from itertools import cycle, islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import cp_kernels


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--length", type=int, default=8192, help="tokens in each step's sequence")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    args = parser.parse_args(argv)
    if args.length < 2 or args.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")
    try:
        args.content = args.text.read_text(encoding="utf-8-sig")
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{args.text} must be UTF-8 text, and --output a folder: {error}")
    return args


def load_model(name: str, device: torch.device) -> torch.nn.Module:
    """The weights stay in the host's memory until FSDP2 moves each rank's share to its device."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model.gradient_checkpointing_enable()
    cp_kernels.parallelize(model, tiled_mlp=True)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train(args: argparse.Namespace, device: torch.device) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.content, return_tensors="pt", verbose=False).input_ids
    sequences = [ids for ids in tokens.split(args.length, dim=1) if ids.shape[1] > 1]
    if not sequences:
        raise SystemExit(f"{args.text} has fewer than two tokens, so there is nothing to predict")
    model = load_model(args.model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    losses = []
    for ids in islice(cycle(sequences), args.steps):
        ids = ids.to(device)  # every rank passes the whole sequence
        loss = model(input_ids=ids, labels=ids).loss  # with labels, the head runs in chunks
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {len(losses)}: {ids.shape[1]:,} tokens, loss {losses[-1]:.5f}", flush=True)
    if args.output:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            with torch.device("meta"):  # a model without FSDP2's classes, to write them
                stock = AutoModelForCausalLM.from_config(model.config, attn_implementation="sdpa")
            stock.load_state_dict(weights, assign=True)
            stock.tie_weights()
            stock.save_pretrained(args.output)
            tokenizer.save_pretrained(args.output)
    return losses


def main() -> None:
    args = parse_arguments()
    if not dist.is_torchelastic_launched():
        raise SystemExit("start this with torchrun, as --help shows")
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if use_gpus else torch.device("cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
