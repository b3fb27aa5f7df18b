"""What a profile changes in `auto`, what it leaves alone, and ranks whose profiles differ."""

import logging
import os
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.blocks import registry, vendor
from cp_kernels.blocks.triton.kernel import VARIANTS
from cp_kernels.diagnostics import problem
from cp_kernels.parallel import network
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.degrees import default_degrees
from cp_kernels.plan import hardware
from cp_kernels.profile import active
from cp_kernels.profile.records import Link, Machine
from cp_kernels.runtime import call
from tests.blocks.stand_ins import on_machine
from tests.cases import EVERYTHING, Case, check_case
from tests.choices import preparing_anew
from tests.diagnostics.profiles import CPU, FLASH, PLAIN, SHAPE, in_environment, made
from tests.drift import run_cases
from tests.ranks import make_mesh, run_ranks

GPU = torch.device("cuda", 0)
MEASURED = Case(length=32)  # as SHAPE
OTHERS = [
    MEASURED.but(**change)
    for change in (
        {"dtype": torch.bfloat16},
        {"head_dim": 8},
        {"value_dim": 8},
        {"causal": True},
        {"cu_seqlens": (0, 5, 32)},
        {"bias": (False, False)},
        {"training": False},
    )
]
STAGED = made(4, meshes=[(4, 1, "staged"), (2, 2, "ring")])


@contextmanager
def taken():
    """The names of the kernels that calls take."""
    names, logger, handler = set(), logging.getLogger("cp_kernels"), logging.Handler()
    handler.emit = lambda record: names.add(record.block) if hasattr(record, "block") else None
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield names
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def kernel_of(case, mesh=None):
    with taken() as names:
        check_case(case, mesh)
    return names.pop()


def schedule_of(case, mesh):
    with preparing_anew(), mock.patch.object(call, "choose_staging", side_effect=call.choose_staging) as choose:
        check_case(case, mesh)
    (schedule,) = {each.args[0] for each in choose.call_args_list}  # forward and backward alike
    return schedule


def test_auto_takes_the_ranked_kernel_for_such_calls_only():
    with in_environment(made()):
        assert kernel_of(MEASURED) == kernel_of(MEASURED.but(length=7, heads=3)) == PLAIN
        assert {kernel_of(case) for case in OTHERS} == {FLASH}
    assert kernel_of(MEASURED) == FLASH


@pytest.mark.parametrize(
    "kind",
    [{}, {"causal": True}, {"causal": True, "window": 5}, {"documents": 1}, {"padding": True}, {"training": False}],
    ids=str,
)
def test_every_shape_that_can_be_tuned_is_recognised(kind):
    shape = SHAPE._replace(**kind)
    with in_environment(made(shape=shape)), taken() as names:
        problem.caller(shape, Grid(), CPU)()
    assert names == {PLAIN}


def test_a_profile_cannot_force_a_kernel_that_does_not_suit():
    with in_environment(made(blocks=("cudnn", "triton", "withdrawn", PLAIN))), pytest.warns(match="lacks.*withdrawn"):
        assert kernel_of(MEASURED) == PLAIN


def test_a_profile_from_other_hardware_is_ignored_with_one_warning():
    with in_environment(made(devices=("NVIDIA B200",))) as path, pytest.warns(RuntimeWarning) as caught:
        assert kernel_of(MEASURED) == kernel_of(MEASURED) == FLASH
    assert len(caught) == 1 and f"{path}, a profile from other hardware (NVIDIA B200)" in str(caught[0].message)


@pytest.fixture
def hopper():
    with (
        on_machine(),
        mock.patch.object(vendor, "why_torch_declines", return_value=None),
        mock.patch("cp_kernels.blocks.flash.libraries.Package.why_not", return_value="not installed"),
        mock.patch.object(type(VARIANTS[0]), "why_not", return_value=None),
    ):
        yield


def test_the_order_and_the_variants_on_a_gpu(hopper):
    shape, variant = SHAPE._replace(dtype="bfloat16"), VARIANTS[-1]
    request = registry.request_of(shape, GPU)
    profile = made(shape=shape, blocks=("flash (flash-attn 3)", "flash (torch)", variant.name, "cudnn"))
    assert set(VARIANTS) < set(registry.contenders(request))
    with warnings.catch_warnings(action="error"):
        assert registry.choose("auto", request).kernel.name == "cudnn"
        assert registry.choose("auto", request, profile).kernel.name == "flash (torch)"  # the first is not installed
        assert registry.choose("auto", request._replace(sdpa_flags=(True, False, True)), profile).kernel is variant
        assert registry.choose("triton", request, profile).kernel is variant
        assert registry.choose("cudnn", request, profile).kernel.name == "cudnn"
        assert registry.choose("triton", request._replace(head_dim=64), profile).kernel is VARIANTS[0]


@pytest.mark.parametrize("fact", ["causal", "window", "documents", "bias", "softcap"])
def test_fp32_leaves_triton_for_what_no_vendor_takes(fact, hopper):
    request = registry.request_of(SHAPE, GPU)._replace(**{fact: True})
    assert registry.choose("auto", request).kernel.name == ("triton" if fact == "softcap" else "native (efficient)")


def check_the_schedule():
    with in_environment(STAGED):
        ring, both = make_mesh(4, 1), make_mesh(2, 2)
        assert (schedule_of(MEASURED, ring), schedule_of(MEASURED.but(length=35), both)) == ("staged", "ring")
        assert schedule_of(MEASURED.but(schedule="ring"), ring) == "ring"
        sizes = [MEASURED.but(**change) for change in ({"length": 64}, {"kv_length": 3}, {"batch": 1}, {"kv_heads": 2})]
        assert {schedule_of(case, ring) for case in (*OTHERS, *sizes, EVERYTHING)} == {"auto"}


def check_the_rates():
    def planned(profile):
        with in_environment(profile):
            return network.connect(Grid.of(make_mesh(2, 2)), CPU)[2:]

    computing = hardware.CPU._replace(fp32_flop_rate=3e9, memory_rate=5e9)
    assert planned(STAGED)[0] == computing._replace(ring_rate=7e9, ulysses_rate=9e9, latency=2e-5)
    assert planned(made(machine=Machine(STAGED.machine.devices, "nccl", 4, 4))) == (computing, None)
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):  # the ring now crosses nodes, which was not measured
        assert planned(STAGED) == (computing._replace(ulysses_rate=9e9, latency=2e-5), None)
        assert planned(made(links=(*STAGED.links, Link("ring", True, 1e9, 1e-3))))[0].ring_rate == 1e9


def check_the_degrees():
    assert default_degrees(4, 4, 4, 4) == (1, 4)
    with in_environment(STAGED):
        assert default_degrees(4, 4, 4, 4) == (4, 1)
        assert default_degrees(4, 8, 8, 4) == (1, 4)
        assert default_degrees(4, 4, 4, 2) == (2, 2)


def check_one_rank_on_other_hardware():
    name = "another CPU" if dist.get_rank() == 2 else STAGED.machine.devices[0]
    with in_environment(STAGED), mock.patch.object(active, "device_name", return_value=name):
        assert schedule_of(MEASURED, make_mesh(4, 1)) == "auto"
        assert default_degrees(4, 4, 4, 4) == (1, 4)


def check_different_profiles():
    x = torch.ones(2, 8, 4, 16)
    for odd_one in (None, made(4, meshes=[(4, 1, "ring")]), "{}"):
        mesh = make_mesh(4, 1)
        sharded = partial(cp_kernels.attention, x, x, x, sharding=cp_kernels.Sharding.contiguous(32, mesh))
        with in_environment(odd_one if dist.get_rank() == 1 else STAGED):
            for attempt in (
                sharded,
                partial(cp_kernels.attention, x, x, x, mesh=mesh),
                partial(default_degrees, *[4] * 4),
            ):
                with pytest.raises(ValueError, match="CP_KERNELS_PROFILE"):
                    attempt()
            if odd_one != "{}":
                with (
                    mock.patch.dict(os.environ, CP_KERNELS_CHECK="0"),
                    pytest.raises(ValueError, match="disagree on CP"),
                ):
                    sharded()
        check_case(MEASURED, mesh)


def check_a_compiled_call():
    with in_environment(STAGED):
        mesh, compiled = make_mesh(4, 1), torch.compile(cp_kernels.attention, fullgraph=True, backend="aot_eager")
        with (
            preparing_anew(),
            mock.patch.object(call, "choose_staging", side_effect=call.choose_staging) as choose,
            taken() as names,
        ):
            check_case(MEASURED, mesh, compiled)
    assert names == {PLAIN} and {each.args[0] for each in choose.call_args_list} == {"staged"}


@pytest.mark.extended
def test_on_four_ranks():
    run_cases(
        4,
        check_the_schedule,
        check_the_rates,
        check_the_degrees,
        check_one_rank_on_other_hardware,
        check_different_profiles,
    )


@pytest.mark.slow
def test_under_the_compiler():
    run_ranks(4, check_a_compiled_call)
