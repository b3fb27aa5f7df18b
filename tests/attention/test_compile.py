"""The ops under torch.compile, opcheck and selective checkpointing."""

import inspect
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.parallel.runner import Inputs
from cp_kernels.runtime import attention_op, call
from cp_kernels.runtime.attention_op import backward_op, forward_op
from cp_kernels.runtime.options import Options
from tests import cases
from tests.cases import Case, check_case, run_case
from tests.choices import IN_GROUPS, Choice
from tests.marks import extended, slow
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cp_kernels":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


def check_opcheck(ring, ulysses, dtype):
    # The fake results cannot know the groups of heads, so the real ones must not depend on them.
    with (IN_GROUPS if dtype == torch.bfloat16 else Choice()).forced():
        check_opcheck_as_chosen(make_mesh(ring, ulysses), dtype)


def check_opcheck_as_chosen(mesh, dtype):
    with Recorder() as recorder:
        check_case(cases.EVERYTHING.but(softcap=None, dtype=dtype), mesh)
    calls = recorder.calls
    assert {forward_op, backward_op} < set(calls)
    for op, args in calls.items():
        gradients = {forward_op: 4, backward_op: 0}.get(op, 1)  # how many of the arguments have one
        args = [
            x.detach().requires_grad_(i < gradients and x.is_floating_point()) if isinstance(x, torch.Tensor) else x
            for i, x in enumerate(args)
        ]
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("dtype", [*extended(torch.float32), torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ring", "ulysses"), [(2, 1), (1, 2)])
def test_opcheck(ring, ulysses, dtype):
    run_ranks(2, check_opcheck, ring, ulysses, dtype)


def check_the_ops_are_what_an_eager_call_runs():
    for mesh in (None, make_mesh(2, 1), make_mesh(1, 2)):
        for case in (cases.EVERYTHING, Case(dtype=torch.bfloat16), Case(training=False)):
            with Recorder() as recorder:
                through_the_ops = run_case(case, mesh)
            assert forward_op in recorder.calls and (backward_op in recorder.calls) == case.training
            torch.testing.assert_close(run_case(case, mesh), through_the_ops, rtol=0, atol=0)


def test_a_profiler_sees_the_ops_names_and_changes_no_path():
    with (
        mock.patch.object(call, "prepare", wraps=call.prepare) as prepare,
        mock.patch.object(attention_op, "flatten", side_effect=AssertionError("it went through the dispatcher")),
        profile(activities=[ProfilerActivity.CPU]) as profiler,
    ):
        check_case(Case())
    assert {"cp_kernels::attention_forward", "cp_kernels::attention_backward"} <= {e.name for e in profiler.events()}
    assert prepare.call_count == 1  # as without a profiler, backward has forward's plan


def test_the_ops_take_every_option_of_attention():
    keywords = inspect.signature(cp_kernels.attention).parameters.keys()
    assert keywords - {*Inputs._fields, *Options._fields} == {
        "mesh",
        "sharding",
        "kv_sharding",
        "causal",
        "window",
        "cu_seqlens",
        "mask",
    }
    assert set(Options._fields) <= keywords & {argument.name for argument in forward_op._schema.arguments}


def test_the_ops_are_what_an_eager_call_runs():
    run_ranks(2, check_the_ops_are_what_an_eager_call_runs)


def check_twenty_lengths(ring, ulysses):
    mesh = make_mesh(ring, ulysses)

    def given_a_sharding(query, key, value, sharding):
        return cp_kernels.attention(query, key, value, sharding=sharding, causal=True)

    def building_its_own(x):
        sharding = Sharding.cat(Sharding.contiguous(3, mesh), Sharding.balanced(x.shape[1] - 3, mesh))
        local = sharding.split(x)
        return sharding.gather(cp_kernels.attention(local, local, local, sharding=sharding, causal=True))

    counters = [CompileCounterWithBackend("aot_eager") for _ in range(2)]
    given = torch.compile(given_a_sharding, fullgraph=True, backend=counters[0])
    building = torch.compile(building_its_own, fullgraph=True, backend=counters[1])
    for length in range(11, 31):
        case = Case(length=length, causal=True, layout="balanced", return_lse=False)
        check_case(case, mesh, lambda *tensors, sharding, **_: given(*tensors, sharding))
        x = torch.randn(2, length, 4, 8, requires_grad=True)
        outs = building(x), building_its_own(x)
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out, x, x.detach()) for out in outs))
    assert all(1 <= counter.frame_count <= 3 for counter in counters), [counter.frame_count for counter in counters]


@pytest.mark.parametrize(("ring", "ulysses"), [*extended((2, 1)), *slow((1, 2))])
def test_twenty_lengths_compile_at_most_three_times(ring, ulysses):
    run_ranks(2, check_twenty_lengths, ring, ulysses)


def check_inductor():
    mesh = make_mesh(2, 2)
    compiled = torch.compile(cp_kernels.attention, fullgraph=True)
    check_case(cases.EVERYTHING, mesh, compiled)

    # A rank without tokens still takes its part in inference. With gradients, every rank refuses.
    sharding = Sharding.contiguous(3, mesh)
    local = sharding.split(torch.randn(1, 3, 2, 8))
    expected = cp_kernels.attention(local, local, local, sharding=sharding)
    torch.testing.assert_close(compiled(local, local, local, sharding=sharding), expected)
    with pytest.raises(Exception, match="leaves a rank without tokens"):
        compiled(local.requires_grad_(), local, local, sharding=sharding)

    # Asking the ranks for their lengths breaks the graph, and is right.
    check_case(Case(layout="asked"), mesh, torch.compile(cp_kernels.attention, backend="aot_eager"))


@pytest.mark.extended
def test_inductor():
    run_ranks(4, check_inductor)


def check_selective_checkpointing():
    for mesh in (make_mesh(2, 1), make_mesh(1, 2)):
        calls = {}
        for name, saved in (("recomputed", []), ("saved", [torch.ops.cp_kernels.attention_forward.default])):
            contexts = partial(create_selective_checkpoint_contexts, saved)
            with recording() as queue:
                check_case(
                    Case(), mesh, partial(checkpoint, cp_kernels.attention, use_reentrant=False, context_fn=contexts)
                )
            calls[name] = len(queue)
        with recording() as queue:
            check_case(Case(), mesh)
        assert calls["saved"] == len(queue) < calls["recomputed"] - 2  # the first also opened the group


def test_selective_checkpointing_does_not_send_again():
    run_ranks(2, check_selective_checkpointing)
