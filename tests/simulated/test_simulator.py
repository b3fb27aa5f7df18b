"""The simulator's checks fail where a GPU would go wrong, and only there."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from cp_kernels.parallel.exchange import RingExchange
from cp_kernels.parallel.transport import Transfer
from cp_kernels.peers.communicators import build_mesh
from tests import cases
from tests.choices import preparing_anew
from tests.simulator import TIMELINE, GpuFault, run_on_gpus, vendors

CASE = cases.Case(device="cuda", dtype=torch.bfloat16, block="cudnn", ops="cuda")


def has_fault(pattern):
    with pytest.raises(GpuFault, match=pattern):
        TIMELINE.check()
    torch.cuda.synchronize()


def _filled_on_a_side_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.fill_(1)
    return side


def _check_races():
    x = torch.zeros(4, 4, device="cuda")
    event = _filled_on_a_side_stream(x[:, :2]).record_event()
    x[:, 2:].add_(1)  # other bytes, between those
    TIMELINE.check()
    x[3].sum()
    has_fault("aten::sum.* reads what aten::fill_.Scalar writes on another stream")

    event = _filled_on_a_side_stream(x).record_event()
    torch.cuda.current_stream().wait_event(event)
    x.sum()
    TIMELINE.check()


def _check_frees():
    _filled_on_a_side_stream(torch.zeros(4, device="cuda"))
    has_fault("freed while aten::fill_.Scalar may still use it")
    x = torch.zeros(4, device="cuda")
    x.record_stream(_filled_on_a_side_stream(x))
    del x
    TIMELINE.check()


def _check_host_syncs():
    x, pageable = torch.ones(4, device="cuda"), torch.ones(4)
    for wait in (x[0].item, x.tolist, x.nonzero, lambda: x[x > 0], pageable.cuda, torch.cuda.synchronize):
        with TIMELINE.without_host_syncs():
            wait()
        has_fault("makes the host wait")
    with TIMELINE.without_host_syncs():
        early = (x + pageable.pin_memory().cuda(non_blocking=True)).to("cpu", non_blocking=True)
    TIMELINE.check()
    assert early.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert early.tolist() == [2] * 4


@triton.jit
def _fill(pointer, COUNT: tl.constexpr):
    tl.store(pointer + tl.arange(0, COUNT), 1.0)


def _check_addresses():
    x = torch.empty(4, device="cuda")
    assert x.isnan().all()
    _fill[(1,)](x, 4)
    assert x.tolist() == [1] * 4
    with pytest.raises(triton.TritonError):
        _fill[(1,)](x, 8)
    has_fault("stores out of bounds")
    _fill[(1,)](torch.empty(4, device="cuda:1"), 4)
    has_fault("runs on GPU 0, and touches memory of GPU 1")
    for elsewhere in (x.cpu(), x.to("cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + elsewhere


def _check_shape_functions():
    q = torch.zeros(1, 2, 8, 8, dtype=torch.float16)
    op, lse_without_its_last_dim = torch.ops.aten._scaled_dot_product_cudnn_attention.default, q[..., 0].float()
    vendors.as_torch_describes(op, lambda *_: (q, lse_without_its_last_dim), (q, q, q, None, True), {})
    has_fault("and its shape function")


def _check_one_gpu():
    for check in (_check_races, _check_frees, _check_host_syncs, _check_addresses, _check_shape_functions):
        check()


def test_the_checks_of_one_gpu():
    run_on_gpus("H100", 1, _check_one_gpu)


def _remove_waits():
    ring, ulysses = build_mesh(2, 1), build_mesh(1, 2)
    for mesh in (ring, ulysses):
        cases.check_case(CASE, mesh)
    TIMELINE.check()

    with preparing_anew(), mock.patch.object(RingExchange, "wait"):
        cases.run_case(CASE, ring)
    has_fault("cudnn_attention reads what nccl::recv_ writes")

    late = []
    with preparing_anew(), mock.patch.object(Transfer, "wait", lambda transfer: late.append(transfer)):
        cases.run_case(CASE, ulysses)
    has_fault("reads what nccl::alltoall_base_ writes")
    for transfer in late:
        transfer.wait()

    work = dist.all_to_all_single(torch.empty(2, device="cuda"), torch.ones(2, device="cuda"), async_op=True)
    work.wait()
    has_fault("freed while nccl::alltoall_base_ may still use it")


def test_a_wait_that_is_removed_is_a_fault():
    run_on_gpus("H100", 2, _remove_waits)


def _sync_in_a_warm_call():
    with TIMELINE.without_host_syncs():
        torch.cuda.synchronize()


def test_a_fault_fails_the_run():
    with pytest.raises(AssertionError, match=r"GpuFault: torch\.cuda\.synchronize makes the host wait"):
        run_on_gpus("H100", 1, _sync_in_a_warm_call)
