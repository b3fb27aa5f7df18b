"""`auto` compares a kernel with plain torch before it uses it, and passes over one that differs or raises."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.blocks import chunked, cudnn, order, proof, registry
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.runtime import programs
from tests.blocks import stand_ins
from tests.blocks.stand_ins import standing_in
from tests.cases import Case, check_case
from tests.marks import all_extended_but
from tests.ranks import make_mesh, run_ranks

REQUEST = KernelRequest(torch.device("cpu"), torch.bfloat16, 16, 16)
KINDS = [
    {},
    {"causal": True, "heads_per_kv": 3, "sinks": True, "dtype": torch.float16},
    {"causal": True, "documents": True, "head_dim": 192, "value_dim": 128},
    {"documents": True, "key_mask": "bool", "training": False},
    {"causal": True, "window": True, "key_mask": "bool"},
    {"window": True, "softcap": True},
    {"key_mask": "additive", "key_mask_per_head": True, "bias": True},
    {"causal": True, "dropout": True},
]


def check_right_kernels_pass(name):
    machine = {"torch_version": "2.16.0", "cudnn_version": 92801}
    with standing_in(name, **machine) as calls, mock.patch.object(proof, "TOLERANCE", proof.TOLERANCE / 4):
        for kernel in registry.FAMILIES[stand_ins.block_name(name)]:
            for request in (REQUEST._replace(**facts) for facts in KINDS):
                is_absent = kernel.name == "flash (torch)" and name != "torch flash"
                assert is_absent or kernel.why_not(request) or proof.fault_of(kernel, request) is None, request
    assert {call.backward for call in calls} == {False, True}


@pytest.mark.parametrize("name", all_extended_but(["cudnn", "efficient", "flash-attn 4.0.0b43"], "cudnn"))
def test_a_right_kernel_passes_with_room_to_spare(name):
    run_ranks(1, check_right_kernels_pass, name)


def _wrong_in_one_token(result):
    result[1, -1] *= -1
    return result


def _raising(*_):
    raise RuntimeError("no kernel image is available")


def faulty(forward=None, backward=None):
    """Plain torch with a fault. `forward` and `backward` get its own method, and then that method's arguments."""
    kernel = chunked.ChunkedKernel()
    kernel.name = "faulty"
    if forward:
        kernel.forward = lambda *arguments: forward(chunked.KERNEL.forward, *arguments)
    if backward:
        kernel.backward = lambda *arguments: backward(chunked.KERNEL.backward, *arguments)
    return kernel


def changing(**changes):
    """A forward that gets other inputs. Each change is a function of the inputs."""
    return faulty(lambda run, x, ops: run(x._replace(**{name: new(x) for name, new in changes.items()}), ops))


def _own_lse(run, inputs, merged, ops):
    return run(inputs, merged._replace(lse=chunked.KERNEL.forward(inputs, ops)[1]), ops)


FAULTS = {
    "raises": (faulty(backward=_raising), {}, "RuntimeError: no kernel image"),
    "lse in base 2": (faulty(lambda run, *a: (run(*a)[0], run(*a)[1] * 1.4427)), {}, "out"),
    "lse off by a constant": (faulty(lambda run, *a: (run(*a)[0], run(*a)[1] + 0.2)), {}, "exp(lse)"),
    "one token": (faulty(backward=lambda run, *a: (*run(*a)[:2], _wrong_in_one_token(run(*a)[2]))), {}, "dv"),
    "NaN": (
        faulty(backward=lambda run, *a: (run(*a)[0] * torch.nan, *run(*a)[1:])),
        {},
        "dq has a relative error of nan",
    ),
    "backward ignores the merged lse": (faulty(backward=_own_lse), {}, "dq"),
    "default scale": (changing(scoring=lambda x: x.scoring._replace(scale=0.25)), {}, "out"),
    "no softcap": (changing(scoring=lambda x: x.scoring._replace(softcap=None)), {"softcap": True}, "out"),
    "no dropout": (changing(scoring=lambda x: x.scoring._replace(dropout=None)), {"dropout": True}, "out"),
    "no key mask": (changing(mask=lambda x: None), {"key_mask": "bool"}, "out"),
    "no bias": (changing(bias=lambda x: None), {"bias": True}, "out"),
    "one batch row's keys": (changing(key=lambda x: x.key[:1].expand_as(x.key)), {}, "out"),
    "grouped heads in turn": (changing(key=lambda x: x.key.flip(2)), {"heads_per_kv": 2}, "out"),
    "a window off by one": (
        changing(block=lambda x: x.block._replace(lower=x.block.lower - x.block.has_lower_edge)),
        {"window": True, "causal": True},
        "out",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_reported_once(fault, caplog):
    (kernel, facts, expected), flags = FAULTS[fault], {"sdpa_flags": (False, True, True)}
    request = REQUEST._replace(**facts)
    assert expected in proof.fault_of(kernel, request)
    assert proof.fault_of(kernel, request._replace(**flags)) == proof.fault_of(kernel, request)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    for part in ("'faulty'", expected, "dtype=torch.bfloat16, head_dim=16", f"torch {torch.__version__}", *facts):
        assert part in record.getMessage()


def test_inference_needs_no_backward():
    assert proof.fault_of(faulty(backward=_raising), REQUEST._replace(training=False)) is None


def test_a_lack_of_memory_is_no_verdict():
    run = mock.Mock(side_effect=torch.OutOfMemoryError)
    kernel = faulty(run)
    with pytest.raises(torch.OutOfMemoryError):
        proof.fault_of(kernel, REQUEST)
    run.side_effect = lambda forward, *arguments: forward(*arguments)
    assert proof.fault_of(kernel, REQUEST) is None


@contextmanager
def first(*kernels):
    with mock.patch.object(order, "ROWS", [order.ROWS[0]._replace(kernels=(*kernels, chunked.KERNEL))]):
        programs.forget()
        yield
    programs.forget()


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_callers_state_is_neither_used_nor_changed(context, caplog):
    x, run = torch.randn(1, 8, 2, 16), mock.Mock(side_effect=lambda forward, *arguments: forward(*arguments))
    state = torch.get_rng_state()
    with first(faulty(run)), context():
        for _ in range(2):
            cp_kernels.attention(x, x, x)
    assert run.call_count == 2 + 2 and not caplog.records  # the proof's two steps, once
    assert torch.equal(torch.get_rng_state(), state)


def check_ranks_whose_proofs_differ():
    """Rank 0 keeps cuDNN, that of rank 1 is wrong, and those of ranks 2 and 3 raise."""
    rank, right = dist.get_rank(), cudnn.KERNEL.run_backward
    run_backward = [right, lambda *a: [2 * x for x in right(*a)], _raising, _raising][rank]
    case = Case(dtype=torch.bfloat16, causal=True, layout="balanced", kv_heads=2)
    with (
        standing_in("cudnn") as calls,
        first(cudnn.KERNEL),
        mock.patch.object(cudnn.KERNEL, "run_backward", run_backward),
    ):
        for mesh, schedule in ((make_mesh(4, 1), "staged"), (make_mesh(2, 2), "ring"), (make_mesh(1, 4), None)):
            calls.clear()
            check_case(case.but(schedule=schedule), mesh)
        assert bool(calls) == (rank == 0)


@pytest.mark.extended
def test_ranks_whose_proofs_differ_stay_in_step_and_exact():
    run_ranks(4, check_ranks_whose_proofs_differ)


def test_a_kernel_that_is_named_is_not_proven():
    with mock.patch.object(proof, "fault_of") as fault_of:
        check_case(Case(block="native"))
    fault_of.assert_not_called()
