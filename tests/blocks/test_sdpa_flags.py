"""`auto` leaves out the kernels that torch's own switches have turned off."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode

import cp_kernels
from cp_kernels.blocks import chunked, cudnn, order, registry, sdpa_flags, vendor
from cp_kernels.blocks.aten import cpu_flash
from cp_kernels.blocks.contract import KernelRequest
from tests.blocks.stand_ins import on_machine, standing_in
from tests.cases import Case, check_case
from tests.ranks import make_mesh, run_ranks


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (["CUDNN_ATTENTION"], "cudnn"),
        (["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"], "flash (torch)"),
        (["EFFICIENT_ATTENTION"], "native (efficient)"),
        (["MATH"], "triton"),
    ],
)
def test_auto_on_a_gpu(allowed, expected):
    with (
        on_machine(capability=(10, 0)),
        mock.patch.object(vendor, "why_torch_declines", return_value=None),
        mock.patch("cp_kernels.blocks.flash.libraries.Package.why_not", return_value="not installed"),
        mock.patch.object(registry.triton.KERNEL, "why_not", return_value=None),
        sdpa_kernel([getattr(SDPBackend, name) for name in allowed]),
    ):
        request = KernelRequest(torch.device("cuda", 0), torch.bfloat16, 64, 64, sdpa_flags=sdpa_flags.read())
        assert registry.choose("auto", request).kernel.name == expected
        assert registry.choose("cudnn", request).kernel is cudnn.KERNEL  # a name outranks the switches


def test_auto_on_a_cpu_follows_each_change(caplog):
    with caplog.at_level("DEBUG", logger="cp_kernels"):
        check_case(Case())
        with sdpa_kernel(SDPBackend.MATH):
            check_case(Case())
        check_case(Case())
    before, during, after = (record for record in caplog.records if hasattr(record, "block"))
    assert (before.block, during.block, after.block) == (cpu_flash.KERNEL.name, chunked.KERNEL.name, before.block)
    assert "enable_flash_sdp" in during.passed_over[cpu_flash.KERNEL.name]


def check_switching_cudnn():
    mesh, case, switch = make_mesh(2, 1), Case(dtype=torch.bfloat16), torch.backends.cuda.enable_cudnn_sdp
    cudnn_first = mock.patch.object(order, "ROWS", [order.ROWS[0]._replace(kernels=(cudnn.KERNEL, chunked.KERNEL))])
    with standing_in("cudnn") as calls, cudnn_first:
        for enabled in (True, False, torch.distributed.get_rank() == 0):

            def switching_before_backward(*args, enabled=enabled, **kwargs):
                switch(enabled)
                result = cp_kernels.attention(*args, **kwargs)
                switch(not enabled)
                return result

            calls.clear()
            check_case(case, mesh, switching_before_backward)
            assert len({call.function for call in calls}) == (2 if enabled else 0)  # both ways, or neither


def test_backward_keeps_the_kernel_of_its_forward_and_ranks_may_differ():
    run_ranks(2, check_switching_cudnn)


def test_a_backward_op_that_chooses_another_kernel_is_exact():
    def through_the_dispatcher(*args, **kwargs):
        with sdpa_kernel(SDPBackend.MATH), BaseTorchFunctionMode():
            return cp_kernels.attention(*args, **kwargs)

    check_case(Case(dtype=torch.bfloat16, causal=True, key_mask="left_padding"), None, through_the_dispatcher)
