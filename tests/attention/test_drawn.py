"""Drawn calls on real ranks, against fp64. `make soak` draws many more."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests import masks
from tests.cases import Case, check_results, run_case
from tests.choices import Choice
from tests.marks import all_extended_but
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording

WORLDS = (1, 2, 3, 4, 6)
LAYOUTS = ["contiguous", "balanced", "cat", "shuffled", "asked", "zigzag", "stripe", "permuted"]
KEY_MASKS = ["bool", "left_padding", "right_padding", "per_head", "additive", "additive_per_head", "lowest"]
# Triton's interpreter is slow, so it is drawn less often, and smaller. With a GPU it is off.
INTERPRETED = [] if torch.cuda.is_available() else ["triton"]


@st.composite
def calls(draw, world):
    def sometimes(strategy):
        return draw(st.one_of(st.none(), st.none(), strategy))

    length, kv_heads = draw(st.integers(0, 70)), draw(st.integers(1, 4))
    inner = sometimes(st.lists(st.integers(0, length), max_size=5))
    side = st.none() | st.integers(0, 30)
    keys = sometimes(st.integers(0, 70)) if inner is None else None
    case = Case(
        length=length,
        kv_length=keys,
        mask=draw(st.none() | masks.descriptions(length, length if keys is None else keys)),
        dropout=sometimes(st.sampled_from([0.1, 0.5])) or 0.0,
        cu_seqlens=None if inner is None else (0, *sorted(inner), length),
        batch=draw(st.integers(1, 3)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_dim=draw(st.sampled_from([16, 1, 5, 8, 40])),
        value_dim=sometimes(st.sampled_from([3, 16, 24])),
        dtype=draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16])),
        layout=draw(st.sampled_from(LAYOUTS)),
        strides=draw(st.sampled_from(["dense", "heads_first", "fused", "every_other", "unaligned", "broadcast"])),
        causal=draw(st.booleans()),
        window=sometimes(st.tuples(side, side)),
        key_mask=sometimes(st.sampled_from(KEY_MASKS)),
        bias=sometimes(st.tuples(st.booleans(), st.booleans())),
        scale=sometimes(st.sampled_from([0.05, 0.5])),
        softcap=sometimes(st.sampled_from([1.0, 30.0])),
        sinks=draw(st.booleans()),
        return_lse=draw(st.booleans()),
        training=draw(st.sampled_from([True] * 5 + [False])),
        block=draw(st.sampled_from(["auto"] * 50 + ["native"] * 50 + INTERPRETED)),
        ops=draw(st.sampled_from(["cpp"] * 70 + ["torch"] * 30 + INTERPRETED)),
        schedule=draw(st.sampled_from(["auto", "ring", "staged"])),
        seed=draw(st.integers(0, 2**16)),
    )
    if "triton" in (case.block, case.ops):
        case = case.but(batch=1, heads=case.heads // kv_heads, kv_heads=1)
    ring = draw(st.sampled_from([ring for ring in range(1, world + 1) if world % ring == 0]))
    return ring, draw(st.none() | st.builds(Choice, *[st.integers(1, 4)] * 5)), case


def draw_first(strategy, wanted, salt):
    """Calls are drawn first and then run on one set of ranks, since starting ranks costs more than a call."""
    drawn = []

    @seed(salt)
    @settings(max_examples=wanted, phases=[Phase.generate], database=None, suppress_health_check=list(HealthCheck))
    @given(strategy)
    def collect(call):
        drawn.append(call)

    collect()
    assert len(drawn) == wanted
    return drawn


def check_calls(world, drawn):
    torch.use_deterministic_algorithms(True)  # memory that nothing wrote is then NaN
    meshes = {ring: make_mesh(ring, world // ring) for ring in sorted({ring for ring, _, _ in drawn})}
    failures = []
    for index, (ring, choice, case) in enumerate(drawn):
        with choice.forced() if choice else nullcontext():
            results = run_case(case, meshes[ring])
        if index % world == torch.distributed.get_rank():  # the results are gathered, so the ranks take turns
            try:
                check_results(case, meshes[ring], results)
            except AssertionError as failure:
                failures.append(f"{failure}, {choice}")
    return failures


@pytest.mark.timeout(0)
@pytest.mark.parametrize("world", all_extended_but(WORLDS, 1, 2))
def test_drawn_calls(world, pytestconfig):
    wanted = pytestconfig.getoption("drawn_calls") // len(WORLDS)
    drawn = draw_first(calls(world), wanted, world)
    by_rank = run_ranks(world, check_calls, world, drawn, timeout=300 + 2 * wanted)
    failures = [failure for some in by_rank for failure in some]
    assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures)


# What one rank changes in a call, and the field that the error must name.
CHANGES = {
    "batch": lambda case: case.but(batch=case.batch + 1),
    "heads": lambda case: case.but(heads=2 * case.heads),
    "head_dim": lambda case: case.but(head_dim=case.head_dim + 1),
    "value's head_dim": lambda case: case.but(value_dim=50),
    "dtype": lambda case: case.but(dtype=torch.float16 if case.dtype == torch.bfloat16 else torch.bfloat16),
    "causal or window": lambda case: case.but(window=(31, None)),
    "cu_seqlens": lambda case: case.but(cu_seqlens=(0, 0, *(case.cu_seqlens or (0, case.length)))),
    "mask": lambda case: case.but(mask=("|", masks.CAUSAL, case.mask or masks.CAUSAL)),
    "dropout": lambda case: case.but(dropout=0.2),
    "key_mask": lambda case: case.but(key_mask=None if case.key_mask else "bool"),
    "bias": lambda case: case.but(bias=None if case.bias else (False, False)),
    "scale": lambda case: case.but(scale=0.7),
    "softcap": lambda case: case.but(softcap=5.0),
    "sinks": lambda case: case.but(sinks=not case.sinks),
    "return_lse": lambda case: case.but(return_lse=not case.return_lse),
    "gradients are needed": lambda case: case.but(training=not case.training),
    "block": lambda case: case.but(block="native" if case.block == "auto" else "auto"),
    "ops": lambda case: case.but(ops="cpp" if case.ops == "torch" else "torch"),
    "schedule": lambda case: case.but(schedule="ring" if case.schedule == "auto" else "auto"),
    "sharding": lambda case: case.but(layout="asked" if case.layout != "asked" else "cat"),
}


def check_differences(world, drawn):
    meshes = {ring: make_mesh(ring, world // ring) for ring in sorted({ring for (ring, _, _), _, _ in drawn})}
    for (ring, _, case), field, odd_rank in drawn:
        case = case.but(kv_length=None, mask=None) if field == "cu_seqlens" else case
        odd = CHANGES[field](case)
        if field != "sharding" and case.layout == "balanced":  # which follows the mask
            case, odd = case.but(layout="cat"), odd.but(layout="cat")
        with recording() as traffic, pytest.raises(ValueError, match=rf"disagree on .*{field}.*\[{odd_rank}\]"):
            run_case(odd if torch.distributed.get_rank() == odd_rank else case, meshes[ring])
        assert traffic == [], case
    for mesh in meshes.values():
        check_results(Case(), mesh, run_case(Case(), mesh))


@pytest.mark.timeout(0)
@pytest.mark.parametrize("world", [2, 4])
def test_a_drawn_field_that_differs_on_one_rank_is_named_on_all(world, pytestconfig):
    wanted = pytestconfig.getoption("drawn_calls") // 2
    differences = st.tuples(calls(world), st.sampled_from(sorted(CHANGES)), st.integers(0, world - 1))
    run_ranks(world, check_differences, world, draw_first(differences, wanted, world), timeout=300 + wanted)
