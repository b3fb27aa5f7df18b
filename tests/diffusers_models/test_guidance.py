"""`parallelize(pipe, guidance=2)`."""

import logging
from contextlib import contextmanager
from unittest.mock import patch

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.hooks import HookRegistry, LayerSkipConfig, ModelHook, apply_first_block_cache
from torch.utils._pytree import tree_leaves, tree_map_only

import cp_kernels
from cp_kernels.integrations.diffusers.batches import half_of_batch
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models import catalog
from tests.diffusers_models.compare import assert_same
from tests.diffusers_models.pipelines import STEPS, build, denoiser_of
from tests.diffusers_models.test_every_model import in_fp32
from tests.flex import flex_as_sdpa
from tests.marks import extended
from tests.ranks import run_ranks

NO_GUIDANCE = {"Flux": {"true_cfg_scale": 1.0}, "QwenImage": {"true_cfg_scale": 1.0}}


@contextmanager
def _calls_of(pipe):
    """Yield a list that gets the batch and the number of ranks of each call of the denoiser on this rank."""
    model, calls = denoiser_of(pipe), []

    def note(_, args, kwargs):
        calls.append(
            (
                len(args[0] if args else kwargs.get("hidden_states", kwargs.get("sample"))),
                parallelism_of(model).grid.world,
            )
        )

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield calls


def _pair(name, prepare=lambda pipe: None, **options):
    (pipe, generate), (twin, stock) = build(name), build(name)
    prepare(pipe), prepare(twin)
    return cp_kernels.parallelize(pipe, guidance=2, **options), generate, twin, stock


def _assert_runs(pipe, generate, stock, expected_calls, **options):
    with _calls_of(pipe) as calls:
        assert_same(generate(**options), stock(**options))
    assert calls == expected_calls, calls


def _halves(names, **degrees):
    world = dist.get_world_size()
    for name in names:
        pipe, generate, twin, stock = _pair(name, **degrees)
        _assert_runs(pipe, generate, stock, [(1, world // 2)] * STEPS)
        options = NO_GUIDANCE.get(name, {"guidance_scale": 1.0})
        if name == "modular Wan":
            options, pipe.guider.guidance_scale, twin.guider.guidance_scale = {}, 1.0, 1.0
        _assert_runs(pipe, generate, stock, [(1, world)] * STEPS, **options)


@pytest.mark.parametrize(
    ("world", "names", "degrees"),
    [
        (4, ["SD3", "Wan"], {}),
        *extended((4, ["CogVideoX", "SDXL", "QwenImage", "Flux", "modular Wan"], {"ring": 2})),
    ],
)
def test_each_half_runs_one_pass_and_all_ranks_an_unguided_call(world, names, degrees):
    run_ranks(world, _halves, names, **degrees)


class EveryOtherCall(ModelHook):
    """A step cache that counts the calls of both passes together."""

    calls, output = 0, None

    def new_forward(self, module, *args, **kwargs):
        self.calls += 1
        if self.calls % 3:
            self.output = self.fn_ref.original_forward(*args, **kwargs)
        return self.output


def _first_block_cache(pipe):
    apply_first_block_cache(pipe.transformer, diffusers.FirstBlockCacheConfig(threshold=1.0))


def _taylor_cache(pipe):
    pipe.transformer.enable_cache(diffusers.TaylorSeerCacheConfig(2, 1, taylor_factors_dtype=torch.float32))


def _attention_broadcast(pipe):
    config = diffusers.PyramidAttentionBroadcastConfig(
        2, spatial_attention_timestep_skip_range=(0, 1000), current_timestep_callback=lambda: pipe.current_timestep
    )
    pipe.transformer.enable_cache(config)


def _own_cache(pipe):
    HookRegistry.check_if_exists_or_initialize(pipe.transformer).register_hook(EveryOtherCall(), "cache")


def _caches(cases):
    world = dist.get_world_size()
    for name, cache, is_halved in cases:
        pipe, generate, _, stock = _pair(name, cache)
        whole = [(2, world)] * STEPS if name == "CogVideoX" else [(1, world)] * 2 * STEPS
        with patch.object(logging.getLogger("cp_kernels"), "warning") as warn:
            for _ in range(2):
                _assert_runs(pipe, generate, stock, [(1, world // 2)] * STEPS if is_halved else whole)
        assert warn.call_count == (not is_halved and dist.get_rank() == 0), (name, cache, warn.call_args_list)
        if cache is _first_block_cache and is_halved:
            with pytest.raises(ZeroDivisionError):
                generate(callback_on_step_end=lambda *_: 1 / 0)
            assert_same(generate(**NO_GUIDANCE[name]), stock(**NO_GUIDANCE[name]))
        assert not torch.equal(stock(output_type="latent"), build(name)[1](output_type="latent")), (name, cache)


CACHES = [
    ("Wan", _own_cache, False),
    ("Wan", _attention_broadcast, False),
    ("Flux", _taylor_cache, True),
    ("CogVideoX", _first_block_cache, False),
    ("CogVideoX", _attention_broadcast, True),
]


@pytest.mark.parametrize("cases", [[("Flux", _first_block_cache, True)], *extended(CACHES)])
def test_step_caches_decide_as_in_the_stock_pipeline(cases):
    run_ranks(4, _caches, cases)


def _guiders():
    pipe, generate, twin, stock = _pair("modular Wan")
    skipped = {"skip_layer_config": LayerSkipConfig([0], "blocks"), "skip_layer_guidance_start": 0.0}
    for guider, calls in (
        (diffusers.ClassifierFreeGuidance(3.0, stop=0.5), [(1, 1)] * 2 + [(1, 2)] * 2),
        (diffusers.SkipLayerGuidance(3.0, **skipped, skip_layer_guidance_stop=1.0), [(1, 1)] + [(1, 1), (1, 2)] * 3),
    ):
        pipe.update_components(guider=guider), twin.update_components(guider=guider)
        _assert_runs(pipe, generate, stock, calls)


def _changes_between_calls():
    rank, (pipe, generate, _, stock) = dist.get_rank(), _pair("Flux")
    expected = stock()
    with torch.no_grad():
        pipe.transformer.proj_out.weight.add_(rank)
    with pytest.warns(UserWarning, match="weights differ"):
        assert_same(generate(), expected)
    with pytest.raises(ValueError, match="disagree on the values of encoder_hidden_states"):
        generate(negative_prompt_embeds=torch.full((1, 8, 32), 1.0 + rank))

    def fail(*_):
        if rank:
            raise ZeroDivisionError

    block = pipe.transformer.transformer_blocks[0]
    with block.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        generate()
    with block.ff.register_forward_hook(lambda *args: 2 * args[2]), pytest.raises(NotImplementedError, match="changes"):
        generate()
    with _calls_of(pipe) as calls:
        assert_same(generate(joint_attention_kwargs={"cache": object()}), expected)
    assert calls == [(1, 2)] * 2 * STEPS
    pipe.enable_model_cpu_offload(device="cpu")
    assert_same(generate(), expected)


class Normalized(torch.nn.Module):
    """A wrapper that mixes the samples of a batch."""

    def __init__(self, model):
        super().__init__()
        self.model, self.config, self.dtype, self.device = model, model.config, model.dtype, model.device

    def forward(self, **inputs):
        output = self.model(**inputs)[0]
        return (output / output.std(),)


def _wrappers():
    pipe, generate, twin, stock = _pair("SD3")
    model, pipe.transformer, twin.transformer = (
        pipe.transformer,
        Normalized(pipe.transformer),
        Normalized(twin.transformer),
    )
    assert_same(generate(), stock())
    pipe.transformer, batches = torch.compile(model, backend="eager"), []
    with torch.compiler.set_stance("force_eager"):
        with model.pos_embed.register_forward_pre_hook(lambda _, args: batches.append(len(args[0]))):
            generate()
        pipe.transformer.register_forward_hook(lambda *args: (args[2][0].flip(0),))
        with pytest.raises(NotImplementedError, match="changes its tensors"):
            generate()
    assert batches == [1] * STEPS


def _refusals():
    pipe, _ = build("SD3")
    ddpm = diffusers.DDPMPipeline(diffusers.UNet2DModel(block_out_channels=(32,) * 4), diffusers.DDPMScheduler())
    for target, options, kind, message in (
        (ddpm, {}, NotImplementedError, "cannot serve DDPMPipeline: it has no unconditional pass"),
        (diffusers.StableDiffusion3PAGPipeline.from_pipe(pipe), {}, NotImplementedError, "StableDiffusion3PAG"),
        (pipe, {"ring": 2}, ValueError, "those of one half"),
        (pipe, {"guidance": 3}, ValueError, "must be 1 or 2"),
        (pipe.transformer, {}, ValueError, "needs a diffusers pipeline"),
    ):
        with pytest.raises(kind, match=message):
            cp_kernels.parallelize(target, **{"guidance": 2} | options)
    assert not parallelism_of(pipe.transformer)


def _on_two_ranks():
    for case in (_guiders, _changes_between_calls, _wrappers, _refusals):
        case()


def test_guiders_faults_and_refusals():
    run_ranks(2, _on_two_ranks)


def _compiled():
    for name, is_in_place in (("SD3", False), ("Flux", True)):
        pipe, generate, _, stock = _pair(name)
        pipe.vae.decode = torch.compile(pipe.vae.decode, backend="eager", fullgraph=True)
        if is_in_place:
            pipe.transformer.compile(backend="eager", fullgraph=True)
        else:
            pipe.transformer = torch.compile(pipe.transformer, backend="eager", fullgraph=True)
        for options in ({}, NO_GUIDANCE.get(name, {"guidance_scale": 1.0})):
            assert_same(generate(**options), stock(**options))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(generate(), stock())


@pytest.mark.slow
def test_compiled():
    run_ranks(4, _compiled, timeout=900)


@pytest.mark.extended
@torch.no_grad()
def test_every_transformer_whose_batch_is_cut_treats_its_samples_apart():
    cut = []
    for name in catalog.TRANSFORMERS:
        model = catalog.build(name)
        inputs = catalog.inputs_for(name, model)
        first = next(iter(inputs.values()))
        if isinstance(first, torch.Tensor) and len(first) == 1:  # a second sample, unlike the first
            inputs = tree_map_only(torch.Tensor, _two_samples, inputs)
        first = next(iter(inputs.values()))
        halves = [half_of_batch(inputs, first, half) for half in (0, 1)] if torch.is_tensor(first) else [None]
        if halves[0] is not None:
            with in_fp32(name), flex_as_sdpa():
                try:
                    expected = tree_leaves(model(**inputs))[0]
                except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes one sample only
                    continue
                got = torch.cat([tree_leaves(model(**half))[0] for half in halves])
            assert_same({name: got}, {name: expected})
            cut.append(name)
    assert {"SD3Transformer2DModel", "CogVideoXTransformer3DModel", "LTXVideoTransformer3DModel"} < set(cut)


def _two_samples(x):
    return (
        torch.cat([x, x / 2 if x.is_floating_point() and x.ndim > 2 and x.std() > 0.5 else x])
        if x.shape[:1] == (1,)
        else x
    )
