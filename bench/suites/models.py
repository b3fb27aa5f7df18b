"""The host's cost of a block on sharded tensors, beside the unsharded block and a built-in plan."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import cp_kernels
from bench import ranks
from bench.calls import python_calls
from bench.race import Trial, Unavailable, race
from bench.results import Table
from bench.settings import Settings

Model = tuple[Any, dict[str, Any]]  # and its inputs

CALLS = "calls a block"
_BLOCKS = 12  # so that the ends of the model count for little
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_STOCK, _PLAN, _TENSORS, _COMPILED = "unsharded", "its plan", "sharded tensors", "sharded tensors, compiled"


def run(settings: Settings, compiled: bool = False) -> Iterator[Table]:
    job = partial(_tables, replace(settings, device=torch.device("cpu")), compiled)
    preload = ["diffusers.models.transformers.transformer_wan"]
    yield from ranks.on_own_ranks(job, settings.ranks or (2,), preload=preload)


def _tables(settings: Settings, compiled: bool) -> Iterator[Table]:
    world, rows = dist.get_world_size(), []
    for case, build in (("SD3", _sd3), ("HunyuanVideo", _hunyuan_video), ("Wan", _wan)):
        names = [_STOCK, *[_PLAN] * (build is _wan), _TENSORS, *[_COMPILED] * compiled]
        calls: dict[str, int] = {}
        torch.compiler.reset()
        with torch.no_grad():
            outcomes = race(case, {name: partial(_trial, build, name, calls) for name in names}, settings)
        for name, outcome in outcomes.items():
            derived = {"time / sharded tensors": outcome.time_over(outcomes[_TENSORS])}
            if name in calls and _STOCK in calls:
                derived |= {CALLS: calls[name], "calls / unsharded": calls[name] / calls[_STOCK]}
            rows.append(outcome.row(case, name, derived))
    note = (
        f"A forward of {_BLOCKS} blocks of 32 channels and 16 tokens a rank, so the time is the host's. A ring on "
        "loopback. Compiled blocks use Inductor and fullgraph=True. The calls are Python's, of one more block."
    )
    yield Table(
        f"{'compiled' if compiled else 'models'}-{world}", f"A block on {world} ranks", rows, [note], plotted=CALLS
    )


def _trial(build: Callable[[int], Model], contender: str, calls: dict[str, int]) -> Trial:
    (shorter, _), (forward, right) = (_prepared(build, blocks, contender) for blocks in (_BLOCKS - 1, _BLOCKS))
    calls[contender] = python_calls(forward).total() - python_calls(shorter).total()

    def check() -> float:
        torch.testing.assert_close(got := forward(), right, rtol=1e-4, atol=1e-4)
        return (got - right).abs().max().item()

    return Trial(forward, check)


def _prepared(build: Callable[[int], Model], blocks: int, contender: str) -> tuple[Callable[[], Tensor], Tensor]:
    """Return a warm forward, and the unsharded result."""
    torch.manual_seed(0)
    try:
        model, inputs = build(blocks)
    except ImportError as error:
        raise Unavailable("diffusers is not installed") from error
    right = model.eval()(**inputs).sample
    if contender in (_TENSORS, _COMPILED):
        model._cp_plan = None
    if contender != _STOCK:
        cp_kernels.parallelize(model, ring=dist.get_world_size())
    for block in getattr(model, "transformer_blocks", None) or model.blocks if contender == _COMPILED else ():
        block.compile(fullgraph=True)
    for _ in range(3):
        model(**inputs)
    return lambda: model(**inputs).sample, right


def _sd3(blocks: int) -> Model:
    from diffusers import SD3Transformer2DModel

    sizes = {"in_channels": 4, "joint_attention_dim": 16, "caption_projection_dim": 32, "pooled_projection_dim": 8}
    latents = torch.randn(1, 4, 8 * dist.get_world_size(), 8)
    inputs = {"hidden_states": latents, "timestep": torch.ones(1), "pooled_projections": torch.randn(1, 8)}
    return SD3Transformer2DModel(num_layers=blocks, **sizes, **_HEADS), inputs | _text()


def _hunyuan_video(blocks: int) -> Model:
    from diffusers import HunyuanVideoTransformer3DModel

    layers = {"num_layers": blocks, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"in_channels": 4, "text_embed_dim": 16, "pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6)}
    inputs = {"pooled_projections": torch.randn(1, 8), "encoder_attention_mask": torch.ones(1, 8)}
    model = HunyuanVideoTransformer3DModel(guidance_embeds=False, **layers, **sizes, **_HEADS)
    return model, inputs | _video() | _text()


def _wan(blocks: int) -> Model:
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_layers=blocks, in_channels=4, text_dim=16, ffn_dim=32, **_HEADS)
    return model, _video() | {"encoder_hidden_states": torch.randn(1, 3, 16)}


def _video() -> dict[str, Any]:
    return {"hidden_states": torch.randn(1, 4, dist.get_world_size(), 8, 8), "timestep": torch.ones(1)}


def _text() -> dict[str, Any]:
    return {"encoder_hidden_states": torch.randn(1, 8, 16)}
