"""Every entry of CONFIGS, compiled through the real launchers. One that overflows shared memory raises there."""

import pytest
import torch
import triton
from packaging.version import Version

from cp_kernels.blocks.triton.configs import CONFIGS, choose_configs, config_key
from tests.triton_attention.problems import Problem, band, documents, schedule_of
from tests.triton_support.compiler import compile_launches

TENSOR_CORES = {"sm_80": "HMMA", "sm_86": "HMMA", "sm_90": "HGMMA", "sm_100": "UTC.MMA", "gfx942": "v_mfma"}
# For each kind of entry, the call that asks the most of it.
CALLS = {
    "half": {"dtype": torch.bfloat16},
    "bias": {"dtype": torch.float16, "bias": torch.float32, "mask": torch.float32},
    "fp32": {"dtype": torch.float32, "bias": torch.float32, "mask": torch.float32},
}
# Registers are allocated anew by each release. Triton 3.5 spills up to 24 bytes in some entries.
CONFIGS_FIT_THIS_COMPILER = Version(triton.__version__) >= Version("3.7")
ENTRIES = [(target, *key[1:]) for target in TENSOR_CORES for key in CONFIGS if config_key(target, *key[1:]) == key]


def attend(length=100, **options):
    Problem.random(schedule_of(length, (length, documents(0, length))), device="cpu", **options).solve()


def test_every_entry_is_compiled_below():
    assert {config_key(*entry) for entry in ENTRIES} == CONFIGS.keys()


@pytest.mark.parametrize(("target", "kind", "size"), ENTRIES)
def test_an_entry_of_the_configurations(target, kind, size):
    launches = compile_launches(target, attend, dim=size, **CALLS[kind])
    configs = choose_configs(target, kind, size)
    tile_sizes = configs.forward.block_m, configs.query_gradient.block_m, configs.key_gradients.block_n
    for launch, config, tile_size in zip(launches, configs, tile_sizes, strict=True):
        assert not launch.count(r"\b(ATOM|RED)G?\.|_atomic_"), launch.name
        assert bool(launch.count("UTMALDG")) == config.descriptors, launch.name
        if kind == "fp32":
            assert not launch.count("[HG]MMA|xf32"), f"{launch.name} rounds to TF32"
        else:  # the newer instructions need 64 rows
            assert launch.count(TENSOR_CORES[target] if tile_size >= 64 else "HMMA|v_mfma"), launch.name
        if kind == "half" and target in ("sm_80", "sm_86"):
            assert launch.count(r"LDGSTS\S*\.128"), f"{launch.name} does not prefetch in whole vectors"
        if kind != "fp32" and size <= 128 and CONFIGS_FIT_THIS_COMPILER:
            assert launch.spilled_bytes == 0, launch.name


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind", "size"), [entry for entry in ENTRIES if entry[1] != "fp32"])
def test_an_entry_has_room_for_every_option(target, kind, size):
    dim = size if kind == "half" else size - 4  # not whole vectors, which also rules out descriptors
    options = CALLS[kind] | {"mask": torch.float32, "softcap": 30.0, "sinks": True, "heads": 2, "kv_heads": 1}
    launches = compile_launches(target, attend, dim=dim, **options)
    assert len(launches) == 3 and all(launch.count("[HG]MMA|v_mfma") for launch in launches)


def attend_at_many_lengths():
    for queries, keys, batch, heads in [(100, 100, 1, 1), (1, 1, 1, 1), (256, 16, 2, 16), (17, 333, 3, 3)]:
        schedule = schedule_of(queries, *[(keys, [band(0, queries, 0, keys)])] * min(batch, 2))
        Problem.random(schedule, batch=batch, heads=heads, dim=128, device="cpu", **CALLS["bias"]).solve()
    huge = torch.empty(2, 1 << 18, 64, 128, dtype=torch.float16, device="meta")  # strides that need 64 bits
    problem = Problem.random(
        schedule_of(1, (9, [band(0, 1, 0, 9)])), batch=2, heads=64, dim=128, device="meta", **CALLS["bias"]
    )
    problem.query = huge[:, :1]
    problem.solve()


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_new_length_compiles_nothing(target):
    launches = compile_launches(target, attend_at_many_lengths)
    assert len(launches) == 21 and len({launch.hash for launch in launches}) == 3
