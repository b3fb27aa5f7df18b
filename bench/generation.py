"""The first token's time, the cache's bytes, and a decoding step's traffic: `torchrun ... -m bench.generation`."""

import argparse
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import cp_kernels
from bench.meter import Meter
from cp_kernels.integrations.transformers.generation.cache import CACHE_NAMES, cache_in


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 32768), ("layers", 8), ("heads", 16), ("head-dim", 128), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun, on two or more ranks")
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    try:
        with torch.device("cuda" if on_gpu else "cpu"):
            torch.manual_seed(0)
            model = build_model(options, torch.bfloat16 if on_gpu else torch.float32)
            prompt = torch.randint(model.config.vocab_size, (1, options.tokens))
        compare(cp_kernels.parallelize(model, shard_generation=True), prompt, options.repeats)
        model.set_attn_implementation("cp_triton")
        made, read, collectives = count_steps(model, prompt)
        if dist.get_rank() == 0:
            reads = "" if on_gpu else f", reads {read:.2f} besides the weights,"  # the meter does not see Triton's
            print(f"A step allocates {made:.2f} of the rank's cache{reads} and makes {collectives:g} collectives.")
    finally:
        dist.destroy_process_group()


def build_model(options: argparse.Namespace, dtype: torch.dtype) -> Any:
    features = options.heads * options.head_dim
    config = LlamaConfig(
        hidden_size=features,
        intermediate_size=3 * features,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        num_key_value_heads=options.heads // 4 if options.heads % 4 == 0 else options.heads,
        max_position_embeddings=options.tokens + 1,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def compare(model: Any, prompt: torch.Tensor, repeats: int) -> None:
    """The baseline is the stock model with SDPA on the first rank, while the others wait."""
    rounds = []
    for _ in range(repeats + 1):  # the first is a warm-up
        model.set_attn_implementation("cp_triton")
        dist.barrier()
        sharded = _first_token(model, prompt)
        largest = torch.tensor(sharded[1], device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            model.set_attn_implementation("sdpa")
            with cp_kernels.unsharded(model):
                alone = _first_token(model, prompt)
            error = (sharded[2] - alone[2]).norm() / alone[2].norm()
            if not error < torch.finfo(model.dtype).eps ** 0.5:
                raise RuntimeError(f"the sharded logits are off by {error:.1e}")
            rounds.append((alone[0], sharded[0]))
    dist.barrier()
    if rounds:
        best = [min(times) for times in zip(*rounds[1:], strict=True)]
        rows = zip(("one rank", f"{dist.get_world_size()} ranks"), best, (alone[1], int(largest)), strict=True)
        print(f"{'':<10} {'first token':>19} {'cache on a rank':>20}")
        for name, seconds, size in rows:
            first_token = f"{seconds * 1e3:9.1f} ms {seconds / best[0]:5.2f}x"
            print(f"{name:<10} {first_token} {size / 2**20:9.1f} MiB {size / alone[1]:5.2f}x")


@torch.no_grad()
def count_steps(model: Any, prompt: torch.Tensor, steps: int = 32) -> tuple[float, float, float]:
    """Return the mean step's bytes allocated and read, each over those of this rank's cache, and its collectives."""
    output = model(prompt, use_cache=True, logits_to_keep=1)
    cache, name = cache_in(output), next(name for name in CACHE_NAMES if name in output)
    held = 0
    with Meter() as meter:
        for _ in range(steps):
            output = model(output.logits.argmax(-1), **{name: cache})
            held += sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return meter.made_bytes / held, meter.read_bytes / held, meter.collectives / steps


def _first_token(model: Any, prompt: torch.Tensor) -> tuple[float, int, torch.Tensor]:
    """Seconds, the cache's bytes, and the logits."""
    start = time.perf_counter()
    output = model.generate(prompt, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    logits = output.logits[0].cpu()  # waits for the device
    seconds = time.perf_counter() - start
    tensors = [x for layer in cache_in(output).layers for x in (layer.keys, layer.values)]
    return seconds, sum(x.untyped_storage().nbytes() for x in tensors), logits


if __name__ == "__main__":
    main()
