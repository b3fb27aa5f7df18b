"""Every entry of CONFIGS, compiled through the real launchers. One that overflows shared memory raises there."""

import re
from itertools import product
from unittest import mock

import pytest
import torch
import triton
from packaging.version import Version

from cp_kernels.blocks.contract import Dropout, Sparsity
from cp_kernels.blocks.dropout import MULTIPLIERS
from cp_kernels.blocks.triton.configs import CONFIGS, DEFAULT, LOOK_AHEAD, Variant, choose_configs, config_key
from tests.marks import extended, sampled, slow
from tests.triton_attention.problems import Problem, band, documents, schedule_of
from tests.triton_support.compiler import compile_launches

TENSOR_CORES = {"sm_80": "HMMA", "sm_86": "HMMA", "sm_90": "HGMMA", "sm_100": "UTC.MMA", "gfx942": "v_mfma"}
# For each kind of entry, the call that asks the most of it.
CALLS = {
    "half": {"dtype": torch.bfloat16},
    "bias": {"dtype": torch.float16, "bias": torch.float32, "mask": torch.float32},
    "fp32": {"dtype": torch.float32, "bias": torch.float32, "mask": torch.float32},
}
DROPOUT = Dropout(0.1, 0)
EVERY_OPTION = {"mask": torch.float32, "softcap": 30.0, "sinks": True, "heads": 2, "kv_heads": 1, "dropout": DROPOUT}
HASH_MULTIPLIER = f"{MULTIPLIERS[1]:#x}|-{2**32 - MULTIPLIERS[1]:#x}"  # as an immediate, unsigned or signed
# Registers are allocated anew by each release. Triton 3.5 spills up to 24 bytes in some entries.
CONFIGS_FIT_THIS_COMPILER = Version(triton.__version__) >= Version("3.7")
# With Triton 3.9 these spill 8 and 40 bytes, and the plain look-ahead loops spill too.
SPILL_FROM_3_9 = [("sm_86", "half", 64), ("sm_100", "half", 64)]
ENTRIES = [(target, *key[1:]) for target in TENSOR_CORES for key in CONFIGS if config_key(target, *key[1:]) == key]
# The usual entry of each other target, and each other kind on Hopper.
IN_CI = [(target, "half", 128) for target in TENSOR_CORES if target != "sm_90"]
IN_CI += [("sm_90", "bias", 128), ("sm_90", "fp32", 128)]


def attend(length=100, loads_state=True, variant=DEFAULT, backward=True, device="cpu", **options):
    """Only the last step is launched. With state to load, each kernel has all of its code. Heads of 192 are MLA's."""
    schedule = schedule_of(length, *[(length, documents(0, length))] * (1 + loads_state))
    problem = Problem.random(schedule, device=device, value_dim=128 if options["dim"] == 192 else None, **options)
    with mock.patch.object(Problem, "steps", problem.steps[-1:]):
        (problem.solve if backward else problem.forward)(variant=variant)


def timeline(launch):
    """Hopper's SASS in order, a letter for each matrix instruction (h), wait for those (w), exponential (e), store to
    shared memory (s), and load or store of a spilled register (x)."""
    letters = {"HGMMA": "h", "WARPGROUP.DEPBAR": "w", "MUFU.EX2": "e", "STS": "s", "LDL": "x", "STL": "x"}
    return "".join(letters[name] for name in re.findall(rf"\b({'|'.join(letters)})\b", launch.assembly))


def expect_a_spill_from_3_9(request):
    """It covers only the assertions that follow."""
    is_new = Version(triton.__version__) >= Version("3.9")
    request.applymarker(pytest.mark.xfail(is_new, reason="the configurations were chosen for an earlier Triton"))


def test_every_entry_is_compiled_below():
    assert {config_key(*entry) for entry in ENTRIES} == CONFIGS.keys()


@pytest.mark.parametrize("loads_state", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("target", "kind", "size"), sampled(ENTRIES, [("sm_90", "half", 128)], IN_CI))
def test_an_entry_of_the_configurations(target, kind, size, loads_state, request):
    launches = compile_launches(target, attend, dim=size, loads_state=loads_state, **CALLS[kind])
    configs = choose_configs(target, kind, size)
    tile_sizes = configs.forward.block_m, configs.query_gradient.block_m, configs.key_gradients.block_n
    for launch, config, tile_size in zip(launches, configs, tile_sizes, strict=True):
        assert not launch.count(r"\b(ATOM|RED)G?\.|_atomic_"), launch.name
        assert bool(launch.count("UTMALDG")) == config.descriptors, launch.name
        if kind == "fp32":
            assert not launch.count("[HG]MMA|xf32"), f"{launch.name} rounds to TF32"
        else:  # the newer instructions need 64 rows
            assert launch.count(TENSOR_CORES[target] if tile_size >= 64 else "HMMA|v_mfma"), launch.name
        if target == "sm_90" and kind == "half":
            assert "hh" in timeline(launch), f"ptxas waits after each matrix instruction of {launch.name}"
        if kind == "half" and target in ("sm_80", "sm_86"):
            assert launch.count(r"LDGSTS\S*\.128"), f"{launch.name} does not prefetch in whole vectors"
    if kind != "fp32" and size <= 128 and CONFIGS_FIT_THIS_COMPILER:
        if (target, kind, size) in SPILL_FROM_3_9:
            expect_a_spill_from_3_9(request)
        assert not [(launch.name, launch.spilled_bytes) for launch in launches if launch.spilled_bytes]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind", "size"), ENTRIES)
def test_an_entry_has_room_for_every_option(target, kind, size):
    dim = size - 4 if kind == "bias" else size  # not whole vectors, which also rules out descriptors
    launches = attention_kernels(compile_launches(target, attend, dim=dim, **(CALLS[kind] | EVERY_OPTION)))
    assert len(launches) == 3 and all(kind == "fp32" or launch.count("[HG]MMA|v_mfma") for launch in launches)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind", "size"), [entry for entry in ENTRIES if entry[1] == "bias"])
def test_an_entry_has_room_for_a_bias_with_dropout(target, kind, size):
    launches = attention_kernels(compile_launches(target, attend, dim=size, dropout=DROPOUT, **CALLS[kind]))
    assert len(launches) == 3 and all(launch.count(HASH_MULTIPLIER) for launch in launches)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind", "size"), ENTRIES)
def test_an_entry_has_room_for_the_split(target, kind, size):
    options = {
        "length": 1024,
        "heads": 8,
        "kv_heads": 1,
        "device": "meta",
        "variant": Variant(split_key_gradients=True),
        **CALLS[kind],
    }
    key_gradients = compile_launches(target, attend, dim=size, **options)[2]
    assert key_gradients.grid[0] > 1024 // choose_configs(target, kind, size).key_gradients.block_n


def attention_kernels(launches):
    return [launch for launch in launches if launch.name.startswith("attention_")]


@pytest.mark.extended
def test_dropout_has_code_only_where_it_is_on():
    off, on = (compile_launches("sm_90", attend, dim=128, dropout=x, **CALLS["half"]) for x in (None, DROPOUT))
    assert off == attention_kernels(off)
    for without, launch in zip(off, attention_kernels(on), strict=True):
        assert launch.count(HASH_MULTIPLIER) and not without.count(HASH_MULTIPLIER), launch.name
        assert launch.count("UTMALDG") > without.count("UTMALDG"), f"{launch.name} does not prefetch its hashes"
        assert "hh" in timeline(launch), launch.name
        assert launch.spilled_bytes <= 32 or not CONFIGS_FIT_THIS_COMPILER, launch.name


def attend_with_many_seeds():
    for length, dropout in [(100, DROPOUT), (1, Dropout(1.0, 1, 1)), (256, Dropout(0.75, 2**63 - 1, 16))]:
        attend(length, dim=128, dropout=dropout, **CALLS["half"])


@pytest.mark.extended
def test_a_new_seed_or_rate_compiles_nothing():
    launches = compile_launches("sm_90", attend_with_many_seeds)
    assert len(launches) == 21 and len({launch.hash for launch in launches}) == 5  # two hash the queries and the keys


@pytest.mark.extended
def test_a_launch_that_carries_nothing_keeps_its_accumulator_in_registers():
    carrying, fresh = (
        compile_launches("sm_90", attend, dim=128, loads_state=loads, **CALLS["half"])[:2] for loads in (True, False)
    )
    # Before the first product. A thread's share of the accumulator takes 16 stores of 16 bytes.
    forward, query_gradient = (
        [timeline(launch).partition("h")[0].count("s") for launch in pair] for pair in zip(carrying, fresh, strict=True)
    )
    assert forward[0] >= 16 and forward[1] == 0
    assert query_gradient[1] < 16 <= query_gradient[0]  # out . dout changes its layout there
    assert all("hh" in timeline(launch) and not launch.spilled_bytes for launch in fresh)


def exponentials_beside_a_product(launch):
    """How many are issued after a matrix instruction and before the next wait, in the order of the code."""
    return sum(stretch.partition("h")[2].count("e") for stretch in timeline(launch).split("w"))


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
@pytest.mark.parametrize(("target", "kind", "size"), sampled(LOOK_AHEAD, in_extended=[("sm_90", "half", 128)]))
def test_the_look_ahead_loop_runs_the_softmax_beside_a_product(target, kind, size, options, request):
    variant = Variant(look_ahead=True)
    *_, forward = compile_launches(target, attend, dim=size, variant=variant, backward=False, **CALLS[kind], **options)
    config = choose_configs(target, kind, size, look_ahead=True, plain=not options).forward
    weights_a_thread = config.block_m * config.block_n // (32 * config.num_warps)
    assert exponentials_beside_a_product(forward) >= weights_a_thread  # a softcap has as many again
    if CONFIGS_FIT_THIS_COMPILER:
        if not options:
            expect_a_spill_from_3_9(request)
        loop = re.search("h.*e", timeline(forward))[0]
        assert "x" not in loop and forward.spilled_bytes <= 16


def test_the_plain_loop_does_not():
    [forward] = compile_launches("sm_90", attend, dim=128, backward=False, **CALLS["half"])
    assert forward.count("MUFU.EX2") and not exponentials_beside_a_product(forward)


@pytest.mark.extended
def test_split_key_gradients_fill_the_grid_without_atomics():
    options = {"length": 8192, "heads": 8, "kv_heads": 1, "dim": 128, "device": "meta", **CALLS["half"]}
    whole = compile_launches("sm_90", attend, **options)[2]
    split = compile_launches("sm_90", attend, variant=Variant(split_key_gradients=True), **options)[2]
    assert whole.grid[0] == 128 and split.grid[0] >= 2 * 132
    assert "hh" in timeline(split) and not split.count(r"\b(ATOM|RED)G?\.")
    if CONFIGS_FIT_THIS_COMPILER:
        assert "x" not in re.search("h.*h", timeline(split))[0]


def attend_to_chosen_blocks(size, partial, lengths=(300,)):
    for length in lengths:
        blocks, words = -(-length // size), size // 32
        states = torch.ones(1, 2, blocks, blocks, dtype=torch.int32 if partial else torch.uint8)
        patterns = torch.zeros(3, size, words, dtype=torch.int32) if partial else None
        attend(length, dim=128, heads=2, sparsity=Sparsity(states, patterns, size, size), **CALLS["half"])


@pytest.mark.parametrize(
    ("target", "size", "partial"),
    [
        *extended(("sm_90", 128, True)),
        *slow(("sm_90", 64, False)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in product(("sm_80", "sm_100", "gfx942"), (64, 128), [True])
        ),
    ],
)
def test_the_walk_over_chosen_blocks(target, size, partial):
    launches = compile_launches(target, attend_to_chosen_blocks, size, partial, (300, 1025))
    assert len(launches) == 12 and len({launch.hash for launch in launches}) == 4, "a new length compiles nothing"
    for launch in attention_kernels(launches):
        assert launch.count("[HG]MMA|v_mfma") and not launch.count(r"\b(ATOM|RED)G?\.|_atomic_"), launch.name
        if target == "sm_90":
            assert "hh" in timeline(launch), f"ptxas waits after each matrix instruction of {launch.name}"
            assert "x" not in re.search("h.*h", timeline(launch))[0] or not CONFIGS_FIT_THIS_COMPILER, launch.name
    if target == "sm_90":  # the tile of queries, and three stages of K and V
        assert launches[1].shared_bytes >= (size + 2 * 3 * 64) * 128 * 2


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


@pytest.mark.parametrize("target", [*extended("sm_90"), *slow("sm_80")])
def test_a_new_length_compiles_nothing(target):
    launches = compile_launches(target, attend_at_many_lengths)
    assert (
        len(launches) == 21 and len({launch.hash for launch in launches}) == 5
    )  # forward and dQ with and without state
