"""What a warm forward costs the host: a call beside plain torch, and a block beside the unsharded one."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cp_kernels
from bench import ranks
from bench.calls import python_calls
from bench.race import Trial, race
from bench.results import UNAVAILABLE, Row, Table
from bench.settings import Settings
from cp_kernels.peers.communicators import build_mesh

CALLS, RATIO = "Python calls", "calls / unsharded"
MODULES = ["diffusers.models.transformers.transformer_flux", "transformers.models.llama.modeling_llama"]
_TOKENS, _HEADS_A_RANK, _HEAD_DIM = 16, 2, 16
_CALLS_TIMED = 101
_OURS, _PLAIN = "cp_kernels", "plain torch"

Model = tuple[torch.nn.Module, dict[str, Any]]  # with its inputs


def run(settings: Settings) -> Iterator[Table]:
    job = partial(tables, replace(settings, device=torch.device("cpu")))
    yield from ranks.on_own_ranks(job, settings.ranks or (2,), preload=MODULES)


def tables(settings: Settings) -> Iterator[Table]:
    with torch.no_grad():
        yield call_table(settings)
        yield block_table()


def call_table(settings: Settings) -> Table:
    world, rows = dist.get_world_size(), []
    whole = torch.randn(3, 1, _TOKENS * world, _HEADS_A_RANK * world, _HEAD_DIM, generator=torch.manual_seed(0))
    right = _sdpa(*whole).chunk(world, 1)[dist.get_rank()]
    for name, degrees, plain in (("Ulysses", (1, world), _plain_ulysses), ("ring", (world, 1), _plain_ring)):
        sharding = cp_kernels.Sharding.contiguous(_TOKENS * world, build_mesh(*degrees))
        local = [sharding.split(x) for x in whole]
        runs = {_OURS: partial(cp_kernels.attention, *local, sharding=sharding), _PLAIN: partial(plain, *local)}
        outcomes = race(name, {each: partial(_trial, run, right) for each, run in runs.items()}, settings)
        busy = {each: _processor_seconds(run) for each, run in runs.items()}
        for each, outcome in outcomes.items():
            figures = {CALLS: python_calls(runs[each]).total(), "time / plain": outcome.time_over(outcomes[_PLAIN])}
            figures["processor time / plain"] = busy[each] / busy[_PLAIN]
            rows.append(outcome.row(f"{name} {world}", each, figures))
    note = f"{_TOKENS} tokens a rank, so the time is the host's. Ranks on loopback, with the checks on."
    return Table(f"host-warm-{world}", f"A warm forward on {world} ranks", rows, [note], plotted=CALLS)


def block_table() -> Table:
    world, rows = dist.get_world_size(), []
    for name, build in (("Flux", flux), ("Llama", llama)):
        try:
            stock = _calls_of_a_block(build, None)
        except ImportError as error:
            rows.append(Row(name, _OURS, {}, UNAVAILABLE, f"{error.name} is not installed"))
            continue
        rows.append(Row(name, "unsharded", {CALLS: stock}))
        for mesh in ("ulysses", "ring"):
            calls = _calls_of_a_block(build, {mesh: world})
            rows.append(Row(name, f"{mesh}={world}", {CALLS: calls, RATIO: calls / stock}))
    note = "A forward of two blocks less a forward of one, on the first rank. Flux's are its double-stream blocks."
    return Table(f"host-block-{world}", f"One more block on {world} ranks", rows, [note], plotted=CALLS)


def _processor_seconds(run: Callable[[], Tensor]) -> float:
    """Of the median call, with gloo's threads. Other load on the machine moves it less than it does the clock's."""
    marks = [time.process_time()]
    for _ in range(_CALLS_TIMED):
        run()
        marks.append(time.process_time())
    return statistics.median(after - before for before, after in pairwise(marks))


def _calls_of_a_block(build: Callable[[int], Model], degrees: Any) -> int:
    counts = []
    for blocks in (1, 2):
        torch.manual_seed(0)
        stock, inputs = build(blocks)
        model = cp_kernels.parallelize(copy.deepcopy(stock), **degrees) if degrees else stock
        for _ in range(2):
            torch.testing.assert_close(model(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
        counts.append(python_calls(partial(model, **inputs)).total())
    return counts[1] - counts[0]


def flux(blocks: int) -> Model:
    from diffusers import FluxTransformer2DModel

    world = dist.get_world_size()
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
    heads = {"num_attention_heads": _HEADS_A_RANK * world, "attention_head_dim": _HEAD_DIM}
    image, text = _TOKENS * world, 4 * world
    return FluxTransformer2DModel(num_layers=blocks, num_single_layers=1, **sizes, **heads).eval(), {
        "hidden_states": torch.randn(1, image, 4),
        "encoder_hidden_states": torch.randn(1, text, 8),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.ones(1),
        "img_ids": torch.rand(image, 3),
        "txt_ids": torch.rand(text, 3),
    }


def llama(blocks: int) -> Model:
    from transformers import LlamaConfig, LlamaForCausalLM

    world = dist.get_world_size()
    heads = {"num_attention_heads": _HEADS_A_RANK * world, "num_key_value_heads": world, "head_dim": _HEAD_DIM}
    config = LlamaConfig(vocab_size=32, hidden_size=8 * world, intermediate_size=32, num_hidden_layers=blocks, **heads)
    return LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(32, (1, _TOKENS * world)), "use_cache": False}


def _trial(run: Callable[[], Tensor], right: Tensor) -> Trial:
    def check() -> float:
        torch.testing.assert_close(got := run(), right, rtol=1e-4, atol=1e-4)
        return (got - right).abs().max().item()

    return Trial(run, check)


def _sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value).transpose(1, 2)


def _plain_ulysses(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Two all-to-alls, as ours has, for a batch of one."""
    world = dist.get_world_size()
    sent = torch.stack([query[0], key[0], value[0]], 1).unflatten(2, (world, -1)).movedim(2, 0).contiguous()
    dist.all_to_all_single(received := torch.empty_like(sent), sent)
    out = _sdpa(*received.flatten(0, 1)[None].unbind(2))[0].contiguous()
    dist.all_to_all_single(returned := torch.empty_like(out), out)
    return returned.unflatten(0, (world, -1)).movedim(0, 1).flatten(1, 2)[None]


def _plain_ring(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    world, rank, keys = dist.get_world_size(), dist.get_rank(), torch.stack([key, value])
    outs, lses = [], []
    for left in reversed(range(world)):
        arriving = torch.empty_like(keys)
        messages = [(dist.irecv, arriving, (rank - 1) % world), (dist.isend, keys, (rank + 1) % world)]
        works = dist.batch_isend_irecv([dist.P2POp(*each) for each in messages]) if left else []
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(query.transpose(1, 2), *keys.transpose(2, 3))
        outs.append(out)
        lses.append(lse)
        for work in works:
            work.wait()
        keys = arriving
    return (torch.stack(outs) * torch.stack(lses).softmax(0)[..., None]).sum(0).transpose(1, 2)
