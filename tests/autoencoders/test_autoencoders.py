"""`parallelize(vae)` in users' scripts: any height, slicing, tiles, training, and its share of work and memory."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from bench.meter import Meter
from cp_kernels.integrations.diffusers import tiles
from cp_kernels.model.state import parallelism_of
from tests.autoencoders.catalog import ENTRIES, NAMES, build, inputs_for
from tests.autoencoders.compare import outputs_of, train_once, work_of
from tests.diffusers_models import catalog
from tests.diffusers_models.compare import assert_same
from tests.marks import extended
from tests.ranks import make_mesh, run_ranks

KL, WAN, COG, NOISY = "AutoencoderKL", "AutoencoderKLWan", "AutoencoderKLCogVideoX", "AutoencoderKLLTXVideo with noise"
EIGHT = [KL, WAN, COG] + [
    f"Autoencoder{name}" for name in ("KLQwenImage", "KLHunyuanVideo", "KLLTXVideo", "KLFlux2", "DC")
]


def _pair(name, **options):
    return cp_kernels.parallelize(build(name), **options), build(name)


@torch.no_grad()
def _assert_codes_alike(models, method, inputs):
    assert_same(*(outputs_of(model, method, inputs) for model in models))


def _any_height():
    models = _pair(KL, mesh=make_mesh(2, 2))
    for rows in (1, 3, 6):
        _assert_codes_alike(models, "decode", inputs_for(KL, "decode", rows))
    for rows in (9, 43):  # of pixels, which the strides do not divide
        assert_same(*(train_once(model, "encode", (torch.ones(1, 3, rows, 16).cumsum(2).sin(),)) for model in models))
    for model in models:
        model.enable_slicing()
    _assert_codes_alike(models, "decode", inputs_for(KL, "decode", 5, batch=2))
    models = _pair("AutoencoderKLWan 2.2", ulysses=4)
    for method in ("encode", "decode"):
        _assert_codes_alike(models, method, inputs_for("AutoencoderKLWan 2.2", method, 1, 1))


@pytest.mark.extended
def test_any_height_on_any_mesh():
    run_ranks(4, _any_height)


def _training():
    def steps(model):
        model.train().enable_gradient_checkpointing()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), inputs_for(KL, "encode", 3, 2)[0]
        torch.manual_seed(4)
        for _ in range(2):
            posterior = model.encode(x).latent_dist
            loss = (model.decode(posterior.sample()).sample - x).square().mean() + 0.01 * posterior.kl().mean()
            (loss + model(x, sample_posterior=True).sample.abs().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()) | {"the next draw": torch.rand(1)}

    model, twin = _pair(KL)
    assert_same(steps(model), steps(twin))
    return model, twin


def _in_scripts():
    (model, twin), rank, (z,) = _training(), dist.get_rank(), inputs_for(KL, "decode", 5)
    _assert_codes_alike((copy.deepcopy(model), twin), "decode", (z,))
    with pytest.raises(ValueError, match=r"disagree on the values of args\[0\]"):
        model.decode(z + rank)
    model.use_tiling = bool(rank)
    with pytest.raises(ValueError, match="disagree on use_tiling"):
        model.decode(z)
    model.use_tiling = False

    seen = []
    for each in (model, twin):
        each.decoder.mid_block.register_forward_hook(lambda _, __, y: seen.append(y) or y.roll(1, 2))
    _assert_codes_alike((model, twin), "decode", (z,))
    assert_same(seen[0] + 0, seen[1])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        got, rounded = model.decode(z).sample, twin.decode(z).sample
    right = twin.decode(z).sample
    assert got.dtype == rounded.dtype and (got - right).norm() < 2 * (rounded - right).norm()
    logged = build(KL)
    stock_decode = logged.decode

    def decode(z):
        output = stock_decode(z)
        seen.extend([output.sample.max().item()] if rank == 0 else [])
        return output

    logged.decode = decode
    _assert_codes_alike((cp_kernels.parallelize(logged), build(KL)), "decode", (z,))
    wrapper = cp_kernels.parallelize(torch.nn.ModuleList([build(KL), catalog.build("SD3Transformer2DModel")]))
    assert not parallelism_of(wrapper[0]) and parallelism_of(wrapper[1])
    if rank == 0:
        with cp_kernels.unsharded(model):
            _assert_codes_alike((model, twin), "decode", (z,))
        assert not {"decode", "encode", "tiled_decode"} & set(vars(cp_kernels.unparallelize(model)))
        _assert_codes_alike((model, twin), "decode", (z,))


def test_training_hooks_and_refusals():
    run_ranks(2, _in_scripts)


def _tile(model, ratio, size=4):
    """Tiles of `size` x `size` latents, which overlap by a quarter."""
    model.enable_tiling()
    for name, value in vars(model).items():
        if name.startswith("tile_") and "frames" not in name and isinstance(value, int | float):
            latents = size // 4 if "overlap" in name else 3 * size // 4 if "stride" in name else size
            setattr(model, name, 0.25 if "factor" in name else latents * (1 if "latent" in name else ratio))
    return model


def _dealt_tiles(models, method, inputs):
    """Compare the results, and return how many of its calls of the encoder or decoder ran on one rank each."""
    with patch.object(tiles.Exchange, "add", autospec=True, side_effect=tiles.Exchange.add) as add:
        _assert_codes_alike(models, method, inputs)
    return add.call_count


NOT_DEALT = [(NOISY, "decode"), ("AutoencoderKLWan 2.2", "encode")]  # it draws noise; its tiles are twice as large


def _tiles(names, methods):
    for name in names:
        models = [_tile(model, ENTRIES[name].ratio) for model in _pair(name)]
        for method in methods:
            inputs = inputs_for(name, method, 11, 6)
            assert bool(_dealt_tiles(models, method, inputs)) == ((name, method) not in NOT_DEALT), name
            with torch.inference_mode():
                share = work_of(getattr(models[0], method), *inputs) / work_of(getattr(models[1], method), *inputs)
            assert 0.4 < share < 0.6, (name, share)


def _tiles_that_are_not_dealt():
    _tiles([KL], ["encode", "decode"])
    models, inputs, calls = [_tile(model, 8) for model in _pair(KL)], inputs_for(KL, "decode", 6, 6), []
    assert_same(*(train_once(model, "decode", inputs) for model in models))
    if dist.get_rank() == 0:
        models[0].decoder.conv_in.register_forward_hook(lambda *_: calls.append(1))
    assert not _dealt_tiles(models, "decode", inputs) and len(calls) == 4 * (dist.get_rank() == 0)


def test_tiles_are_dealt_unless_gradients_or_hooks_need_them_all():
    run_ranks(2, _tiles_that_are_not_dealt)


TILED = [*EIGHT[1:], "AutoencoderKLWan 2.2"]
TILED += [f"AutoencoderKL{name}" for name in ("HunyuanVideo15", "KVAE", "LTX2Video", "Magvit", "Mochi")]


@pytest.mark.parametrize(
    ("names", "methods"),
    [*extended(([WAN, COG, NOISY], ["decode"])), pytest.param(TILED, ["encode", "decode"], marks=pytest.mark.slow)],
)
def test_tiles_of_videos(names, methods):
    run_ranks(2, _tiles, [name for name in names if name in NAMES], methods, timeout=900)


STOCK_TILED_ENCODE_FAILS = ("AutoencoderKLHunyuanImage", "AutoencoderKLHunyuanImageRefiner", "AutoencoderVidTok")


def _other_tiles(names):
    for name in names:
        models = _pair(name)
        for model in models if name != "AutoencoderKLAllegro" else ():  # whose tiles are set already
            _tile(model, ENTRIES[name].ratio, size=8)
        for method in ("encode", "decode"):
            inputs = inputs_for(name, method, 14, 8)
            if inputs and not (method == "encode" and name in STOCK_TILED_ENCODE_FAILS):
                _assert_codes_alike(models, method, inputs)


@pytest.mark.slow
def test_every_other_tiled_method_is_exact():
    others = [name for name in NAMES if name not in (KL, NOISY, *TILED)]
    names = [name for name in others if any("tile" in each for each in dir(type(build(name))))]
    run_ranks(2, _other_tiles, names, timeout=900)


# The result is whole on every rank. With the catalog's 8 channels it would be LTX's largest tensor; a real one has 128.
WIDER = {"AutoencoderKLLTXVideo": {f"{part}block_out_channels": (64, 16, 16, 16) for part in ("", "decoder_")}}


def _costs(model, method, inputs):
    work = work_of(getattr(model, method), *inputs)  # a first call also compares the weights
    with torch.no_grad(), Meter() as meter:
        getattr(model, method)(*inputs)
    return work, meter.peak_bytes


def _costs_at_512_rows(names, method, parallel):
    models = {name: build(name, **WIDER.get(name, {})) for name in names}
    for model in models.values() if parallel else ():
        cp_kernels.parallelize(model)
    return {
        name: _costs(model, method, inputs_for(name, method, 512 // ENTRIES[name].ratio, 32 // ENTRIES[name].ratio))
        for name, model in models.items()
    }


@pytest.mark.parametrize(
    ("names", "method"),
    [([KL], "decode"), *extended((EIGHT[1:], "decode")), pytest.param(EIGHT, "encode", marks=pytest.mark.slow)],
)
def test_each_of_four_ranks_has_a_share_of_the_work_and_of_the_memory(names, method):
    by_rank = run_ranks(4, _costs_at_512_rows, names, method, parallel=True)
    for name, (work, peak) in _costs_at_512_rows(names, method, parallel=False).items():
        works, peaks = zip(*(costs[name] for costs in by_rank), strict=True)
        assert 0.24 < max(works) / work <= 0.35 and max(peaks) / peak <= 0.45, name


def _compiled():
    def pair():
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
        twin = build(KL, **blocks, block_out_channels=(8, 8), mid_block_add_attention=False)
        return cp_kernels.parallelize(copy.deepcopy(twin)), twin

    model, twin = pair()
    model.decode = torch.compile(model.decode, backend="aot_eager", fullgraph=True)
    model.encoder.compile(backend="eager", fullgraph=True)
    for rows in (4, 5):
        _assert_codes_alike((model, twin), "decode", inputs_for(KL, "decode", rows))
    assert_same(*(train_once(each, "encode", inputs_for(KL, "encode", 1, 1)) for each in (model, twin)))

    for is_whole_method in (False, True):
        torch.compiler.reset()
        model, twin = (_tile(each, ratio=2) for each in pair())
        model.decode = torch.compile(model.decode, backend="eager", fullgraph=True) if is_whole_method else model.decode
        model.decoder.compile(backend="eager")
        assert bool(_dealt_tiles((model, twin), "decode", inputs_for(KL, "decode", 9, 2))) != is_whole_method


@pytest.mark.slow
def test_compiled():
    run_ranks(2, _compiled, timeout=900)
