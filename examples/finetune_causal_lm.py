"""Fine-tune a causal language model on a text file, with each sequence split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune_causal_lm.py book.txt

Started with plain `python`, it trains one process without cp_kernels, and prints the same losses.
"""

import argparse
import codecs
import os
import unicodedata
from itertools import cycle, islice
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import Progress
from transformers import AutoModelForCausalLM, AutoTokenizer

import cp_kernels

BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",  # first, since its mark starts with UTF-16's
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """The text with "\\n" for every line end, and composed accents. A byte order mark overrides `encoding`."""
    remedy = "save it as UTF-8 text, or name its encoding, as in --encoding cp1252"
    try:
        data = path.read_bytes()
        encoding = next((name for marks, name in BYTE_ORDER_MARKS.items() if data.startswith(marks)), encoding)
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(
            f"{path}, line {line}: byte {error.object[error.start]:#x} is not {encoding}; {remedy}"
        ) from None
    except (OSError, LookupError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if "\0" in text:
        raise SystemExit(f"{path} has NUL characters, so it is not {encoding} text; {remedy}")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--length", type=int, default=512, help="tokens in each step's sequence")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    args = parser.parse_args(argv)
    if args.output and os.environ.get("RANK", "0") == "0":
        nearest = next(path for path in (args.output, *args.output.absolute().parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            parser.exit(2, f"error: --output needs a folder to write in, and {nearest} is not one\n")
    if args.length < 2 or args.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")
    return args


def train(args: argparse.Namespace, device: torch.device) -> list[float]:
    parallel = dist.is_initialized()
    leader = not parallel or dist.get_rank() == 0

    text = read_text(args.text, args.encoding)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids.to(device)
    sequences = [ids for ids in tokens.split(args.length, dim=1) if ids.shape[1] > 1]
    if not sequences:
        raise SystemExit(f"{args.text} has fewer than two tokens, so there is nothing to predict")

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    if parallel:
        cp_kernels.parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)

    losses = []
    with Progress(disable=not leader) as progress:
        for ids in progress.track(islice(cycle(sequences), args.steps), total=args.steps, description="training"):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(input_ids=ids, labels=ids).loss  # every rank passes the whole sequence
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if leader:
                print(f"step {len(losses)}: loss {losses[-1]:.5f}")
    if args.output and leader:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    return losses


def main() -> None:
    args = parse_arguments()
    use_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if use_gpus else torch.device("cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if use_gpus else "gloo")
    train(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
