"""A whole call of a pipeline by stage, and a VAE's decode, beside the unsplit ones and diffusers' own parallelism."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import cp_kernels
from bench import ranks
from bench.meter import Meter
from bench.race import Trial, Unavailable, WrongPeer, from_all_ranks, race
from bench.results import Table
from bench.settings import Settings, dtype_name

UNSPLIT, DIFFUSERS, OURS, GUIDED = "unsplit", "diffusers, Ulysses", "parallelize", "parallelize, guidance=2"
RATIO, PEAK = "time / unsplit", "peak MB"
STAGES = ("denoising ms", "decoding ms")
_STEPS = 4


def run(settings: Settings) -> Iterator[Table]:
    if find_spec("diffusers") is None:
        raise Unavailable("diffusers is not installed")
    if dist.is_torchelastic_launched():
        yield from ranks.on_torchrun_ranks(partial(_tables, settings), settings.device)
    else:
        job, preload = (
            partial(_tables, replace(settings, device=torch.device("cpu"))),
            ["diffusers.pipelines.wan.pipeline_wan"],
        )
        yield from ranks.on_own_ranks(job, settings.ranks or (2,), settings.link, preload)


def _tables(settings: Settings) -> Iterator[Table]:
    with torch.no_grad():
        yield _pipeline_table(settings)
        yield _decode_table(settings)


def _video_size(settings: Settings) -> tuple[int, int, int]:
    """Return frames, height and width. With --tokens, that is about the number of one rank's tokens in each frame."""
    frames, height, width = (81, 480, 832) if settings.on_gpu else (5, 256, 128)
    if settings.tokens:
        height = 16 * max(1, settings.tokens * dist.get_world_size() // (width // 16))
    return frames, height, width


def _pipeline_table(settings: Settings) -> Table:
    world, (frames, height, width) = dist.get_world_size(), _video_size(settings)
    stages: dict[str, list[tuple[float, float]]] = {name: [] for name in (UNSPLIT, DIFFUSERS, OURS, GUIDED)}
    right = _generate(_wan(settings), settings, [])
    outcomes = race(
        "Wan", {name: partial(_pipeline_trial, name, settings, right, stages[name]) for name in stages}, settings
    )
    rows = []
    for name, outcome in outcomes.items():
        derived = {RATIO: outcome.time_over(outcomes[UNSPLIT])}
        if outcome.samples:
            medians = [statistics.median(times) for times in zip(*stages[name][1:], strict=True)]  # without the check
            slowest = map(max, zip(*from_all_ranks(medians), strict=True))
            derived |= {stage: 1e3 * seconds for stage, seconds in zip(STAGES, slowest, strict=True)}
        rows.append(outcome.row("Wan", name, derived))
    note = (
        f"{'Wan 2.1 1.3B' if settings.on_gpu else 'A narrow Wan'} with random weights in "
        f"{dtype_name(settings.attention_dtype)}: {_STEPS} guided steps for {frames} frames of {height} x {width}, "
        "from prompt embeddings. Unsplit, every rank makes the whole video."
    )
    return Table(f"pipeline-{world}", f"A pipeline's call on {world} ranks", rows, [note], plotted=RATIO)


def _pipeline_trial(contender: str, settings: Settings, right: Tensor, stages: list[tuple[float, float]]) -> Trial:
    from diffusers import ContextParallelConfig

    pipe, world = _wan(settings), dist.get_world_size()
    if contender == GUIDED and world % 2:
        raise Unavailable("it needs an even number of ranks")
    if contender == DIFFUSERS:
        frames, height, width = _video_size(settings)
        if pipe.transformer.config.num_attention_heads % world or (frames // 4 + 1) * height * width // 256 % world:
            raise Unavailable("the ranks do not divide its heads and its tokens")
        pipe.transformer.set_attention_backend("native")
        pipe.transformer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=world))
    elif contender != UNSPLIT:
        cp_kernels.parallelize(pipe, guidance=2 if contender == GUIDED else 1)
    generate = partial(_generate, pipe, settings, stages)
    return Trial(
        generate, partial(_error, generate, right, settings, WrongPeer if contender == DIFFUSERS else AssertionError)
    )


def _generate(pipe: Any, settings: Settings, stages: list[tuple[float, float]]) -> Tensor:
    """Return a video, and add the seconds of its two stages to `stages`."""

    def now() -> float:
        if settings.on_gpu:
            torch.cuda.synchronize(settings.device)
        return time.perf_counter()

    def after_step(_: Any, step: int, *__: Any) -> dict[str, Tensor]:
        times.extend([now()] if step == _STEPS - 1 else [])
        return {}

    (frames, height, width), generator = _video_size(settings), torch.Generator().manual_seed(0)
    shape = 2, 1, 512 if settings.on_gpu else 16, pipe.transformer.config.text_dim
    positive, negative = torch.randn(shape, generator=generator).to(settings.device)
    options = {
        "num_frames": frames,
        "height": height,
        "width": width,
        "num_inference_steps": _STEPS,
        "output_type": "pt",
    }
    times = [now()]
    video = pipe(
        prompt_embeds=positive,
        negative_prompt_embeds=negative,
        generator=generator,
        callback_on_step_end=after_step,
        **options,
    ).frames
    stages.append((times[1] - times[0], now() - times[1]))
    return video


def _wan(settings: Settings) -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

    sizes = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
    if not settings.on_gpu:
        sizes = {"num_layers": 4, "num_attention_heads": settings.heads or 4, "attention_head_dim": 64, "ffn_dim": 1024}
    torch.manual_seed(0)
    with settings.device:
        transformer = _placed(WanTransformer3DModel(**sizes), settings)
    scheduler, vae = FlowMatchEulerDiscreteScheduler(), _wan_vae(settings)
    pipe = WanPipeline(tokenizer=None, text_encoder=None, transformer=transformer, vae=vae, scheduler=scheduler)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _placed(model: torch.nn.Module, settings: Settings) -> Any:
    return torch.nn.Module.to(model, settings.device, settings.attention_dtype).eval()  # diffusers' `to` warns


def _wan_vae(settings: Settings) -> Any:
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    return _placed(AutoencoderKLWan(base_dim=96 if settings.on_gpu else 12), settings)


def _image_vae(settings: Settings) -> Any:
    from diffusers import AutoencoderKLFlux2

    torch.manual_seed(0)
    widths = [width // (1 if settings.on_gpu else 8) for width in (128, 256, 512, 512)]
    vae = AutoencoderKLFlux2(block_out_channels=widths, norm_num_groups=widths[0] // 4, latent_channels=16)
    return _placed(vae, settings)


def _decode_table(settings: Settings) -> Table:
    world, (frames, height, width), rows = dist.get_world_size(), _video_size(settings), []
    side = 2048 if settings.on_gpu else 2 * height
    video = 1, 16, frames // 4 + 1, height // 8, width // 8
    cases = {
        f"Flux2, {side} x {side}": (_image_vae, (1, 16, side // 8, side // 8), False),
        "Wan": (_wan_vae, video, False),
        "Wan, tiled": (_wan_vae, video, True),
    }
    for case, (build, shape, is_tiled) in cases.items():
        latents = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(
            settings.device, settings.attention_dtype
        )
        decoder = partial(_decoder, build, is_tiled, latents, settings)
        right = decoder(UNSPLIT)()
        outcomes = race(
            case, {name: partial(_decode_trial, decoder, name, right, settings) for name in (UNSPLIT, OURS)}, settings
        )
        for name, outcome in outcomes.items():
            derived = {RATIO: outcome.time_over(outcomes[UNSPLIT])}
            if outcome.trial is not None:
                with Meter() as meter:
                    outcome.trial.run()
                derived[PEAK] = max(from_all_ranks(meter.peak_bytes)) / 1e6
            rows.append(outcome.row(case, name, derived))
    note = (
        f"Random weights, at {'their real' if settings.on_gpu else 'an eighth of their'} widths. Wan decodes the "
        "pipeline's video. The peak is of the tensors that a rank makes."
    )
    return Table(f"decode-{world}", f"A VAE's decode on {world} ranks", rows, [note], plotted=RATIO)


def _decode_trial(
    decoder: Callable[[str], Callable[[], Tensor]], contender: str, right: Tensor, settings: Settings
) -> Trial:
    return Trial(decode := decoder(contender), partial(_error, decode, right, settings, AssertionError))


def _decoder(
    build: Callable[[Settings], Any], is_tiled: bool, latents: Tensor, settings: Settings, contender: str
) -> Callable[[], Tensor]:
    vae = build(settings)
    if is_tiled:
        vae.enable_tiling(*[] if settings.on_gpu else [64, 64, 48, 48])
    if contender == OURS:
        cp_kernels.parallelize(vae)
    return lambda: vae.decode(latents).sample


def _error(run: Callable[[], Tensor], right: Tensor, settings: Settings, kind: type[Exception]) -> float:
    """Return the result's relative error against the unsplit one. In 16 bits both have rounded, in other orders."""
    error = float((run().float() - right.float()).norm() / right.float().norm())
    if not error < (1e-4 if settings.attention_dtype == torch.float32 else 5e-2):
        raise kind(f"the result is off by {error:.1e}")
    return error
