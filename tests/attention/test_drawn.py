"""Drawn calls on real ranks, against fp64. `make soak` draws many more."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.cases import Case, check_results, run_case
from tests.choices import Choice
from tests.ranks import make_mesh, run_ranks

WORLDS = (1, 2, 3, 4, 6)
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
    case = Case(
        length=length,
        kv_length=sometimes(st.integers(0, 70)) if inner is None else None,
        cu_seqlens=None if inner is None else (0, *sorted(inner), length),
        batch=draw(st.integers(1, 3)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_dim=draw(st.sampled_from([16, 1, 5, 8, 40])),
        value_dim=sometimes(st.sampled_from([3, 16, 24])),
        dtype=draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16])),
        layout=draw(st.sampled_from(["contiguous", "balanced", "cat", "shuffled", "asked"])),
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
@pytest.mark.parametrize("world", WORLDS)
def test_drawn_calls(world, pytestconfig):
    """Calls are drawn first and then run on one set of ranks, since starting ranks costs more than a call."""
    drawn, wanted = [], pytestconfig.getoption("drawn_calls") // len(WORLDS)

    @seed(world)
    @settings(max_examples=wanted, phases=[Phase.generate], database=None, suppress_health_check=list(HealthCheck))
    @given(calls(world))
    def collect(call):
        drawn.append(call)

    collect()
    assert len(drawn) == wanted
    by_rank = run_ranks(world, check_calls, world, drawn, timeout=300 + 2 * wanted)
    failures = [failure for some in by_rank for failure in some]
    assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures)
