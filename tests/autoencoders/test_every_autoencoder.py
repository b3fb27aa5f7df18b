"""Each of the installed diffusers' autoencoders: exact in both directions, with gradients, and really split."""

import pytest
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.autoencoders.catalog import AUTOENCODERS, NAMES, build, inputs_for
from tests.autoencoders.compare import train_once, work_of
from tests.diffusers_models.compare import assert_same
from tests.flex import flex_as_sdpa
from tests.marks import extended
from tests.ranks import run_ranks

ROWS, COLUMNS = 7, 2  # of latents, on 3 ranks

# Part of their work is on whole tensors. They are transformers, or hold one.
PARTLY_SPLIT = {
    "AutoencoderKLMiniMaxH3",
    "AutoencoderKLMiniMaxH3Image",
    "AutoencoderKLPH3Image",
    "AutoencoderRAE",
    "LTX2VideoDiffusionDecoderModel",
    "RFD4ProteinaAutoencoder",
}
WITH_GATHERS = {
    "AutoencoderKLKVAEVideo",
    "AutoencoderKLMiniMaxH3Audio",
    "AutoencoderRAE",
    "AutoencoderSAME",
    "Kandinsky6SRVAE",
    "LTX2VideoDiffusionDecoderModel",
    "RFD4ProteinaAutoencoder",
}

SOME = ["AutoencoderKL", "AutoencoderKLWan 2.2"]
COMMON = [f"Autoencoder{name}" for name in ("DC", "KLCogVideoX", "KLFlux2", "KLHunyuanVideo", "KLQwenImage", "KLWan")]
COMMON += ["AutoencoderKLLTXVideo with noise", "AutoencoderOobleck", "AutoencoderRAE", "VQModel"]
OTHERS = [name for name in NAMES if name not in SOME + COMMON]


def _run(name, model):
    """Return, for each method, its outputs and gradients, and its work."""
    calls = {method: inputs for method in ("encode", "decode") if (inputs := inputs_for(name, method, ROWS, COLUMNS))}
    return {
        method: (train_once(model, method, inputs), work_of(getattr(model, method), *inputs))
        for method, inputs in calls.items()
    }


def _split(names):
    outcomes = {}
    for name in names:
        model, gathers = cp_kernels.parallelize(build(name)), []
        parallelism_of(model).domain.on_gather = gathers.append
        results = _run(name, model)
        sums = [x.double().sum().item() for tensors, _ in results.values() for x in tensors.values()]
        works = {method: work for method, (_, work) in results.items()}
        outcomes[name] = results if dist.get_rank() == 0 else None, sums, works, gathers
    return outcomes


@pytest.mark.parametrize(
    "names",
    [SOME, *extended(COMMON), *(pytest.param(OTHERS[start::2], marks=pytest.mark.slow) for start in (0, 1))],
    ids=["some", "common", "even", "odd"],
)
def test_outputs_and_gradients_are_exact_and_the_work_is_split(names, subtests):
    names = [name for name in names if name in NAMES]
    by_rank = run_ranks(3, _split, names, timeout=900)
    for name in names:
        with subtests.test(name):
            results, sums, works, gathers = zip(*(outcomes[name] for outcomes in by_rank), strict=True)
            assert sums[0] == sums[1] == sums[2]
            assert bool(gathers[0]) == (name in WITH_GATHERS), gathers[0]
            with flex_as_sdpa():
                stock = _run(name, build(name))
            for method, (expected, whole_work) in stock.items():
                assert_same(results[0][method][0], expected)
                share = max(each[method] for each in works) / whole_work
                assert share <= (1 if name in PARTLY_SPLIT else 0.45), method  # 3 of the 7 rows are 0.43


def test_the_catalog_has_every_autoencoder():
    assert set(AUTOENCODERS) <= set(NAMES)
