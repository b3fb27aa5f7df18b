"""The longest sequence on which Llama-3.1-8B is predicted to train, from the sizes of a real step's tensors.

One rank's step runs on meta tensors, which have sizes and no values, with checkpointing and the chunked head.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import cp_kernels
from bench import ranks
from bench.meter import Meter
from bench.prediction import RANKS_PER_NODE, predict, with_rates
from bench.problem import Shape
from bench.race import Unavailable
from bench.results import Row, Table
from bench.settings import Settings
from cp_kernels.diagnostics import progress
from cp_kernels.plan import hardware
from cp_kernels.plan.choice import choose_degrees

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LONGEST = "predicted longest, M tokens"
_USABLE_BYTES = 72 << 30  # of 80 GiB. The rest is for CUDA, NCCL and fragmentation.
_STATE_BYTES = 16  # for each parameter: it, its gradient and AdamW's two moments, in fp32
_SAMPLE = 32768  # tokens
_LENGTHS = range(2048, 262144, 2048)  # of a rank


def run(settings: Settings) -> Iterator[Table]:
    yield from ranks.on_own_ranks(partial(tables, LLAMA_8B, settings), [1], preload=["transformers"])


def tables(sizes: dict[str, int], settings: Settings) -> Iterator[Table]:
    steps, rows = {tiled: _Step(sizes, tiled) for tiled in (False, True)}, []
    for world in settings.ranks or (8, 32):
        for tiled, step in steps.items():
            progress.tell(f"{world} GPUs, tiled_mlp={tiled}")
            state = step.state_bytes(world)
            tokens = _longest(sizes, world, step, _USABLE_BYTES - state, settings)
            values = {"weights and optimizer GB": state / 1e9, "step's tensors GB": step.peak_bytes(tokens) / 1e9}
            rows.append(Row(f"{world} GPUs", f"tiled_mlp={tiled}", values | {LONGEST: tokens * world / 1e6}))
    notes = [
        f"Not run on a GPU. It assumes {_USABLE_BYTES >> 30} GiB for tensors, bf16 compute, and FSDP2 over all ranks "
        "with AdamW in fp32.",
        "Attention's buffers come on top of the step's tensors, at the cost model's bound for the default mesh.",
    ]
    title = "PREDICTION: the longest sequence that trains Llama-3.1-8B on GPUs of 80 GB"
    yield Table("memory", title, rows, notes, plotted=LONGEST)


class _Step:
    """Measured on two layers. Each further one adds what a third does: the input that its checkpoint keeps."""

    def __init__(self, sizes: dict[str, int], tiled: bool) -> None:
        self._layers = sizes["num_hidden_layers"]
        self._model, deeper = (_on_meta({**sizes, "num_hidden_layers": layers}, tiled) for layers in (2, 3))
        self._kept_bytes = (_peak_bytes(deeper, _SAMPLE) - _peak_bytes(self._model, _SAMPLE)) / _SAMPLE  # of a token

    def peak_bytes(self, tokens: int) -> float:
        return _peak_bytes(self._model, tokens) + (self._layers - 2) * self._kept_bytes * tokens

    def state_bytes(self, world: int) -> float:
        """FSDP2 also has the root's parameters and two layers' in bf16, and reduces the root's gradients in fp32."""
        both, layer = (sum(x.numel() for x in each.parameters()) for each in (self._model, self._model.model.layers[0]))
        root = both - 2 * layer
        return _STATE_BYTES * (root + self._layers * layer) / world + 2 * both + 4 * root


def _on_meta(sizes: dict[str, int], tiled: bool) -> Any:
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig
    except ImportError as error:
        raise Unavailable("transformers is not installed") from error
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    for parameter in model.parameters():  # as FSDP2 takes each away
        parameter.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
    return cp_kernels.parallelize(model, ring=dist.get_world_size(), tiled_mlp=tiled)


def _peak_bytes(model: Any, tokens: int) -> int:
    labels = torch.zeros(1, tokens, dtype=torch.int64)  # real, since the head reads them
    no_autocast = mock.patch.multiple(
        torch, is_autocast_enabled=lambda *_: False, autocast=lambda *_, **__: nullcontext()
    )
    with no_autocast, Meter(sees_attention=False) as meter:  # torch has none for meta tensors
        model(input_ids=labels.to("meta"), labels=labels).loss.backward()
    return meter.peak_bytes


def _longest(sizes: dict[str, int], world: int, step: _Step, room: float, settings: Settings) -> int:
    """Return a rank's most tokens."""
    heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
    degrees = choose_degrees(world, *heads, RANKS_PER_NODE)
    machine = with_rates(hardware.H100, settings.rates, *degrees)

    def needed(tokens: int) -> float:
        shape = Shape(tokens * world, tokens * world, *heads, "causal")
        return step.peak_bytes(tokens) + predict(shape, *degrees, 2, machine).peak_bytes

    return _LENGTHS.step * bisect_right(_LENGTHS, room, key=needed)
