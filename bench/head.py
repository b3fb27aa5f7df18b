"""The chunked head beside a head that holds all logits, forward and backward: `python -m bench.head`."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from cp_kernels.integrations.transformers.head.cross_entropy import chunked_cross_entropy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 16384), ("features", 4096), ("vocabulary", 151936), ("repeats", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--frozen", action="store_true", help="the head has no gradient, as under LoRA")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    head = nn.Linear(options.features, options.vocabulary, bias=False, device=device, dtype=dtype)
    head.requires_grad_(not options.frozen)
    hidden = torch.randn(options.tokens, options.features, device=device, dtype=dtype, requires_grad=True)
    labels = torch.randint(options.vocabulary, (options.tokens,), device=device)

    def clock(loss: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        leaves = [hidden] if options.frozen else [hidden, head.weight]
        torch.autograd.grad(loss().sum(), leaves)[-1][0, 0].item()  # waits for the device
        return time.perf_counter() - start

    cases = {
        "whole logits": lambda: nn.functional.cross_entropy(head(hidden).float(), labels),
        "loss": lambda: chunked_cross_entropy(head, head, hidden, labels, ignore_index=-100, summed=True),
        "log_probs": lambda: chunked_cross_entropy(head, head, hidden, labels, ignore_index=-100, summed=False),
    }
    rounds = [[clock(loss) for loss in cases.values()] for _ in range(options.repeats + 1)][1:]  # after a warm-up
    best = [min(times) for times in zip(*rounds, strict=True)]
    for name, seconds in zip(cases, best, strict=True):
        print(f"{name:<12} {seconds * 1e3:9.1f} ms {seconds / best[0]:5.2f}x")


if __name__ == "__main__":
    main()
