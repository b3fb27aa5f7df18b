"""Every block kernel against fp64, alone and through the whole distributed path. GPU vendors are stood in for."""

from unittest import mock

import pytest
import torch

from cp_kernels.blocks import chunked, cudnn, registry, vendor
from cp_kernels.blocks.aten import cpu_flash, efficient
from cp_kernels.blocks.contract import Keys, Merged, Scoring
from cp_kernels.blocks.flash import kernel as flash
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.ops import select_ops
from cp_kernels.ops.contract import FusedOps
from cp_kernels.plan.block import tight
from cp_kernels.runtime import programs
from tests import cases
from tests.blocks import stand_ins, suite
from tests.cases import Case, check_case
from tests.choices import preparing_anew
from tests.marks import extended, sampled
from tests.ranks import make_mesh, run_ranks

CPU = torch.device("cpu")


def check_stand_in(ring, ulysses, name, schedule):
    mesh, block = make_mesh(ring, ulysses), stand_ins.block_name(name)
    some_cases = [*suite.CONTRACT, *suite.FLASH_ONLY_SOFTCAP]
    if name.startswith("flash-attn") and ring > 1:  # they differ from torch's flash only in how they are called
        some_cases = [*cases.KEY_MASKS, *suite.FLASH_ONLY_SOFTCAP]
    with stand_ins.standing_in(name) as calls:
        for index, case in enumerate(some_cases):
            case = case.but(block=block, schedule=schedule, dtype=(torch.float16, torch.bfloat16)[index % 2])
            suite.check_or_refused(case, mesh, has_softcap=block == "native" or name.startswith("flash-attn"))
    assert {call.backward for call in calls} == {False, True}, f"{name} did not run both ways"


@pytest.mark.parametrize("name", stand_ins.NAMES)
def test_adapter_on_one_device(name):
    run_ranks(1, check_stand_in, 1, 1, name, None)


@pytest.mark.parametrize("name", sampled(stand_ins.NAMES, ["cudnn"], ["flash-attn 4.0.0b43"]))
def test_adapter_on_a_mesh(name):
    run_ranks(4, check_stand_in, 2, 2, name, None)


@pytest.mark.parametrize("name", sampled(stand_ins.NAMES, [], ["torch flash", "flash-attn 3 in 2.8.4"]))
def test_adapter_in_stages(name):
    run_ranks(3, check_stand_in, 3, 1, name, "staged")


def test_plain_torch_block():
    with mock.patch.dict(registry.FAMILIES, native=(chunked.KERNEL,)):
        programs.forget()
        for case in [*cases.ALL, *cases.DROPOUT, *suite.LARGE[:3]]:
            check_case(case)
    programs.forget()


def check_triton(ring, ulysses, some_cases):
    mesh = make_mesh(ring, ulysses)
    for case in some_cases:
        check_case(case.but(block="triton"), mesh)


def fewer_programs(case):
    """The interpreter's time goes by the number of programs: one for each batch entry and head."""
    has_own_heads = case.heads != 4 or case.kv_heads
    return case.but(batch=min(case.batch, 2 if case.key_mask else 1), heads=case.heads if has_own_heads else 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles here; test_gpu.py covers it")
@pytest.mark.parametrize(
    ("ring", "ulysses", "some_cases"),
    [
        (3, 1, [cases.POSITIONS[1], cases.POSITIONS[-1], cases.KEY_MASKS[7], cases.SCORES[7], cases.LENGTHS[3]]),
        (2, 2, [cases.EVERYTHING.but(heads=3, kv_heads=1, dtype=torch.bfloat16), cases.POSITIONS[5]]),
        (
            3,
            1,
            [case.but(schedule="staged") for case in (cases.POSITIONS[1], cases.EVERYTHING.but(heads=2, kv_heads=1))],
        ),
        *extended((1, 1, cases.ALL)),
        pytest.param(3, 1, cases.ALL, marks=pytest.mark.slow),
        pytest.param(3, 1, [case.but(schedule="staged") for case in cases.ALL], marks=pytest.mark.slow),
        pytest.param(2, 2, cases.ALL, marks=pytest.mark.slow),
    ],
)
def test_triton_in_the_interpreter(ring, ulysses, some_cases):
    run_ranks(ring * ulysses, check_triton, ring, ulysses, list(map(fewer_programs, some_cases)), timeout=580)


def check_cudnn_needs_the_stride_fix():
    case = Case(block="cudnn", dtype=torch.bfloat16, strides="heads_first", causal=True, layout="balanced")
    with stand_ins.standing_in("cudnn"):
        check_case(case)
        unfixed = mock.patch.object(FusedOps, "dense", lambda self, *tensors: tensors)
        with preparing_anew(), unfixed, pytest.raises(AssertionError, match="out and dout must have the same strides"):
            check_case(case)


def test_cudnn_fails_without_the_stride_fix():
    run_ranks(1, check_cudnn_needs_the_stride_fix)


@pytest.mark.parametrize("kernel", [cudnn.KERNEL, efficient.KERNEL, flash.KERNELS[-1]], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("keys", "lower", "upper"), [(50, -99, 99), (40, -99, 0), (50, 0, 10)])
def test_aten_accepts_the_calls_on_meta_tensors(kernel, masked, keys, lower, upper):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    query, key, value, ops = empty(2, 40, 4, 60), empty(2, keys, 2, 60), empty(2, keys, 2, 36), select_ops("torch", CPU)
    mask = empty(2, 1, keys, dtype=torch.bool) if masked else None
    inputs = BlockInputs.of(query, Keys(key, value, mask), tight(0, 40, 0, keys, lower, upper), Scoring(0.1))
    out, lse = kernel.forward(inputs, ops)
    assert (out.shape, lse.shape, lse.dtype) == ((2, 40, 4, 36), (2, 4, 40), torch.float32)
    for version in (91002, 92000):  # the first pads the block
        with stand_ins.on_machine(cudnn_version=version):
            gradients = kernel.backward(inputs, Merged(out, out, lse), ops)
        assert [x.shape for x in gradients] == [query.shape, key.shape, value.shape]


def test_a_padding_mask_stays_one_row():
    x = torch.empty(2, 512, 4, 8)
    inputs = BlockInputs.of(
        x, Keys(x, x, torch.ones(2, 1, 512, dtype=torch.bool)), tight(0, 512, 0, 512, -999, 0), Scoring(1.0)
    )
    assert inputs.additive_mask().shape == (2, 1, 1, 512)


def test_a_kernel_asked_for_by_name_is_never_swapped():
    for name in ("cudnn", "flash"):
        with pytest.raises(ValueError, match=f'block="{name}" cannot take this call: it needs a CUDA device'):
            check_case(Case(block=name, dtype=torch.bfloat16))


def test_auto_says_what_it_took_and_why(caplog):
    with caplog.at_level("DEBUG", logger="cp_kernels"):
        check_case(Case(softcap=2.0, ops="torch"))
    record = caplog.records[-1]
    assert (record.block, record.ops) == (chunked.KERNEL.name, "torch")
    assert record.passed_over[cpu_flash.KERNEL.name] == vendor.NO_SOFTCAP
