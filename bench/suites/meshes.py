"""The bytes that a language model's step sends with no degrees given, beside a ring and Ulysses."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import cp_kernels
from bench import ranks
from bench.meter import Meter
from bench.race import Unavailable
from bench.results import Row, Table
from bench.settings import Settings

SENT, RATIO = "MB sent", "sent / the better fixed mesh"
_SHORT_DOCUMENT = 150


def run(settings: Settings) -> Iterator[Table]:
    job = partial(tables, settings.tokens or 512, settings.heads or 8)
    yield from ranks.on_own_ranks(job, settings.ranks or (4,), preload=["transformers.models.llama.modeling_llama"])


def tables(tokens: int, heads: int) -> Iterator[Table]:
    world, rows = dist.get_world_size(), []
    meshes: dict[str, Any] = {"no degrees": {}, "ring": {"ring": world}, "Ulysses": {"ulysses": world}}
    places = torch.arange(tokens * world)[None]
    for kv_heads in dict.fromkeys((heads, min(world, heads))):
        stock = _llama(heads, kv_heads)
        models = {name: cp_kernels.parallelize(copy.deepcopy(stock), **degrees) for name, degrees in meshes.items()}
        for case, document in ((f"documents of {_SHORT_DOCUMENT}", _SHORT_DOCUMENT), ("one document", tokens * world)):
            inputs = {"input_ids": places % 32, "position_ids": places % document}
            sent = {name: _sent_bytes(model, stock, inputs) for name, model in models.items()}
            least, label = min(sent["ring"], sent["Ulysses"]), f"{heads}:{kv_heads} heads, {case}"
            rows += [Row(label, name, {SENT: size / 1e6, RATIO: size / least}) for name, size in sent.items()]
    note = "The mean of the ranks, forward and backward, without the weights' gradients. Each loss is checked."
    title = f"One Llama layer on {world} CPU ranks of {tokens} tokens"
    yield Table(f"meshes-{world}", title, rows, [note], plotted=RATIO)


def _llama(heads: int, kv_heads: int) -> torch.nn.Module:
    try:
        from transformers import LlamaConfig, LlamaForCausalLM
    except ImportError as error:
        raise Unavailable("transformers is not installed") from error
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": heads, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 32}
    config = LlamaConfig(num_attention_heads=heads, num_key_value_heads=kv_heads, initializer_range=0.3, **sizes)
    return LlamaForCausalLM(config).train()


def _sent_bytes(model: torch.nn.Module, stock: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> float:
    inputs = {**inputs, "labels": inputs["input_ids"]}
    with torch.no_grad():
        torch.testing.assert_close(*(each(**inputs, use_cache=False).loss for each in (model, stock)))
    with Meter() as meter, cp_kernels.no_sync(model):
        model(**inputs).loss.backward()
    dist.all_reduce(total := torch.tensor(meter.sent_bytes))
    return total.item() / dist.get_world_size()
